//! Random numbers that two integers decide, so that a checkpoint need not hold a generator's state.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

/// The generator for one use of `seed`, such as an epoch.
pub(crate) fn generator(seed: u64, count: u64) -> Xoshiro256PlusPlus {
    // Scrambled first, or the seed 2 would repeat the seed 1 a step later.
    let start = Xoshiro256PlusPlus::seed_from_u64(seed).next_u64();
    Xoshiro256PlusPlus::seed_from_u64(start.wrapping_add(count))
}

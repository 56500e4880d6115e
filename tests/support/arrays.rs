//! Seeded arrays, and graphs that check them closely.

use lockgrad::ndarray::ArrayD;
use lockgrad::{Graph, Isa, Precision, Settings};
pub use rand::rngs::Xoshiro256PlusPlus as Rng;
use rand::{RngExt, SeedableRng};

pub fn random(rng: &mut Rng, shape: &[usize]) -> ArrayD<f64> {
    ArrayD::from_shape_simple_fn(shape, || rng.random_range(-1.0..1.0))
}

/// Calls `check` with each seed's generator, and a graph in `f64` on some instruction set.
pub fn for_each_seed(seeds: u64, mut check: impl FnMut(&mut Rng, &Graph)) {
    let graph = |isa| Graph::with(Settings { precision: Precision::F64, isa, ..Settings::default() });
    let mut graphs: Vec<Graph> = Isa::available().into_iter().map(graph).collect();
    for seed in 0..seeds {
        println!("seed {seed}");
        let rng = &mut Rng::seed_from_u64(seed);
        let index = rng.random_range(0..graphs.len());
        graphs[index].clear();
        check(rng, &graphs[index]);
    }
}

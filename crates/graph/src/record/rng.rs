//! The counter from which random keys are derived, so that dropout masks do not depend on the schedule.

use crate::Mode;

/// The position of the next mask in a training run. With the seed, it determines the mask.
#[derive(Clone, Copy, Default)]
pub(crate) struct RngCounter {
    step: u64,
    /// `None` unless the caller has numbered the examples.
    pub example: Option<u64>,
    /// The number of masks that this example has drawn.
    ordinal: u64,
}

impl RngCounter {
    /// The number of immediates that [`skip`](Self::skip) returns.
    pub const IMMEDIATE_COUNT: usize = 3;

    pub fn new(step: u64, example: Option<u64>) -> Self {
        RngCounter { step, example, ordinal: 0 }
    }

    pub fn from_immediates(immediates: &[usize]) -> Self {
        RngCounter {
            step: immediates[0] as u64,
            example: Some(immediates[1] as u64),
            ordinal: immediates[2] as u64,
        }
    }

    pub fn next_step(self) -> Self {
        RngCounter::new(self.step.wrapping_add(1), None)
    }

    /// Returns the step, if a mask has been drawn in it.
    pub fn get_used_step(self) -> Option<u64> {
        (self.ordinal > 0).then_some(self.step)
    }

    /// Advances by `mask_count` masks, and returns the previous position as immediates.
    pub fn skip(&mut self, mask_count: u64) -> [usize; RngCounter::IMMEDIATE_COUNT] {
        self.ordinal += mask_count;
        [self.step, self.example.unwrap_or(0), self.ordinal - mask_count].map(|part| part as usize)
    }

    pub fn is_same_example(self, other: RngCounter) -> bool {
        (self.step, self.example) == (other.step, other.example)
    }

    /// Returns the key of the next mask, as two immediates.
    pub fn draw_key(&mut self, mode: Mode) -> [usize; 2] {
        let seed = if let Mode::Train { seed } = mode { seed } else { 0 };
        let parts = [seed, self.step, self.example.unwrap_or(0), self.ordinal];
        let key = parts.into_iter().fold(0, |key, part| split_mix(key ^ part));
        self.ordinal += 1;
        [key as u32 as usize, (key >> 32) as usize]
    }
}

/// The output function of SplitMix64 (Steele, Lea and Flood, 2014).
pub(crate) fn split_mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ z >> 31
}

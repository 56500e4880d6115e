//! Long sums that stay accurate.

use std::ops::Add;

/// How many terms a level takes before it passes its total up.
const FAN_IN: usize = 64;

/// A running sum kept on four levels, so that no level adds a small term to a large total.
///
/// The rounding error grows with the logarithm of the count, as in pairwise summation, up to 64⁴
/// terms a lane. Unlike Kahan's method it costs one addition a term and keeps infinities.
#[derive(Clone, Copy)]
pub(crate) struct Cascade<V> {
    levels: [V; 4],
    zero: V,
    count: usize,
}

impl<V: Copy + Add<Output = V>> Cascade<V> {
    #[inline(always)]
    pub fn new(zero: V) -> Self {
        Cascade { levels: [zero; 4], zero, count: 0 }
    }

    #[inline(always)]
    pub fn add(&mut self, term: V) {
        self.levels[0] = self.levels[0] + term;
        self.count += 1;
        let mut period = FAN_IN;
        for level in 0..3 {
            if !self.count.is_multiple_of(period) {
                break;
            }
            self.levels[level + 1] = self.levels[level + 1] + self.levels[level];
            self.levels[level] = self.zero;
            period *= FAN_IN;
        }
    }

    #[inline(always)]
    pub fn total(&self) -> V {
        self.levels[0] + self.levels[1] + self.levels[2] + self.levels[3]
    }
}

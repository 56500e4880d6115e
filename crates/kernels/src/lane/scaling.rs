//! Rescaling by powers of two, for sums of squares that overflow or underflow although their root is representable.
//!
//! A kernel first computes without scaling. If [`is_safe_square`] rejects the result, it repeats the computation on
//! elements multiplied by [`choose_scale`], which is exact.

use fearless_simd::prelude::*;

use super::{lane_sums, map, peak, sum_of_squares};
use crate::isa::vectorized;
use crate::{Isa, Real, Sink, Source, Write};

/// Whether `square` lost no terms to overflow or underflow, and its powers from −2 to 2 are normal numbers in `f32`.
#[inline(always)]
pub fn is_safe_square(square: f64) -> bool {
    const MAX_SQUARE: f64 = (1u64 << 48) as f64;
    (1.0 / MAX_SQUARE..=MAX_SQUARE).contains(&square)
}

/// Returns the power of two, normal in `T`, that brings `magnitude` nearest to 1. It is 1 for 0, ∞ and NaN.
pub fn choose_scale<T: Real>(magnitude: f64) -> f64 {
    const EXPONENT_BITS: u64 = f64::INFINITY.to_bits();
    if magnitude == 0.0 || !magnitude.is_finite() {
        return 1.0;
    }
    f64::from_bits(magnitude.to_bits() & EXPONENT_BITS).clamp(T::MIN_NORMAL, T::MIN_NORMAL.recip()).recip()
}

/// Returns the greatest `|xᵢ|`: NaN if any is NaN, and −∞ if there are none.
pub fn find_max_magnitude<T: Real>(isa: Isa, x: Source<T>) -> f64 {
    vectorized!(isa, simd => peak(simd, x, #[inline(always)] |x| x.abs()).wide())
}

/// Writes `factor·xᵢ/norm`, or zeros if `norm` is 0.
pub fn scale_direction<T: Real>(isa: Isa, x: Source<T>, norm: T, factor: T, output: Sink<T>, write: Write) {
    // `factor/norm` alone may overflow or underflow.
    let scale = T::of(choose_scale::<T>(norm.wide()));
    let factor = if norm == T::default() { norm } else { factor / (norm * scale) };
    vectorized!(isa, simd => map(simd, [x], output, write, #[inline(always)] |[x]| x * scale * factor));
}

/// `Σ xᵢ²`, kept as `sum/scale²` so that it can exceed the range of `f64`.
#[derive(Clone, Copy, Debug)]
pub struct SquaredNorm {
    sum: f64,
    scale: f64,
}

impl SquaredNorm {
    /// Sums the squares of `x`.
    pub fn new<T: Real>(isa: Isa, x: Source<T>) -> Self {
        let sum = sum_of_squares(isa, x).wide();
        if is_safe_square(sum) {
            return SquaredNorm { sum, scale: 1.0 };
        }
        let scale = choose_scale::<T>(find_max_magnitude(isa, x));
        let factor = T::of(scale);
        let sum = vectorized!(isa, simd => {
            lane_sums(simd, [x], #[inline(always)] |[x]| (x * factor) * (x * factor)).reduce_sum()
        });
        SquaredNorm { sum: sum.wide(), scale }
    }

    /// Returns `factor·Σ xᵢ²`.
    pub fn to_square(self, factor: f64) -> f64 {
        factor * self.sum / self.scale / self.scale
    }

    /// Returns `√(factor·Σ xᵢ²)`.
    pub fn to_root(self, factor: f64) -> f64 {
        (factor * self.sum).sqrt() / self.scale
    }
}

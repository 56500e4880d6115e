//! Adam's update as one loop. It is the commonest rule, and too long for the interpreter to keep up with the memory.

use fearless_simd::prelude::*;

use crate::isa::vectorized;
use crate::lane::for_each_vector;
use crate::math::flush_subnormal;
use crate::{Isa, Real, Rows, RowsMut, Write};

/// Updates the first `len` elements of each row of a weight, its mean gradient and its mean square.
///
/// Both means are flushed to 0 once they are subnormal, as those of an unused embedding row would become.
pub fn update<T: Real>(
    isa: Isa,
    settings: [f64; 7],
    gradient: Rows<T>,
    tensors: [RowsMut<T>; 3],
    len: usize,
) {
    vectorized!(isa, simd => rows(simd, settings, gradient, tensors, len));
}

#[inline(always)]
fn rows<S: Simd, T: Real>(
    simd: S,
    settings: [f64; 7],
    gradient: Rows<T>,
    tensors: [RowsMut<T>; 3],
    len: usize,
) {
    let [step, _, second, unbias, _, decay, kept] = settings.map(T::of);
    // A flushed mean square may be too small by `MIN_NORMAL`. A smaller `eps` would let that inflate the update.
    let eps = T::of(settings[4].max(T::MIN_NORMAL.sqrt() * settings[3]));
    let (blend, square_blend) = (T::of(1.0 - settings[1]), T::of(1.0 - settings[2]));
    for row in 0..gradient.starts.len() {
        let gradient = gradient.row(row, len);
        let [weights, means, squares] =
            [tensors[0].row(row, len), tensors[1].row(row, len), tensors[2].row(row, len)];
        for_each_vector::<S, T>(
            len,
            #[inline(always)]
            |at, count| {
                let weight = weights.source().load_first(simd, at, count);
                let g = gradient.load_first(simd, at, count) + weight * decay;
                let mean = means.source().load_first(simd, at, count);
                let mean = flush_subnormal(mean + (g - mean) * blend);
                let square = squares.source().load_first(simd, at, count);
                let square = flush_subnormal(square * second + g * square_blend * g);
                means.store_first(at, count, mean, Write::Overwrite);
                squares.store_first(at, count, square, Write::Overwrite);
                weights.store_first(
                    at,
                    count,
                    weight * kept - mean / (square.sqrt() * unbias + eps) * step,
                    Write::Overwrite,
                );
            },
        );
    }
}

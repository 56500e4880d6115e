//! Softmax and its logarithm, with their ways back.

use fearless_simd::prelude::*;

use super::{dot, first_lanes, lane_sums, map, peak, sum};
use crate::isa::vectorized;
use crate::real::{lanes_of, splat};
use crate::{Isa, Real, Rows, Sink, Source, Write, math};

/// `ln Σ exp(xᵢ)` in two parts, which are kept apart because their sum would round the small one away.
#[derive(Clone, Copy, Debug)]
pub struct Normalizer<T> {
    /// The greatest `xᵢ`.
    pub peak: T,
    /// `ln Σ exp(xᵢ − peak)`.
    pub excess: T,
}

impl<T: Real> Normalizer<T> {
    /// Calls `visit` with the number and the normalizer of each of `rows`, which have `len` elements.
    pub fn each(isa: Isa, rows: Rows<T>, len: usize, visit: &mut dyn FnMut(usize, Self)) {
        /// A vector's worth of longer rows would leave the cache before they are visited.
        const LONG: usize = 512;
        vectorized!(isa, simd => {
            // Short rows share one logarithm, and with no call between them their latencies overlap.
            let together = if len < LONG { lanes_of::<_, T>(simd) } else { 1 };
            for (group, starts) in rows.starts.chunks(together).enumerate() {
                let [mut peaks, mut sums] = [splat::<_, T>(simd, 1.0); 2];
                for (index, &start) in starts.iter().enumerate() {
                    let x = rows.data.range(start, len);
                    let peak = peak(simd, x, #[inline(always)] |x| x);
                    peaks[index] = peak;
                    sums[index] = lane_sums(simd, [x], #[inline(always)] |[x]| math::exp(x - peak)).reduce_sum();
                }
                let excesses = math::ln(sums);
                for index in 0..starts.len() {
                    visit(group * together + index, Normalizer { peak: peaks[index], excess: excesses[index] });
                }
            }
        })
    }

    /// Writes `ln softmax(x)`.
    pub fn log_probabilities(self, isa: Isa, x: Source<T>, output: Sink<T>) {
        vectorized!(isa, simd => {
            map(simd, [x], output, Write::Overwrite, #[inline(always)] |[x]| x - self.peak - self.excess);
        });
    }

    /// Writes `scale·p·(1 − p)` for `p = softmax(x)`: the second derivative of the normalizer.
    pub fn variances(self, isa: Isa, x: Source<T>, scale: T, output: Sink<T>, write: Write) {
        vectorized!(isa, simd => map(simd, [x], output, write, #[inline(always)] |[x]| {
            let p = math::exp(x - self.peak - self.excess);
            (p - p * p) * scale
        }));
    }

    /// Writes `scale · softmax(x)`.
    pub fn probabilities(self, isa: Isa, x: Source<T>, scale: T, output: Sink<T>, write: Write) {
        vectorized!(isa, simd => {
            map(simd, [x], output, write, #[inline(always)] |[x]| math::exp(x - self.peak - self.excess) * scale);
        });
    }
}

/// Writes `softmax(x)`, with one exponential an element.
pub fn softmax<T: Real>(isa: Isa, x: Source<T>, output: Sink<T>) {
    vectorized!(isa, simd => {
        // The last vector stays in a register, since a masked store cannot be read back until it has reached the cache.
        let (peak, rest) = (peak(simd, x, #[inline(always)] |x| x), x.len() % lanes_of::<_, T>(simd));
        let whole = output.range(0, x.len() - rest);
        let last = first_lanes::<_, T>(rest, math::exp(x.load_first(simd, x.len() - rest, rest) - peak), 0.0);
        map(simd, [x], whole, Write::Overwrite, #[inline(always)] |[x]| math::exp(x - peak));
        let scale = T::of(1.0) / (last + lane_sums(simd, [whole.source()], #[inline(always)] |[term]| term)).reduce_sum();
        map(simd, [whole.source()], whole, Write::Overwrite, #[inline(always)] |[term]| term * scale);
        output.store_first(x.len() - rest, rest, last * scale, Write::Overwrite);
    });
}

/// Writes `yᵢ·(gᵢ − Σ gⱼ·yⱼ)`: the gradient `g` taken back through `y = softmax(x)`.
pub fn softmax_backward<T: Real>(isa: Isa, y: Source<T>, g: Source<T>, output: Sink<T>, write: Write) {
    let mean = dot(isa, y, g);
    vectorized!(isa, simd => map(simd, [y, g], output, write, #[inline(always)] |[y, g]| y * (g - mean)));
}

/// Writes `gᵢ − exp(yᵢ)·Σ gⱼ`: the gradient `g` taken back through `y = ln softmax(x)`.
pub fn log_softmax_backward<T: Real>(isa: Isa, y: Source<T>, g: Source<T>, output: Sink<T>, write: Write) {
    let total = sum(isa, g);
    vectorized!(isa, simd => map(simd, [y, g], output, write, #[inline(always)] |[y, g]| g - math::exp(y) * total));
}

/// Takes the curvature `h` back through `y = softmax(x)`, where `∂yⱼ/∂xᵢ = yⱼ·(δᵢⱼ − yᵢ)`.
pub fn softmax_curvature<T: Real>(isa: Isa, y: Source<T>, h: Source<T>, output: Sink<T>, write: Write) {
    vectorized!(isa, simd => {
        let one = splat::<_, T>(simd, 1.0);
        let all = one * lane_sums(simd, [y, h], #[inline(always)] |[y, h]| y * y * h).reduce_sum();
        map(simd, [y, h], output, write, #[inline(always)] |[y, h]| {
            y * y * ((one - y) * (one - y) * h + (all - y * y * h))
        });
    });
}

/// Takes the curvature `h` back through `y = ln softmax(x)`, where `∂yⱼ/∂xᵢ = δᵢⱼ − exp(yᵢ)`.
pub fn log_softmax_curvature<T: Real>(isa: Isa, y: Source<T>, h: Source<T>, output: Sink<T>, write: Write) {
    let total = sum(isa, h);
    vectorized!(isa, simd => {
        let one = splat::<_, T>(simd, 1.0);
        map(simd, [y, h], output, write, #[inline(always)] |[y, h]| {
            let p = math::exp(y);
            (one - p) * (one - p) * h + p * p * (one * total - h)
        });
    });
}

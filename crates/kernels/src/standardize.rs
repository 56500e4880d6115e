//! Layer norm and RMS norm, row by row.

use fearless_simd::prelude::*;

use crate::isa::vectorized;
use crate::lane::{choose_scale, find_max_magnitude, is_safe_square, lane_sums, map};
use crate::real::Vector;
use crate::{Isa, Real, Rows, RowsMut, Source, Write};

/// `y = z·weight + bias` with `z = (x − mean)·r` and `r = 1/√(variance + eps)`, over each row of `len` elements.
///
/// The passes back work out `mean` and `r` again, which in L1 costs less than keeping them.
#[derive(Clone, Copy, Debug)]
pub struct Standardize {
    /// The elements in a row.
    pub len: usize,
    /// Without it the mean is taken to be 0, which gives RMS norm.
    pub centres: bool,
    /// Added to the variance.
    pub eps: f64,
}

/// Where a pass back writes, for the input, the weight and the bias. It only adds to the last two.
type Targets<'a, T> = [Option<RowsMut<'a, T>>; 3];

/// The statistics of a row that has been multiplied by `scale`, which is 1 unless its squares are out of range.
#[derive(Clone, Copy)]
struct Statistics<T> {
    scale: T,
    mean: T,
    r: T,
}

impl<T: Real> Statistics<T> {
    /// Returns `z`.
    #[inline(always)]
    fn normalize<S: Simd>(self, simd: S, x: Vector<S, T>) -> Vector<S, T> {
        x.mul_add(<Vector<S, T>>::splat(simd, self.scale), T::default() - self.mean) * self.r
    }
}

impl Standardize {
    /// Returns the mean and the variance of `scale·x`.
    #[inline(always)]
    fn compute_moments<S: Simd, T: Real>(self, simd: S, x: Source<T>, scale: T) -> (T, f64) {
        let (count, mut mean) = (T::of(self.len as f64), T::default());
        if self.centres {
            // Summing differences from the first element makes the mean of equal elements exact.
            let first = x.get(0) * scale;
            mean = first
                + lane_sums(
                    simd,
                    [x],
                    #[inline(always)]
                    |[x]| x * scale - first,
                )
                .reduce_sum()
                    / count;
        }
        let squares = lane_sums(
            simd,
            [x],
            #[inline(always)]
            |[x]| (x * scale - mean) * (x * scale - mean),
        );
        (mean, (squares.reduce_sum() / count).wide())
    }

    #[inline(always)]
    fn compute_statistics<S: Simd, T: Real>(self, isa: Isa, simd: S, x: Source<T>) -> Statistics<T> {
        let (mean, variance) = self.compute_moments(simd, x, T::of(1.0));
        let unscaled = Statistics { scale: T::of(1.0), mean, r: T::of((variance + self.eps).sqrt().recip()) };
        if is_safe_square(variance + self.eps) {
            unscaled
        } else {
            self.compute_scaled_statistics(isa, x).unwrap_or(unscaled)
        }
    }

    /// Returns `None` for equal elements, whose unscaled statistics are exact.
    #[cold]
    fn compute_scaled_statistics<T: Real>(self, isa: Isa, x: Source<T>) -> Option<Statistics<T>> {
        let scale = choose_scale::<T>(find_max_magnitude(isa, x).max(self.eps.sqrt()));
        let (mean, variance) = vectorized!(isa, simd => self.compute_moments(simd, x, T::of(scale)));
        let r = (variance + self.eps * scale * scale).sqrt().recip();
        (variance != 0.0).then(|| Statistics { scale: T::of(scale), mean, r: T::of(r) })
    }

    /// Writes `y`, from `x`, the weight and the bias.
    pub fn forward<T: Real>(self, isa: Isa, [x, weight, bias]: [Rows<T>; 3], y: RowsMut<T>) {
        vectorized!(isa, simd => for row in 0..y.starts.len() {
            let inputs = [x.row(row, self.len), weight.row(row, self.len), bias.row(row, self.len)];
            let statistics = self.compute_statistics(isa, simd, inputs[0]);
            map(simd, inputs, y.row(row, self.len), Write::Overwrite, #[inline(always)] |[x, weight, bias]| {
                statistics.normalize(simd, x).mul_add(weight, bias)
            });
        });
    }

    /// Takes `x`, the weight and the gradient of `y`, where `∂yⱼ/∂xᵢ = weightⱼ·r·(δᵢⱼ − (c + zᵢ·zⱼ)/n)`, and `c` is 1
    /// if the row is centred. If `SQUARED`, it takes a curvature back instead, through the squares of the slopes.
    pub fn backward<T: Real, const SQUARED: bool>(
        self,
        isa: Isa,
        [x, weight, dy]: [Rows<T>; 3],
        [dx, d_weight, d_bias]: Targets<T>,
    ) {
        let (len, share) = (self.len, T::of(1.0 / self.len as f64));
        let c = if self.centres { T::of(1.0) } else { T::default() };
        vectorized!(isa, simd => for row in 0..dy.starts.len() {
            let inputs @ [x, _, dy] = [x.row(row, len), weight.row(row, len), dy.row(row, len)];
            let statistics = self.compute_statistics(isa, simd, x);
            let r = statistics.r * statistics.scale;
            if let Some(target) = d_weight {
                map(simd, [x, dy], target.row(row, len), Write::Add, #[inline(always)] |[x, dy]| {
                    let z = statistics.normalize(simd, x);
                    if SQUARED { dy * z * z } else { dy * z }
                });
            }
            if let Some(target) = d_bias {
                map(simd, [dy], target.row(row, len), Write::Add, #[inline(always)] |[dy]| dy);
            }
            let Some(dx) = dx else { continue };
            // The means of `g`, `g·z` and `g·z²`, where `g` is what reaches `z`.
            let mut moments = [T::default(); 3];
            for (power, moment) in moments.iter_mut().enumerate().take(2 + usize::from(SQUARED)) {
                *moment = share * lane_sums(simd, inputs, #[inline(always)] |[x, weight, dy]| {
                    let (z, g) = (statistics.normalize(simd, x), if SQUARED { dy * weight * weight } else { dy * weight });
                    if power == 0 { g } else if power == 1 { g * z } else { g * z * z }
                }).reduce_sum();
            }
            let [m0, m1, m2] = moments;
            map(simd, inputs, dx.row(row, len), dx.write, #[inline(always)] |[x, weight, dy]| {
                let z = statistics.normalize(simd, x);
                if SQUARED {
                    let own = dy * weight * weight;
                    (own + (z * (z * m2 + c * (m1 + m1)) + c * m0 - (own + own) * (z * z + c)) * share) * (r * r)
                } else {
                    (dy * weight - z * m1 - c * m0) * r
                }
            });
        });
    }
}

//! Maxima and minima, and sharing a gradient among ties.

use fearless_simd::prelude::*;

use super::{first_lanes, lane_sums, map};
use crate::isa::vectorized;
use crate::real::{Vector, lanes, splat};
use crate::{Isa, Real, Sink, Source, Write};

/// The greatest of `f(xᵢ)`: NaN if any is NaN, and −∞ if there are none.
#[inline(always)]
pub(crate) fn peak<S: Simd, T: Real>(simd: S, x: Source<T>, f: impl Fn(Vector<S, T>) -> Vector<S, T>) -> T {
    let mut best = splat::<S, T>(simd, f64::NEG_INFINITY);
    let mut nan = best.is_nan();
    let (lanes, mut at) = (lanes::<S, T>(), 0);
    // Two vectors at a time, since each maximum waits for the last.
    while x.len() - at >= 2 * lanes {
        let (first, second) = (f(x.load(simd, at)), f(x.load(simd, at + lanes)));
        (best, nan, at) =
            (best.max(first.max(second)), nan | first.is_nan() | second.is_nan(), at + 2 * lanes);
    }
    while at < x.len() {
        let count = lanes.min(x.len() - at);
        let next = first_lanes::<S, T>(count, f(x.load_first(simd, at, count)), f64::NEG_INFINITY);
        (best, nan, at) = (best.max(next), nan | next.is_nan(), at + count);
    }
    if nan.any_true() { T::of(f64::NAN) } else { best.reduce_max() }
}

/// The greatest element if `sign` is 1, and the least if it is −1. NaN wins.
pub fn extreme<T: Real>(isa: Isa, x: Source<T>, sign: T) -> T {
    vectorized!(isa, simd => peak(simd, x, #[inline(always)] |x| x * sign) * sign)
}

/// Shares `amount` equally among the places where `x` equals `winner`.
pub fn share<T: Real>(isa: Isa, x: Source<T>, winner: T, amount: T, output: Sink<T>, write: Write) {
    vectorized!(isa, simd => {
        let (one, zero) = (splat::<_, T>(simd, 1.0), splat::<_, T>(simd, 0.0));
        let ties = lane_sums(simd, [x], #[inline(always)] |[x]| x.simd_eq(winner).select(one, zero));
        let each = amount / ties.reduce_sum();
        map(simd, [x], output, write, #[inline(always)] |[x]| x.simd_eq(winner).select(one, zero) * each);
    });
}

/// The [`extreme`] of each column of `x`, whose rows are as long as `output`. It must have a row.
pub fn column_extremes<T: Real>(isa: Isa, x: Source<T>, sign: T, output: Sink<T>) {
    let width = output.source().len();
    vectorized!(isa, simd => for start in (0..x.len()).step_by(width) {
        let best = if start == 0 { x } else { output.source() };
        map(simd, [best, x.range(start, width)], output, Write::Overwrite, #[inline(always)] |[best, next]| {
            ((next * sign).simd_gt(best * sign) | next.is_nan()).select(next, best)
        });
    });
}

/// [`share`] for each column of `x`, or if `SQUARED` with the squares of the shares. `spare` must hold a row.
pub fn share_columns<T: Real, const SQUARED: bool>(
    isa: Isa,
    [x, winners, amounts]: [Source<T>; 3],
    spare: Sink<T>,
    output: Sink<T>,
    write: Write,
) {
    let width = winners.len();
    let (spare, rows) = (spare.range(0, width), (0..x.len()).step_by(width));
    spare.fill(T::default());
    vectorized!(isa, simd => {
        let (one, zero, kept) = (splat::<_, T>(simd, 1.0), splat::<_, T>(simd, 0.0), spare.source());
        for start in rows.clone() {
            map(simd, [x.range(start, width), winners], spare, Write::Add, #[inline(always)] |[x, winner]| {
                x.simd_eq(winner).select(one, zero)
            });
        }
        map(simd, [amounts, kept], spare, Write::Overwrite, #[inline(always)] |[amount, ties]| {
            amount / if SQUARED { ties * ties } else { ties }
        });
        for start in rows {
            let inputs = [x.range(start, width), winners, kept];
            map(simd, inputs, output.range(start, width), write, #[inline(always)] |[x, winner, each]| {
                x.simd_eq(winner).select(one, zero) * each
            });
        }
    });
}

//! The product of a run, and its derivatives. Where a partial product could overflow or underflow, a scalar loop with an
//! unbounded exponent takes over, so the result does not depend on the order of the factors.

use fearless_simd::prelude::*;

use super::{choose_scale, first_lanes};
use crate::isa::vectorized;
use crate::real::{Vector, lanes, splat};
use crate::{Isa, Real, Room, Sink, Source, Write};

/// `Π xᵢ`.
pub fn product<T: Real>(isa: Isa, x: Source<T>) -> T {
    if !are_partial_products_safe(isa, x) {
        return (0..x.len())
            .fold(UnboundedFloat::ONE, |product, index| product * UnboundedFloat::new(x.get(index)))
            .to_real();
    }
    vectorized!(isa, simd => {
        // Two running products, since each waits for the last.
        let [mut first, mut second] = [splat::<_, T>(simd, 1.0); 2];
        for at in starts::<_, T>(simd, x.len()) {
            (first, second) = (second, first * factors(simd, x, at));
        }
        (first * second).reduce_product()
    })
}

/// Writes `scale·Πⱼ≠ᵢ xⱼ`. It does not divide, so zeros are safe. `spare` must be as long as `x`, and may be the output.
pub fn other_products<T: Real>(
    isa: Isa,
    x: Source<T>,
    scale: T,
    spare: Sink<T>,
    output: Sink<T>,
    write: Write,
) {
    if !are_partial_products_safe(isa, x) {
        return write_other_products_unbounded(x, scale, output, write);
    }
    vectorized!(isa, simd => {
        let mut before = splat::<_, T>(simd, 1.0);
        for at in starts::<_, T>(simd, x.len()) {
            spare.store_first(at, x.len() - at, before, Write::Overwrite);
            before *= factors(simd, x, at);
        }
        // Each lane starts back from the product of the other lanes.
        let (mut after, mut running) = (before, [scale, T::of(1.0)]);
        for (slot, &total) in after.as_mut_slice().iter_mut().zip(before.as_slice()) {
            (*slot, running[0]) = (running[0], running[0] * total);
        }
        for (slot, &total) in after.as_mut_slice().iter_mut().zip(before.as_slice()).rev() {
            (*slot, running[1]) = (*slot * running[1], running[1] * total);
        }
        for at in starts::<_, T>(simd, x.len()).rev() {
            let count = x.len() - at;
            output.store_first(at, count, spare.source().load_first(simd, at, count) * after, write);
            after *= factors(simd, x, at);
        }
    });
}

/// Whether no product of some of the elements leaves the normal range, unless the whole product does so too.
fn are_partial_products_safe<T: Real>(isa: Isa, x: Source<T>) -> bool {
    let [lower, upper] = vectorized!(isa, simd => {
        let one = splat::<_, T>(simd, 1.0);
        let [mut lower, mut upper] = [one; 2];
        for at in starts::<_, T>(simd, x.len()) {
            let magnitudes = factors(simd, x, at).abs();
            (lower, upper) = (lower * magnitudes.min(one), upper * magnitudes.max(one));
        }
        [lower.reduce_product().wide(), upper.reduce_product().wide()]
    });
    upper == 1.0 || (lower >= T::MIN_NORMAL && upper.is_finite())
}

#[cold]
fn write_other_products_unbounded<T: Real>(x: Source<T>, scale: T, output: Sink<T>, write: Write) {
    let (mut prefixes, mut prefix) = (Vec::new(), UnboundedFloat::new(scale));
    prefixes.make_room(x.len());
    for index in 0..x.len() {
        prefixes.push(prefix);
        prefix = prefix * UnboundedFloat::new(x.get(index));
    }
    let mut suffix = UnboundedFloat::ONE;
    for (index, prefix) in prefixes.into_iter().enumerate().rev() {
        output.put(index, (prefix * suffix).to_real(), write);
        suffix = suffix * UnboundedFloat::new(x.get(index));
    }
}

/// `mantissa·2^exponent`.
#[derive(Clone, Copy)]
struct UnboundedFloat {
    mantissa: f64,
    exponent: i64,
}

impl UnboundedFloat {
    const ONE: Self = UnboundedFloat { mantissa: 1.0, exponent: 0 };
    /// A mantissa within this factor of 1 is not normalized, since the product of two cannot leave the range of `f64`.
    const MAX_MANTISSA: f64 = 1e150;

    fn new(value: impl Real) -> Self {
        UnboundedFloat { mantissa: value.wide(), exponent: 0 }.normalize()
    }

    #[inline]
    fn normalize(self) -> Self {
        if (1.0 / Self::MAX_MANTISSA..Self::MAX_MANTISSA).contains(&self.mantissa.abs()) {
            return self;
        }
        let scale = choose_scale::<f64>(self.mantissa.abs());
        UnboundedFloat {
            mantissa: self.mantissa * scale,
            exponent: self.exponent - scale.log2().round() as i64,
        }
    }

    fn to_real<T: Real>(self) -> T {
        // Beyond ±2,000 the result is 0 or ∞. Each half of the exponent is a normal `f64`.
        let exponent = self.exponent.clamp(-2000, 2000) as i32;
        T::of(self.mantissa * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2))
    }
}

impl std::ops::Mul for UnboundedFloat {
    type Output = Self;

    #[inline]
    fn mul(self, other: Self) -> Self {
        UnboundedFloat { mantissa: self.mantissa * other.mantissa, exponent: self.exponent + other.exponent }
            .normalize()
    }
}

/// Where each vector of a run starts.
#[inline(always)]
fn starts<S: Simd, T: Real>(_: S, len: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..len.div_ceil(lanes::<S, T>())).map(|index| index * lanes::<S, T>())
}

/// The vector of `x` from `at` on, filled up with ones.
#[inline(always)]
fn factors<S: Simd, T: Real>(simd: S, x: Source<T>, at: usize) -> Vector<S, T> {
    match x.len() - at {
        left if left >= lanes::<S, T>() => x.load(simd, at),
        left => first_lanes::<S, T>(left, x.load_first(simd, at, left), 1.0),
    }
}

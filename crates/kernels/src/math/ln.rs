//! The natural logarithm.

use std::f64::consts::FRAC_1_SQRT_2;

use fearless_simd::prelude::*;

use super::Floats;
use crate::Real;

/// `2/3, 2/5, …`: the Taylor series of `(2·atanh s − 2s)/s³` in `s²`.
const TAYLOR: [f64; 10] = {
    let mut terms = [0.0; 10];
    let mut index = 0;
    while index < terms.len() {
        terms[index] = 2.0 / (2 * index + 3) as f64;
        index += 1;
    }
    terms
};

/// `ln x = n·ln 2 + ln(1 + f)`, with `1 + f` between √½ and √2.
#[inline(always)]
pub(crate) fn ln<S: Simd, V: Floats<S>>(x: V) -> V {
    let (zero, one) = (x.constant(0.0), x.constant(1.0));
    let subnormal = x.simd_lt(x.constant(<V::Element as Real>::MIN_NORMAL));
    let bits = subnormal.select(x * x.constant(V::INTEGERS), x).to_bits();

    // The offset carries into the exponent exactly when the mantissa is past √2.
    let biased = (bits + (one.to_bits() - x.constant(FRAC_1_SQRT_2).to_bits())) >> V::MANTISSA_BITS;
    let n =
        V::from_bits(biased | x.constant(V::INTEGERS).to_bits()) - x.constant(V::INTEGERS + V::EXPONENT_BIAS);
    let n = n - subnormal.select(x.constant(V::MANTISSA_BITS.into()), zero);
    let f = V::from_bits(bits + one.to_bits() - (biased << V::MANTISSA_BITS)) - one;

    // ln(1 + f) = 2·atanh s for s = f/(2 + f), and 2s = f − f²/2 + s·f²/2. So the exact f comes
    // first, and only corrections are rounded.
    let s = f / (f + x.constant(2.0));
    let series = s * s * (s * s).polynomial(&TAYLOR[..if V::SINGLE { 4 } else { 10 }]);
    let half_square = x.constant(0.5) * f * f;
    let correction = half_square - s.mul_add(half_square + series, n * x.constant(V::LN_2.1));
    let y = n.mul_add(x.constant(V::LN_2.0), f - correction);

    let y = x.simd_lt(x.constant(f64::INFINITY)).select(y, x);
    let y = x.simd_eq(zero).select(x.constant(f64::NEG_INFINITY), y);
    x.simd_lt(zero).select(x.constant(f64::NAN), y)
}

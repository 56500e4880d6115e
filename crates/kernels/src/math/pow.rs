//! The general power.

use fearless_simd::prelude::*;

use super::{Floats, exp, ln};
use crate::isa::outlined;

/// `aᵇ = exp(b·ln |a|)`, with the signs and the special cases of C's `pow`.
#[inline(always)]
pub(crate) fn pow<S: Simd, V: Floats<S>>(a: V, b: V) -> V {
    outlined!(a.token(), {
        let (zero, half, one) = (a.constant(0.0), a.constant(0.5), a.constant(1.0));
        let is_one = b.simd_eq(zero) | a.simd_eq(one) | (a.simd_eq(-one) & b.is_infinite());
        let size = is_one.select(one, exp(b * ln(a.abs())));
        let signed = (b * half).modulo_one().simd_eq(half).select(size.copysign(a), size);
        let has_no_root = a.simd_lt(zero) & a.is_finite() & b.modulo_one().simd_gt(zero);
        has_no_root.select(a.constant(f64::NAN), signed)
    })
}

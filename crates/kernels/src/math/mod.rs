//! Elementary functions on vectors, each written once for both precisions.
//!
//! The bounds are in units in the last place (ULP) and hold for every input, subnormal inputs and
//! results included, on every instruction set. `tests/math.rs` sweeps them.
//!
//! | function | bound |
//! | --- | --- |
//! | `exp` | 1.5 |
//! | `ln` | 1 |
//! | `tanh` | 3 |
//! | `sigmoid` | 3 |
//! | `sin`, `cos` | 3 |
//! | `erf` | 2 |
//! | `pow(a, b)` | 2 + 3·\|b·ln a\| |
//!
//! `normal` is within 2.5 ULP of 1, whatever its value, and never outside 0 to 1.
//!
//! `sin`, `cos`, `erf` and `pow` are rare and long, so each is a function of its own rather than inlined in the interpreter.

mod erf;
mod exp;
mod ln;
mod normal;
mod pow;
mod trig;

use fearless_simd::prelude::*;

pub(crate) use exp::{exp, sigmoid, tanh};
pub(crate) use ln::ln;
pub(crate) use {erf::erf, normal::normal, pow::pow, trig::sinusoid};

use crate::{Precision, Real};

/// Replaces subnormal lanes by 0. Many CPUs take a hundred times as long on subnormal operands.
#[inline(always)]
pub(crate) fn flush_subnormal<S: Simd, V: Floats<S>>(x: V) -> V {
    x.abs().simd_lt(x.constant(<V::Element as Real>::MIN_NORMAL)).select(x.constant(0.0), x)
}

/// A vector of `f32` or `f64`, with the facts about its format that the functions need.
pub(crate) trait Floats<S: Simd>: SimdFloat<S, Element: Real> {
    const SINGLE: bool = matches!(<Self::Element>::PRECISION, Precision::F32);
    const MANTISSA_BITS: u32 = if Self::SINGLE { 23 } else { 52 };
    const EXPONENT_BIAS: f64 = if Self::SINGLE { 127.0 } else { 1023.0 };
    /// From here to twice this, neighbouring numbers differ by one.
    const INTEGERS: f64 = (1u64 << Self::MANTISSA_BITS) as f64;
    /// ln 2 in two parts. The first is short, so its product with any exponent is exact.
    const LN_2: (f64, f64) = if Self::SINGLE {
        (0.693_145_751_953_125, 1.428_606_820_309_417_3e-6)
    } else {
        (0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10)
    };

    /// `value` in every lane.
    #[inline(always)]
    fn constant(self, value: f64) -> Self {
        Self::splat(self.token(), <Self::Element>::of(value))
    }

    /// The lesser of `self` and `limit`, keeping NaN.
    #[inline(always)]
    fn at_most(self, limit: f64) -> Self {
        self.simd_gt(self.constant(limit)).select(self.constant(limit), self)
    }

    /// The greater of `self` and `limit`, keeping NaN.
    #[inline(always)]
    fn at_least(self, limit: f64) -> Self {
        self.simd_lt(self.constant(limit)).select(self.constant(limit), self)
    }

    /// The distance down to a whole number: from 0 to 1, and NaN for an infinity.
    #[inline(always)]
    fn modulo_one(self) -> Self {
        self - self.floor()
    }

    /// `Σ coefficients[i]·selfⁱ`, by Horner's rule.
    #[inline(always)]
    fn polynomial(self, coefficients: &[f64]) -> Self {
        let mut sum = self.constant(coefficients[coefficients.len() - 1]);
        for &coefficient in coefficients.iter().rev().skip(1) {
            sum = sum.mul_add(self, self.constant(coefficient));
        }
        sum
    }
}

impl<S: Simd, V: SimdFloat<S, Element: Real>> Floats<S> for V {}

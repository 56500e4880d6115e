//! Sine and cosine.

use std::f64::consts::FRAC_2_PI;

use fearless_simd::prelude::*;

use super::Floats;
use crate::Real;
use crate::isa::outlined;

/// π/2 in four parts. The first three have 11 bits for `f32` and 33 for `f64`, so their multiples are exact.
const QUARTER_TURN: [[f64; 4]; 2] = [
    [1.5703125, 0.0004837512969970703, 7.549533620476723e-8, 2.5633440682570896e-12],
    [1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32],
];

/// `−1/first!, 1/(first + 2)!, …`: what is left of the Taylor series of sine or cosine after its first term.
const fn taylor(first: usize) -> [f64; 8] {
    let mut terms = [-1.0 / (first * (first - 1)) as f64; 8];
    let mut index = 1;
    while index < terms.len() {
        let power = first + 2 * index;
        terms[index] = -terms[index - 1] / (power * (power - 1)) as f64;
        index += 1;
    }
    terms
}

/// `sin x`, or `cos x` if `is_cosine`.
#[inline(always)]
pub(crate) fn sinusoid<S: Simd, V: Floats<S>>(x: V, is_cosine: bool) -> V {
    outlined!(x.token(), {
        let n = (x * x.constant(FRAC_2_PI)).round_ties_even();
        let mut r = x;
        for part in QUARTER_TURN[usize::from(!V::SINGLE)] {
            r = n.mul_add(x.constant(-part), r);
        }
        let (square, terms) = (r * r, if V::SINGLE { 5 } else { 8 });
        let sine = (r * square).mul_add(square.polynomial(&const { taylor(3) }[..terms]), r);
        let cosine = square.mul_add(square.polynomial(&const { taylor(2) }[..terms]), x.constant(1.0));

        // The share of a whole turn: 0, ¼, ½ or ¾.
        let turn = ((n + x.constant(f64::from(u8::from(is_cosine)))) * x.constant(0.25)).modulo_one();
        let y = (turn + turn).modulo_one().simd_eq(x.constant(0.0)).select(sine, cosine);
        let mut y = turn.simd_lt(x.constant(0.5)).select(y, -y);

        // Past this the multiples are not exact. Such angles are rare, and the C library knows π to a thousand bits.
        let reach = if V::SINGLE { 8192.0 } else { 1e6 };
        if x.abs().simd_gt(x.constant(reach)).any_true() {
            for (y, x) in
                y.as_mut_slice().iter_mut().zip(x.as_slice()).filter(|(_, x)| x.wide().abs() > reach)
            {
                *y = Real::of(if is_cosine { x.wide().cos() } else { x.wide().sin() });
            }
        }
        y
    })
}

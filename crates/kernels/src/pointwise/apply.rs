//! The vector form of each elementary function.

use fearless_simd::prelude::*;

use crate::Real;
use crate::real::Vector;

/// Binds `$f` to the vector form of an elementary function and evaluates `$body`. Each function gets
/// its own copy of `$body`, so a loop there has no decision inside it.
macro_rules! with_function {
    ($function:expr, $simd:ident, $f:ident => $body:expr) => {
        with_function!(@ $function, $simd, $f, $body, a b c zero {
            Copy => a,
            Neg => -a,
            Abs => a.abs(),
            Flush => $crate::math::flush_subnormal(a),
            Sqrt => a.sqrt(),
            Exp => $crate::math::exp(a),
            Ln => $crate::math::ln(a),
            Tanh => $crate::math::tanh(a),
            Sigmoid => $crate::math::sigmoid(a),
            // These four are calls. A product with 1 keeps their results, and so all the others, out of memory.
            Sin => $crate::math::sinusoid(a, false) * T::of(1.0),
            Cos => $crate::math::sinusoid(a, true) * T::of(1.0),
            Pow => $crate::math::pow(a, b) * T::of(1.0),
            Erf => $crate::math::erf(a) * T::of(1.0),
            Normal => $crate::math::normal(a),
            Compare => {
                let unordered = a.simd_eq(b).select(zero, a - b);
                (a.simd_lt(b) | a.simd_gt(b)).select((zero + T::of(1.0)).copysign(unordered), unordered)
            },
            Max => (a.simd_gt(b) | a.is_nan()).select(a, b),
            Min => (a.simd_lt(b) | a.is_nan()).select(a, b),
            Add => a + b,
            Sub => a - b,
            Mul => a * b,
            Div => a / b,
            MulUnlessZero => a.simd_eq(zero).select(zero, a * b),
            // Not FMA instructions: rounding the product keeps a fused program equal to its single ops.
            MulAdd => a * b + c,
            MulSubFrom => c - a * b,
            IfNotPositive => a.simd_le(zero).select(b, c),
        })
    };
    (@ $function:expr, $simd:ident, $f:ident, $body:expr, $a:ident $b:ident $c:ident $zero:ident {
        $($name:ident => $value:expr,)*
    }) => {{
        let $zero = $crate::real::splat::<S, T>($simd, 0.0);
        match $function {
            $($crate::pointwise::Elementary::$name => {
                #[allow(unused_variables)]
                let $f = $crate::pointwise::apply::of_vectors::<S, T, _>(#[inline(always)] |[$a, $b, $c]| $value);
                $body
            })*
        }
    }};
}

/// As [`inlined`](crate::inlined), and tells the closure the types of its arguments.
#[inline(always)]
pub(super) fn of_vectors<S: Simd, T: Real, F: Fn([Vector<S, T>; 3]) -> Vector<S, T>>(closure: F) -> F {
    closure
}

pub(super) use with_function;

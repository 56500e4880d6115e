//! Functions of one element.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use lockgrad_kernels::pointwise::Elementary;

use crate::ops::Builtin;
use crate::{Expr, Var};

/// Defines each function's op, from its value and its slope at `x` with value `y`, and its method.
macro_rules! functions {
    ($($(#[$doc:meta])* $method:ident $name:literal: |$x:ident, $y:ident| $value:expr, $slope:expr;)*) => {
        impl Var<'_> {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $method(self) -> Self {
                #[allow(unused_variables)]
                static OP: Builtin<1> =
                    Builtin { name: $name, broadcasts: false, value: |[$x]| $value, derivatives: |[$x], $y| [$slope] };
                self.map(&OP)
            }
        )*}
    };
}

functions! {
    /// Tanh: the hyperbolic tangent of each element.
    tanh "Tanh": |x, y| x.tanh(), 1.0 - y * y;
    /// Sigmoid: `1/(1 + exp(−x))`.
    sigmoid "Sigmoid": |x, y| x.sigmoid(), y - y * y;
    /// ReLU: `max(x, 0)`. Its slope at 0 is 0, and NaN passes through.
    relu "ReLU": |x, y| x.if_positive(x, x.constant(0.0)), y.if_positive(y.constant(1.0), y.constant(0.0));
    /// `e` to the power of each element.
    exp "exp": |x, y| x.exp(), y;
    /// The natural logarithm of each element.
    log "log": |x, y| x.log(), 1.0 / x;
    /// The square root of each element.
    sqrt "sqrt": |x, y| x.sqrt(), 0.5 / y;
    /// `|x|`. Its slope at 0 is 0.
    abs "abs": |x, y| x.abs(), x.compare(x.constant(0.0));
    /// The sine of each element.
    sin "sin": |x, y| x.sin(), x.cos();
    /// The cosine of each element.
    cos "cos": |x, y| x.cos(), -x.sin();
    /// The error function of each element.
    erf "erf": |x, y| x.erf(), FRAC_2_SQRT_PI * (-x * x).exp();
    /// SiLU, or swish: `x·sigmoid(x)`.
    silu "silu": |x, y| x.sigmoid().mul_unless_zero(x), gated_slope(x, x.sigmoid(), x.constant(1.0));
    /// GELU: `x·Φ(x)`, where `Φ` is the standard normal distribution.
    gelu "gelu": |x, y| normal(x).mul_unless_zero(x),
        normal(x) + (-0.5 * x * x).exp().mul_unless_zero(x) * (0.5 * ROOT_2_BY_PI);
    /// GELU with `Φ(x) ≈ (1 + tanh(√(2/π)·(x + 0.044715·x³)))/2`, as in GPT-2.
    gelu_tanh "gelu_tanh": |x, y| near_normal(x).mul_unless_zero(x), gelu_tanh_derivative(x);
}

const ROOT_2_BY_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

fn normal(x: Expr<'_>) -> Expr<'_> {
    x.call(Elementary::Normal, [])
}

/// `(1 + tanh u)/2` is `sigmoid(2u)`, which is cheaper, and accurate in the lower tail.
fn near_normal(x: Expr<'_>) -> Expr<'_> {
    (x * odds_per_x(x, 1.0)).sigmoid()
}

/// That `2u/x`, with its square term taken this many `times`. Three times gives the slope of `2u`.
fn odds_per_x(x: Expr<'_>, times: f64) -> Expr<'_> {
    x * x * (2.0 * ROOT_2_BY_PI * 0.044715 * times) + 2.0 * ROOT_2_BY_PI
}

/// The slope of `x·gate`, for a sigmoid `gate` whose argument has the slope `inner`.
fn gated_slope<'e>(x: Expr<'e>, gate: Expr<'e>, inner: Expr<'e>) -> Expr<'e> {
    gate + (gate - gate * gate).mul_unless_zero(x * inner)
}

fn gelu_tanh_derivative(x: Expr<'_>) -> Expr<'_> {
    // At this magnitude the gate is exactly 0 or 1 in `f64`. Beyond it, the powers of `x` could only overflow.
    let x = x.clamp_magnitude(32.0);
    gated_slope(x, near_normal(x), odds_per_x(x, 3.0))
}

/// As `functions`, for those with a setting. It is an operand without a gradient, so different settings batch together.
macro_rules! functions_with_a_setting {
    ($($(#[$doc:meta])* $method:ident: |$x:ident, $setting:ident| $value:expr, $slope:expr;)*) => {
        impl Var<'_> {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $method(self, $setting: f64) -> Self {
                static OP: Builtin<2> = Builtin {
                    name: stringify!($method),
                    broadcasts: true,
                    value: |[$x, $setting]| $value,
                    derivatives: |[$x, $setting], y| [$slope, y.constant(0.0)],
                };
                OP.record([self, self.number($setting)])
            }
        )*}
    };
}

functions_with_a_setting! {
    /// `x` where that is positive, and `negative_slope·x` elsewhere. PyTorch's default is 0.01.
    leaky_relu: |x, negative_slope| x.if_positive(x, negative_slope * x), x.if_positive(x.constant(1.0), negative_slope);
    /// ELU: `x` where that is positive, and `alpha·(exp(x) − 1)` elsewhere. PyTorch's default is 1.
    // `exp(x) − 1 = tanh(x/2)·(exp(x) + 1)`, which does not cancel near 0.
    elu: |x, alpha| x.if_positive(x, alpha * (0.5 * x).tanh() * (x.exp() + 1.0)),
        x.if_positive(x.constant(1.0), alpha * x.exp());
    /// `ln(1 + exp(beta·x))/beta`, without overflow. PyTorch's default is 1.
    softplus: |x, beta| (beta * x).gate(x) + (beta * x).softplus_excess() / beta, (beta * x).sigmoid();
}

impl Var<'_> {
    #[track_caller]
    pub(super) fn map(self, op: &'static Builtin<1>) -> Self {
        op.record([self])
    }
}

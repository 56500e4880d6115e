//! Arithmetic on one symbolic element.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use lockgrad_kernels::pointwise::{Elementary, Term, Terms};

/// One element of a tensor, as a formula. Arithmetic on it is traced once, and then runs in SIMD, in either
/// precision. It takes `+`, `-`, `*` and `/`, with an `f64` on either side.
///
/// It is what an [`Activation`](crate::Activation) or an [`UpdateRule`](crate::UpdateRule) is written in.
#[derive(Clone, Copy)]
pub struct Expr<'e> {
    terms: &'e RefCell<Terms>,
    term: Term,
}

impl<'e> Expr<'e> {
    pub(crate) fn input(terms: &'e RefCell<Terms>, index: usize) -> Self {
        Expr { terms, term: terms.borrow_mut().input(index) }
    }

    pub(crate) fn setting(terms: &'e RefCell<Terms>, index: usize) -> Self {
        Expr { terms, term: terms.borrow_mut().setting(index) }
    }

    pub(crate) fn term(self) -> Term {
        self.term
    }

    pub(crate) fn call<const N: usize>(self, function: Elementary, others: [Self; N]) -> Self {
        let arguments: Vec<Term> = [self].iter().chain(&others).map(|argument| argument.term).collect();
        Expr { term: self.terms.borrow_mut().call(function, &arguments), ..self }
    }

    /// The number `value`, for use in the same formula as `self`.
    pub fn constant(self, value: f64) -> Self {
        Expr { term: self.terms.borrow_mut().constant(value), ..self }
    }

    /// `|self|`.
    pub fn abs(self) -> Self {
        self.call(Elementary::Abs, [])
    }

    /// `√self`.
    pub fn sqrt(self) -> Self {
        self.call(Elementary::Sqrt, [])
    }

    /// `e` to the power `self`.
    pub fn exp(self) -> Self {
        self.call(Elementary::Exp, [])
    }

    /// The natural logarithm.
    pub fn log(self) -> Self {
        self.call(Elementary::Ln, [])
    }

    /// The hyperbolic tangent.
    pub fn tanh(self) -> Self {
        self.call(Elementary::Tanh, [])
    }

    /// `1/(1 + exp(−self))`.
    pub fn sigmoid(self) -> Self {
        self.call(Elementary::Sigmoid, [])
    }

    /// The sine.
    pub fn sin(self) -> Self {
        self.call(Elementary::Sin, [])
    }

    /// The cosine.
    pub fn cos(self) -> Self {
        self.call(Elementary::Cos, [])
    }

    /// The error function.
    pub fn erf(self) -> Self {
        self.call(Elementary::Erf, [])
    }

    /// `self` to the power `exponent`.
    pub fn pow(self, exponent: Self) -> Self {
        self.call(Elementary::Pow, [exponent])
    }

    /// The sign of `self − other`, which is 0 for equal infinities too, and NaN if either is NaN.
    pub fn compare(self, other: Self) -> Self {
        self.call(Elementary::Compare, [other])
    }

    /// The greater of the two, or NaN if either is.
    pub fn maximum(self, other: Self) -> Self {
        self.call(Elementary::Max, [other])
    }

    /// The lesser of the two, or NaN if either is.
    pub fn minimum(self, other: Self) -> Self {
        self.call(Elementary::Min, [other])
    }

    /// 0 where `self` is subnormal, and `self` elsewhere. A running average that decays would become subnormal, which
    /// slows many CPUs a hundredfold.
    pub fn flushed(self) -> Self {
        self.call(Elementary::Flush, [])
    }

    /// `self·factor`, but 0 where `self` is 0, also if `factor` is infinite or NaN.
    pub(crate) fn mul_unless_zero(self, factor: Self) -> Self {
        self.call(Elementary::MulUnlessZero, [factor])
    }

    /// `self` limited to `[−bound, bound]`. NaN passes through.
    pub(crate) fn clamp_magnitude(self, bound: f64) -> Self {
        self.maximum(self.constant(-bound)).minimum(self.constant(bound))
    }

    /// 0 where `self` is −∞, and `then` elsewhere.
    pub(crate) fn unless_negative_infinity(self, then: Self) -> Self {
        self.compare(self.constant(f64::NEG_INFINITY)).gate(then)
    }

    /// `ln(1 + exp(−|self|))`, which is what softplus adds to ReLU. At 0 it takes ReLU's side, so that the derived
    /// derivative of their sum is right there too.
    pub(crate) fn softplus_excess(self) -> Self {
        let small = self.if_positive(-self, self).exp();
        // The quotient gives back what rounding the sum has lost.
        (1.0 + small).log() + (small - ((1.0 + small) - 1.0)) / (1.0 + small)
    }

    /// `then` where `self` is positive or NaN, and the number 0 elsewhere.
    pub(crate) fn gate(self, then: Self) -> Self {
        self.if_positive(then, self.constant(0.0))
    }

    /// `then` where `self` is positive or NaN, and `otherwise` where it is zero or negative.
    pub fn if_positive(self, then: Self, otherwise: Self) -> Self {
        self.call(Elementary::IfNotPositive, [otherwise, then])
    }
}

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.call(Elementary::Neg, [])
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Expr<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.call(Elementary::$operator, [other])
            }
        }

        impl $operator<f64> for Expr<'_> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.$method(self.constant(other))
            }
        }

        impl<'e> $operator<Expr<'e>> for f64 {
            type Output = Expr<'e>;

            fn $method(self, other: Expr<'e>) -> Expr<'e> {
                other.constant(self).$method(other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

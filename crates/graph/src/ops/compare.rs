//! Choosing between elements: maxima of two tensors, bounds, and conditions.

use crate::ops::Builtin;
use crate::{Expr, Fault, Var};

/// The slopes of a maximum whose first operand wins where `order` is 1. A tie is shared.
fn shares(order: Expr<'_>) -> [Expr<'_>; 2] {
    let [none, half, all] = [0.0, 0.5, 1.0].map(|share| order.constant(share));
    [order, -order].map(|order| order.if_positive(all, (-order).if_positive(none, half)))
}

static MAXIMUM: Builtin<2> = Builtin {
    name: "maximum",
    broadcasts: true,
    value: |[a, b]| a.maximum(b),
    derivatives: |[a, b], _| shares(a.compare(b)),
};

static MINIMUM: Builtin<2> = Builtin {
    name: "minimum",
    broadcasts: true,
    value: |[a, b]| a.minimum(b),
    derivatives: |[a, b], _| shares(b.compare(a)),
};

static LOG_ADD_EXP: Builtin<2> = Builtin {
    name: "logaddexp",
    broadcasts: true,
    value: |[a, b]| a.maximum(b) + a.compare(b).abs().gate(a - b).softplus_excess(),
    derivatives: |[a, b], y| {
        [a - b, b - a].map(|difference| y.unless_negative_infinity(difference.sigmoid()))
    },
};

static CLAMP: Builtin<3> = Builtin {
    name: "clamp",
    broadcasts: true,
    value: |[x, least, most]| x.maximum(least).minimum(most),
    derivatives: |[x, least, most], y| {
        let zero = y.constant(0.0);
        [least.compare(x).if_positive(zero, x.compare(most).if_positive(zero, y.constant(1.0))), zero, zero]
    },
};

static GREATER: Builtin<2> = Builtin {
    name: "greater",
    broadcasts: true,
    value: |[a, b]| (1.0 - a.compare(b)).if_positive(a.constant(0.0), a.constant(1.0)),
    derivatives: |_, y| [y.constant(0.0); 2],
};

static IF_ELSE: Builtin<3> = Builtin {
    name: "if_else",
    broadcasts: true,
    value: |[condition, then, otherwise]| condition.abs().if_positive(then, otherwise),
    derivatives: |[condition, ..], y| {
        let (zero, one) = (y.constant(0.0), y.constant(1.0));
        [zero, condition.abs().if_positive(one, zero), condition.abs().if_positive(zero, one)]
    },
};

impl Var<'_> {
    /// The greater of each two elements. They broadcast, NaN wins, and ties share the gradient.
    #[track_caller]
    pub fn maximum(self, other: Self) -> Self {
        MAXIMUM.record([self, other])
    }

    /// The lesser of each two elements, as in [`maximum`](Self::maximum).
    #[track_caller]
    pub fn minimum(self, other: Self) -> Self {
        MINIMUM.record([self, other])
    }

    /// `ln(exp(self) + exp(other))`, without overflow. Where both are −∞ the gradient is 0.
    #[track_caller]
    pub fn logaddexp(self, other: Self) -> Self {
        LOG_ADD_EXP.record([self, other])
    }

    /// Each element, brought within the bounds. An infinite bound is none, and NaN passes through.
    #[track_caller]
    pub fn clamp(self, least: f64, most: f64) -> Self {
        if least.is_nan() || most.is_nan() {
            return self.refuse("clamp", Fault::Argument("a bound is NaN".into()));
        }
        CLAMP.record([self, self.number(least), self.number(most)])
    }

    /// 1 where `self > other`, and 0 elsewhere. They broadcast.
    #[track_caller]
    pub fn greater(self, other: Self) -> Self {
        GREATER.record([self, other])
    }

    /// PyTorch's `where`: `then` where this condition is not 0, and `otherwise` where it is. All three broadcast.
    #[doc(alias = "where", alias = "masked_fill")]
    #[track_caller]
    pub fn if_else(self, then: Self, otherwise: Self) -> Self {
        IF_ELSE.record([self, then, otherwise])
    }
}

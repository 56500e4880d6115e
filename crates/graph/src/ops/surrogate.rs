//! A value with the derivatives of another one.

use crate::Var;
use crate::ops::Builtin;

/// The value of its first operand, with the derivatives of its second.
pub(super) static SURROGATE: Builtin<2> = Builtin {
    name: "with_gradient_of",
    broadcasts: false,
    value: |[value, _]| value,
    derivatives: |_, y| [y.constant(0.0), y.constant(1.0)],
};

/// How far a value has moved from where a gradient check holds it. Equal infinities have not, although they differ by
/// NaN.
static DRIFT: Builtin<2> = Builtin {
    name: "with_gradient_of",
    broadcasts: false,
    value: |[value, held]| {
        (value - held).if_positive((held - value).if_positive(held.constant(0.0), value - held), value - held)
    },
    derivatives: |_, y| [y.constant(1.0), y.constant(-1.0)],
};

impl Var<'_> {
    /// This value, but differentiated as if it were `surrogate`, which must have its shape. Every pass and order
    /// follows.
    ///
    /// The straight-through estimator is `quantized.with_gradient_of(x)`, and gradient reversal is
    /// `x.with_gradient_of(-x)`. [`gradcheck`](crate::gradcheck()) knows that this is meant, and checks the surrogate.
    #[track_caller]
    pub fn with_gradient_of(self, surrogate: Self) -> Self {
        if self.graph.engine.borrow().gradcheck_overrides.is_some() {
            return self.detach().padd(surrogate.apply(&DRIFT, surrogate.detach()));
        }
        self.detach().apply(&SURROGATE, surrogate)
    }
}

//! Powers.

use std::sync::Arc;

use crate::ir::{Function, LoweredOp, TensorType};
use crate::op::Op;
use crate::{Expr, Fault, Var};

/// Whole exponents up to this size are worked out by multiplying, which is faster and closer than a logarithm.
const MOST_MULTIPLIED: f64 = 64.0;

impl Var<'_> {
    /// Each element to the power of that of `exponents`. They broadcast.
    #[track_caller]
    pub fn pow(self, exponents: Self) -> Self {
        self.graph.record(&Power::General, &[self, exponents], &[])
    }

    /// Each element to the power `exponent`.
    #[track_caller]
    pub fn powf(self, exponent: f64) -> Self {
        if exponent.fract() == 0.0 && exponent.abs() <= MOST_MULTIPLIED {
            self.graph.record(&Power::Whole(exponent as i32), &[self], &[])
        } else if exponent == 0.5 {
            self.sqrt()
        } else {
            self.pow(self.number(exponent))
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Power {
    General,
    Whole(i32),
}

impl Op for Power {
    fn name(&self) -> &'static str {
        "pow"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let function = match *self {
            Power::General => {
                Function::trace(2, |x, _| (x[0].pow(x[1]), x.to_vec())).with_symbolic_derivatives()
            }
            Power::Whole(0) => Function::trace(1, |x, y| (x[0].pow(y.constant(0.0)), vec![y.constant(0.0)])),
            Power::Whole(n) => {
                Function::trace(1, |x, _| (whole(x[0], n), vec![f64::from(n) * whole(x[0], n - 1)]))
            }
        };
        Arc::new(function).lower(operands, true)
    }
}

fn whole(x: Expr<'_>, exponent: i32) -> Expr<'_> {
    match exponent {
        ..0 => whole(1.0 / x, -exponent),
        0 => x.constant(1.0),
        1 => x,
        _ if exponent % 2 == 0 => whole(x * x, exponent / 2),
        _ => whole(x, exponent - 1) * x,
    }
}

//! The operators, which broadcast, and PMult, PAdd and PSub, which do not.

use std::ops::{Add, Div, Mul, Neg, Sub};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::error::require;
use crate::ir::{Function, LoweredOp, TensorType};
use crate::op::Op;
use crate::ops::Builtin;
use crate::{Fault, Graph, Var};

static ADD: Builtin<2> = Builtin {
    name: "add",
    broadcasts: true,
    value: |[a, b]| a + b,
    derivatives: |_, y| [y.constant(1.0); 2],
};
static SUB: Builtin<2> = Builtin {
    name: "sub",
    broadcasts: true,
    value: |[a, b]| a - b,
    derivatives: |_, y| [y.constant(1.0), y.constant(-1.0)],
};
static MUL: Builtin<2> =
    Builtin { name: "mul", broadcasts: true, value: |[a, b]| a * b, derivatives: |[a, b], _| [b, a] };
static DIV: Builtin<2> = Builtin {
    name: "div",
    broadcasts: true,
    value: |[a, b]| a / b,
    derivatives: |[_, b], y| [1.0 / b, -y / b],
};
static NEG: Builtin<1> =
    Builtin { name: "neg", broadcasts: false, value: |[x]| -x, derivatives: |_, y| [y.constant(-1.0)] };
static PMULT: Builtin<2> = Builtin { name: "PMult", broadcasts: false, ..MUL };
static PSUB: Builtin<2> = Builtin { name: "PSub", broadcasts: false, ..SUB };

impl<'g> Var<'g> {
    /// PMult: the product, element by element, of two tensors of one shape.
    #[track_caller]
    pub fn pmult(self, other: Self) -> Self {
        self.apply(&PMULT, other)
    }

    /// PSub: the difference of two tensors of one shape.
    #[track_caller]
    pub fn psub(self, other: Self) -> Self {
        self.apply(&PSUB, other)
    }

    /// PAdd of two tensors of one shape. [`Graph::padd`] takes any number.
    #[track_caller]
    pub fn padd(self, other: Self) -> Self {
        self.graph.record(&PAdd, &[self, other], &[])
    }

    #[track_caller]
    pub(crate) fn apply(self, op: &'static Builtin<2>, other: Self) -> Self {
        op.record([self, other])
    }

    /// `value` as an operand for `self`. What is shared by all examples must stay so when it is scaled.
    #[track_caller]
    pub(super) fn number(self, value: f64) -> Self {
        if self.inspect(|tensor| tensor.shared.is_some()) {
            self.graph.full(&[], value)
        } else {
            self.graph.scalar(value)
        }
    }
}

/// The most operands of one PAdd node.
const FAN_IN: usize = 8;

impl Graph {
    /// PAdd: the sum of one or more tensors of one shape.
    ///
    /// More than eight are added as a tree of such nodes. That keeps the sum accurate, and lets sums of
    /// different lengths batch together.
    #[track_caller]
    pub fn padd<'g>(&'g self, terms: impl IntoIterator<Item = Var<'g>>) -> Var<'g> {
        self.add_up(&mut terms.into_iter().collect::<SmallVec<Var, 64>>())
    }

    #[track_caller]
    fn add_up<'g>(&'g self, mut terms: &mut [Var<'g>]) -> Var<'g> {
        while terms.len() > FAN_IN {
            let (sums, rest) = (terms.len() / FAN_IN, terms.len() % FAN_IN);
            for index in 0..sums {
                terms[index] = self.record(&PAdd, &terms[index * FAN_IN..][..FAN_IN], &[]);
            }
            terms.copy_within(sums * FAN_IN.., sums);
            terms = &mut terms[..sums + rest];
        }
        self.record(&PAdd, terms, &[])
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct PAdd;

impl Op for PAdd {
    fn name(&self) -> &'static str {
        "PAdd"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        require!(!operands.is_empty(), Argument, "there is nothing to add, so the sum has no shape");
        let function = Function::trace(operands.len(), |terms, y| {
            (terms[1..].iter().fold(terms[0], |sum, &term| sum + term), vec![y.constant(1.0); terms.len()])
        });
        Arc::new(function).lower(operands, false)
    }
}

impl Neg for Var<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.map(&NEG)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $op:ident),*) => {$(
        impl $operator for Var<'_> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: Self) -> Self {
                self.apply(&$op, other)
            }
        }

        impl<Number: Into<f64>> $operator<Number> for Var<'_> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: Number) -> Self {
                self.apply(&$op, self.number(other.into()))
            }
        }

        impl<'g> $operator<Var<'g>> for f64 {
            type Output = Var<'g>;

            #[track_caller]
            fn $method(self, other: Var<'g>) -> Var<'g> {
                other.number(self).apply(&$op, other)
            }
        }
    )*};
}

operators!(Add add ADD, Sub sub SUB, Mul mul MUL, Div div DIV);

//! The dot product.

use lockgrad_kernels::Layout;

use crate::error::require;
use crate::ir::{LoweredOp, Primitive, TensorType};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

impl Var<'_> {
    /// PDot: `Σ aᵢ·bᵢ` for two tensors of one shape. The result has the shape `[1]`.
    #[track_caller]
    pub fn pdot(self, other: Self) -> Self {
        self.dot(other, Dot::PDot)
    }

    #[track_caller]
    pub(super) fn dot(self, other: Self, op: Dot) -> Self {
        self.graph.record(&op, &[self.contiguous(), other.contiguous()], &[])
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Dot {
    PDot,
    /// Of two vectors, which gives a scalar.
    MatMul,
}

impl Op for Dot {
    fn name(&self) -> &'static str {
        if *self == Dot::PDot { "PDot" } else { "matmul" }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (a, b) = (operands[0].shape(), operands[1].shape());
        require!(a == b, Shape, "the shapes must be equal, but {a:?} meets {b:?}");
        let result = Layout::contiguous(if *self == Dot::PDot { &[1] } else { &[] });
        let len = operands[0].layout.size();
        Ok(LoweredOp::products(result, len, Primitive::Dot))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (operands, gradient) = (vjp.operands, vjp.gradient.reshape(&[]));
        (0..2).for_each(|index| vjp.accumulate(index, || operands[1 - index] * gradient));
    }
}

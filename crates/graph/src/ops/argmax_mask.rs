//! The derivatives of a maximum as a node. They are constant where they exist, so nothing flows back through them.

use crate::ir::{ArgMaxRule, LoweredOp, Primitive, TensorType};
use crate::op::Op;
use crate::{Fault, Var};

impl Var<'_> {
    /// Along the last axis.
    pub(super) fn argmax_mask(self, rule: ArgMaxRule) -> Self {
        self.graph.record(&rule, &[self.without_gradient().contiguous()], &[])
    }
}

impl Op for ArgMaxRule {
    fn name(&self) -> &'static str {
        "winners"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        Ok(LoweredOp::computed(operands[0].layout.clone(), Primitive::ArgMaxMask(*self)))
    }
}

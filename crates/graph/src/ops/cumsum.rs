//! Running sums.

use crate::ir::{LoweredOp, Primitive, TensorType};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

impl Var<'_> {
    /// The running sums `yᵢ = x₀ + … + xᵢ` along `axis`.
    #[track_caller]
    pub fn cumsum(self, axis: usize) -> Self {
        match self.inspect(|tensor| tensor.extent(axis).map(|_| tensor.layout.rank() - 1)) {
            Ok(last) => self.transpose(axis, last).scan(false).transpose(axis, last),
            Err(fault) => self.refuse("cumsum", fault),
        }
    }

    #[track_caller]
    fn scan(self, is_reversed: bool) -> Self {
        self.graph.record(&Scan { is_reversed }, &[self.contiguous()], &[])
    }
}

/// Along the last axis. Its adjoint runs the other way.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Scan {
    is_reversed: bool,
}

impl Op for Scan {
    const IS_ROW_WISE: bool = true;

    fn name(&self) -> &'static str {
        "cumsum"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let layout = &operands[0].layout;
        Ok(LoweredOp::computed(layout.clone(), Primitive::CumSum { is_reversed: self.is_reversed }))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let gradient = vjp.gradient;
        vjp.accumulate(0, || gradient.scan(!self.is_reversed));
    }
}

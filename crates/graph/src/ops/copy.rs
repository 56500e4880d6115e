//! Copies that change only the layout of a tensor.

use lockgrad_kernels::{Layout, Shape};

use crate::ir::{CopyPlan, LoweredOp, OpProperty, TensorType};
use crate::op::Op;
use crate::{Fault, Var};

impl Var<'_> {
    /// This tensor in row-major order without gaps: itself if it is so already, and otherwise a copy.
    #[track_caller]
    pub fn contiguous(self) -> Self {
        self.copy_unless(|tensor| tensor.contiguous)
    }

    /// Itself if its layout suits a kernel, and otherwise a contiguous copy.
    #[track_caller]
    #[inline]
    pub(super) fn copy_unless(self, suits: impl FnOnce(&TensorType) -> bool) -> Self {
        if self.inspect(suits) { self } else { self.copy(None) }
    }

    /// Itself if each vector along its last axis is contiguous, and otherwise a contiguous copy.
    #[track_caller]
    #[inline]
    pub(super) fn in_rows(self) -> Self {
        self.copy_unless(|tensor| tensor.contiguous || tensor.layout.strides().last() == Some(&1))
    }

    /// This tensor without gaps and with its axes in memory in this `order`, outermost first.
    #[track_caller]
    pub(crate) fn in_order(self, order: Shape) -> Self {
        if self.inspect(|tensor| tensor.layout.permuted(&order).is_contiguous()) {
            self
        } else {
            self.copy(Some(order))
        }
    }

    #[track_caller]
    pub(super) fn copy(self, order: Option<Shape>) -> Self {
        self.graph.record(&Rearrange { order }, &[self], &[])
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Rearrange {
    /// `None` is row-major.
    order: Option<Shape>,
}

impl Op for Rearrange {
    fn name(&self) -> &'static str {
        if self.order.is_none() { "contiguous" } else { "rearrange" }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let x = operands[0];
        let result = self
            .order
            .as_ref()
            .map_or(Layout::contiguous(x.shape()), |order| Layout::dense(x.shape(), order));
        Ok(LoweredOp {
            property: OpProperty::Copy,
            ..CopyPlan::new(result, 1.0).add_block(x, x.layout.clone(), 0).lower()
        })
    }
}

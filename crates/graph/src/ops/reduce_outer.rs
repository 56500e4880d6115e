//! Maxima and minima over axes that are not innermost in memory, as over a sentence's words or an image's pixels.
//!
//! Vectors run along what is kept, so nothing is copied first.

use lockgrad_kernels::{Layout, Shape};

use crate::ir::{LoweredOp, Primitive, ReduceFunction, TensorType};
use crate::op::{Op, VjpContext};
use crate::{Axes, Fault, Var};

/// Fewer columns would leave most of each vector empty.
const MIN_WIDTH: usize = 8;

impl Var<'_> {
    /// The maximum or the minimum over `axes`, by columns where the layout allows it.
    #[track_caller]
    pub(super) fn extreme(self, function: ReduceFunction, axes: Axes) -> Self {
        match self.inspect(|x| slabs(x, &axes)) {
            Some(slabs) => self.graph.record(&ReduceOuter { function, axes, slabs }, &[self], &[]),
            None => self.reduce_lanes(function, axes),
        }
    }
}

/// `x` as contiguous `[slabs, rows, width]`, if its rows are what `axes` reduce and the rest is in the result's order.
fn slabs(x: &TensorType, axes: &Axes) -> Option<[usize; 3]> {
    let reduced = axes.of(x).ok()?;
    if x.contiguous && x.layout.rank().checked_sub(1).is_none_or(|last| reduced[last]) {
        return None;
    }
    let order: Shape = x.layout.order().into_iter().filter(|&axis| x.shape()[axis] != 1).collect();
    let first = order.iter().position(|&axis| reduced[axis])?;
    let end = order.iter().rposition(|&axis| reduced[axis])? + 1;
    let sizes = [&order[..first], &order[first..end], &order[end..]]
        .map(|axes| axes.iter().map(|&axis| x.shape()[axis]).product());
    let suits = order[first..end].iter().all(|&axis| reduced[axis])
        && order.iter().filter(|&&axis| !reduced[axis]).is_sorted()
        && x.layout.is_dense();
    (suits && sizes[1] > 0 && sizes[2] >= MIN_WIDTH).then_some(sizes)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct ReduceOuter {
    function: ReduceFunction,
    axes: Axes,
    slabs: [usize; 3],
}

impl Op for ReduceOuter {
    fn name(&self) -> &'static str {
        self.function.name()
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let shape = self.axes.result(operands[0], self.axes.of(operands[0])?);
        Ok(LoweredOp::computed(
            Layout::contiguous(&shape),
            Primitive::ReduceOuter { function: self.function, slabs: self.slabs },
        ))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        vjp.accumulate_into(vjp.operands[0].reduce_lanes(self.function, self.axes.clone()), vjp.gradient);
    }
}

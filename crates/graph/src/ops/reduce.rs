//! Sums and means, and the choice of axes that all reductions share.

use std::ops::RangeFull;

use lockgrad_kernels::{Layout, MAX_RANK, Shape};

use crate::ir::{CopyPlan, LoweredOp, Primitive, TensorType};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

/// The axes that a reduction removes: `..` for all, one axis, or a list. An empty list means all, as in PyTorch.
///
/// ```
/// # use lockgrad_graph::{Axes, Graph};
/// let graph = Graph::new();
/// let x = graph.zeros(&[2, 3, 4]);
/// assert!(x.sum(..).shape()?.is_empty());
/// assert_eq!(x.max([0, 2]).shape()?, [3]);
/// assert_eq!(x.mean(Axes::from(1).keepdim()).shape()?, [2, 1, 4]);
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Axes {
    listed: Shape,
    /// Whether the list was longer than any tensor's rank, and was cut short.
    overlong: bool,
    keepdim: bool,
}

impl Axes {
    /// Keeps the axes in the result, with extent 1.
    pub fn keepdim(self) -> Self {
        Axes { keepdim: true, ..self }
    }

    /// For each axis of `x`, whether it is reduced.
    pub(super) fn of(&self, x: &TensorType) -> Result<[bool; MAX_RANK], Fault> {
        let mut reduced = [self.listed.is_empty(); MAX_RANK];
        for &axis in &self.listed {
            x.extent(axis)?;
            if std::mem::replace(&mut reduced[axis], true) {
                return Err(Fault::Argument(format!("axis {axis} is listed twice")));
            }
        }
        if self.overlong {
            Err(Fault::Argument(format!("more than {MAX_RANK} axes are listed")))
        } else {
            Ok(reduced)
        }
    }

    /// The shape that is left of `x`.
    pub(super) fn result(&self, x: &TensorType, reduced: [bool; MAX_RANK]) -> Shape {
        let left = |(&extent, reduced)| if reduced { self.keepdim.then_some(1) } else { Some(extent) };
        x.shape().iter().zip(reduced).filter_map(left).collect()
    }
}

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        Axes::default()
    }
}

impl From<&[usize]> for Axes {
    fn from(axes: &[usize]) -> Self {
        Axes {
            listed: axes.iter().take(MAX_RANK).copied().collect(),
            overlong: axes.len() > MAX_RANK,
            keepdim: false,
        }
    }
}

impl<const N: usize> From<[usize; N]> for Axes {
    fn from(axes: [usize; N]) -> Self {
        Axes::from(&axes[..])
    }
}

impl From<usize> for Axes {
    fn from(axis: usize) -> Self {
        Axes::from([axis])
    }
}

impl Var<'_> {
    /// The sum over `axes`. It stays accurate over millions of elements.
    #[track_caller]
    pub fn sum(self, axes: impl Into<Axes>) -> Self {
        self.total(axes.into(), false)
    }

    /// The mean over `axes`. That of no elements is NaN.
    #[track_caller]
    pub fn mean(self, axes: impl Into<Axes>) -> Self {
        self.total(axes.into(), true)
    }

    /// The adjoint of broadcasting from `shape`.
    #[track_caller]
    pub(crate) fn sum_to(self, shape: &[usize]) -> Self {
        let own = self.extents();
        let added = own.len().saturating_sub(shape.len());
        let axes: Shape =
            (0..own.len()).filter(|&axis| axis < added || own[axis] != shape[axis - added]).collect();
        if axes.is_empty() { self } else { self.sum(&axes[..]).reshape(shape) }
    }

    #[track_caller]
    fn total(self, axes: Axes, divides: bool) -> Self {
        self.graph.record(&Total { axes, divides }, &[self], &[])
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Total {
    axes: Axes,
    divides: bool,
}

impl Op for Total {
    fn name(&self) -> &'static str {
        if self.divides { "mean" } else { "sum" }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let x = operands[0];
        let reduced = self.axes.of(x)?;
        let axes = || x.shape().iter().copied().zip(reduced);
        let terms: usize = axes().filter(|axis| axis.1).map(|axis| axis.0).product();
        let kept = Layout::contiguous(&self.axes.clone().keepdim().result(x, reduced));
        let to = axes()
            .zip(kept.strides())
            .map(|((extent, reduced), &stride)| (extent, if reduced { 0 } else { stride }));
        let scale = if self.divides { 1.0 / terms as f64 } else { 1.0 };
        let plan = CopyPlan::new(Layout::contiguous(&self.axes.result(x, reduced)), scale);
        Ok(plan.add_region(x, x.layout.clone(), to.collect(), 0).lower_as(Primitive::Sum))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (x, gradient) = (vjp.operands[0], vjp.gradient);
        let kept =
            x.inspect(|x| self.axes.clone().keepdim().result(x, self.axes.of(x).expect("they were checked")));
        let terms = x
            .extents()
            .iter()
            .zip(&kept)
            .filter(|(_, kept)| **kept == 1)
            .map(|(&extent, _)| extent as f64)
            .product::<f64>();
        vjp.accumulate(0, || {
            if self.divides { gradient / terms } else { gradient }.reshape(&kept).broadcast_to(&x.extents())
        });
    }
}

//! Views: new strides over the same elements. They move no data, forward or backward.

use lockgrad_kernels::{Layout, MAX_RANK, Shape};

use crate::error::require;
use crate::ir::{CopyPlan, LoweredOp, TensorType, ValueSource, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

impl Var<'_> {
    /// The same tensor with two axes swapped.
    #[track_caller]
    pub fn transpose(self, first: usize, second: usize) -> Self {
        self.restride(Restride::Transpose(first, second))
    }

    /// The transpose of a matrix.
    #[track_caller]
    pub fn t(self) -> Self {
        match self.inspect(|tensor| tensor.layout.rank()) {
            2 => self.transpose(0, 1),
            rank => self.refuse("t", Fault::Shape(format!("expected a matrix, but the rank is {rank}"))),
        }
    }

    /// The same tensor with its axes reordered: new axis `j` is old axis `order[j]`.
    #[track_caller]
    pub fn permute(self, order: &[usize]) -> Self {
        self.restride_by("permute", order, Restride::Permute)
    }

    /// The windows of `size` along `axis`, `step` apart, which must fit exactly. `axis` then counts the
    /// windows, and a new last axis runs along each. Where windows overlap, their gradients add.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let x = g.variable(&[1.0, 2.0, 3.0, 4.0, 5.0]);
    /// let windows = x.windows(0, 3, 2);
    /// assert_eq!(windows.value()?, array![[1.0, 2.0, 3.0], [3.0, 4.0, 5.0]].into_dyn());
    /// windows.sum(..).backward()?;
    /// assert_eq!(x.grad()?, array![1.0, 1.0, 2.0, 1.0, 1.0].into_dyn());
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn windows(self, axis: usize, size: usize, step: usize) -> Self {
        self.restride(Restride::Windows { axis, size, step })
    }

    /// The same elements, in row-major order, in another shape. They are copied first if they are not contiguous.
    #[track_caller]
    pub fn reshape(self, shape: &[usize]) -> Self {
        self.contiguous().restride_by("reshape", shape, Restride::Reshape)
    }

    /// [`reshape`](Self::reshape), which keeps the layout if the shape is the same.
    #[track_caller]
    pub(crate) fn viewed_as(self, shape: &[usize]) -> Self {
        if self.extents()[..] == *shape { self } else { self.reshape(shape) }
    }

    /// All the elements, in row-major order, as a vector.
    #[track_caller]
    pub fn flatten(self) -> Self {
        self.reshape(&[self.inspect(|tensor| tensor.layout.size())])
    }

    /// This tensor repeated along new leading axes and axes of extent 1, as NumPy broadcasts.
    #[track_caller]
    pub fn broadcast_to(self, shape: &[usize]) -> Self {
        self.restride_by("broadcast_to", shape, Restride::BroadcastTo)
    }

    /// The same value, through which no gradient flows.
    #[track_caller]
    pub fn detach(self) -> Self {
        let (detached, shape) = (self.without_gradient(), self.extents());
        let held = self
            .graph
            .engine
            .borrow_mut()
            .gradcheck_overrides
            .as_mut()
            .and_then(|overrides| overrides.register_detached(detached.node, &shape));
        match held {
            Some(value) => self.graph.constant(&value),
            None => detached,
        }
    }

    /// [`detach`](Self::detach), for a value that a gradient check should not hold still.
    #[track_caller]
    pub(crate) fn without_gradient(self) -> Self {
        self.graph.record(&Detach, &[self], &[])
    }

    #[track_caller]
    fn restride(self, op: Restride) -> Self {
        self.graph.record(&op, &[self], &[0])
    }

    #[track_caller]
    fn restride_by(self, name: &'static str, list: &[usize], op: fn(Shape) -> Restride) -> Self {
        match Shape::try_from(list) {
            Ok(list) => self.restride(op(list)),
            Err(_) => self.refuse(name, Fault::TooManyAxes(list.len())),
        }
    }
}

/// A view that starts where its operand does.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Restride {
    Transpose(usize, usize),
    Permute(Shape),
    Windows { axis: usize, size: usize, step: usize },
    Reshape(Shape),
    BroadcastTo(Shape),
}

impl Op for Restride {
    fn name(&self) -> &'static str {
        match self {
            Restride::Transpose(..) => "transpose",
            Restride::Permute(_) => "permute",
            Restride::Windows { .. } => "windows",
            Restride::Reshape(_) => "reshape",
            Restride::BroadcastTo(_) => "broadcast_to",
        }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let x = operands[0];
        let mut axes: Vec<(usize, usize)> = x.layout.axes().collect();
        let layout: Layout = match *self {
            Restride::Transpose(first, second) => {
                x.extent(first.max(second))?;
                axes.swap(first, second);
                axes.into_iter().collect()
            }
            Restride::Permute(ref order) => {
                order.iter().try_for_each(|&axis| x.extent(axis).map(drop))?;
                let complete = order.len() == axes.len() && (0..axes.len()).all(|axis| order.contains(&axis));
                require!(complete, Argument, "{order:?} is not a permutation of {} axes", axes.len());
                order.iter().map(|&axis| axes[axis]).collect()
            }
            Restride::Windows { axis, size, step } => {
                let (extent, stride) = (x.extent(axis)?, x.layout.strides()[axis]);
                require!(
                    size > 0 && step > 0,
                    Argument,
                    "the size, {size}, and the step, {step}, must be positive"
                );
                let fits = size <= extent && (extent - size) % step == 0;
                require!(
                    fits,
                    Shape,
                    "windows of {size} at steps of {step} do not fit a length of {extent} exactly"
                );
                if axes.len() == MAX_RANK {
                    return Err(Fault::TooManyAxes(MAX_RANK + 1));
                }
                axes[axis] = (1 + (extent - size) / step, stride * step.min(extent));
                axes.into_iter().chain([(size, stride)]).collect()
            }
            Restride::Reshape(ref shape) => {
                let (layout, size) = (checked_layout(shape)?, x.layout.size());
                require!(layout.size() == size, Shape, "{size} elements do not fill the shape {shape:?}");
                layout
            }
            Restride::BroadcastTo(ref shape) => {
                let refusal = || Fault::Shape(format!("{:?} does not broadcast to {shape:?}", x.shape()));
                x.layout.broadcast_to(shape).ok_or_else(refusal)?
            }
        };
        checked_layout(layout.shape())?;
        let whole = layout.size() == x.layout.size() && layout.is_dense();
        Ok(LoweredOp { immediates: 1, ..LoweredOp::new(layout, ValueSource::View { step: 0, whole }) })
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (shape, gradient) = (vjp.operands[0].extents(), vjp.gradient);
        vjp.accumulate(0, || match *self {
            Restride::Transpose(first, second) => gradient.transpose(first, second),
            Restride::Permute(ref order) => {
                let mut inverse = order.clone();
                order.iter().enumerate().for_each(|(new, &old)| inverse[old] = new);
                gradient.permute(&inverse)
            }
            Restride::Windows { axis, size, step } => {
                gradient.graph.record(&OverlapAdd { axis, size, step }, &[gradient], &[])
            }
            Restride::Reshape(_) => gradient.reshape(&shape),
            Restride::BroadcastTo(_) => gradient.sum_to(&shape),
        });
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Detach;

impl Op for Detach {
    fn name(&self) -> &'static str {
        "detach"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        Ok(LoweredOp::new(operands[0].layout.clone(), ValueSource::Detach))
    }
}

/// The adjoint of [`Var::windows`].
#[derive(Clone, PartialEq, Eq, Hash)]
struct OverlapAdd {
    axis: usize,
    size: usize,
    step: usize,
}

impl Op for OverlapAdd {
    fn name(&self) -> &'static str {
        "overlap_add"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (&OverlapAdd { axis, size, step }, x) = (self, operands[0]);
        let mut shape = x.shape()[..x.layout.rank() - 1].to_vec();
        shape[axis] = (shape[axis] - 1) * step + size;
        let result = TensorType { layout: checked_layout(&shape)?, ..x.clone() };
        let windows = Restride::Windows { axis, size, step }.lower(&[&result])?.layout;
        Ok(CopyPlan::new(result.layout, 1.0)
            .add_region(x, x.layout.clone(), windows, 0)
            .with_overlap()
            .lower())
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let gradient = vjp.gradient;
        vjp.accumulate(0, || gradient.windows(self.axis, self.size, self.step));
    }
}

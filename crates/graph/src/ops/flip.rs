//! Reversing axes.

use lockgrad_kernels::room;

use crate::ir::{LoweredOp, Primitive, TensorType};
use crate::op::{Op, VjpContext};
use crate::{Axes, Fault, Var};

impl Var<'_> {
    /// This tensor in reverse order along each of `axes`.
    ///
    /// ```
    /// # use lockgrad_graph::{Gradcheck, Graph};
    /// # use ndarray::{Array, s};
    /// let x = Array::from_shape_fn((3, 37), |(row, column)| (100 * row + column) as f32);
    /// assert_eq!(Graph::new().constant(&x).flip(&[1, 0]).value()?, x.slice(s![..;-1, ..;-1]).into_dyn());
    /// Gradcheck { second_order: true, seed: 1 }.run([&x], |_, [x]| x.flip(&[1]) * x)?;
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn flip(mut self, axes: &[usize]) -> Self {
        if let Err(fault) = self.inspect(|tensor| Axes::from(axes).of(tensor)) {
            return self.refuse("flip", fault);
        }
        let shape = self.extents();
        for &axis in axes {
            self = match room::check::<usize>(shape[axis]) {
                _ if self.inspect(|tensor| tensor.contiguous && axis + 1 == shape.len()) => {
                    self.graph.record(&Reverse, &[self], &[])
                }
                Ok(()) => self.index_select(axis, &Vec::from_iter((0..shape[axis]).rev())),
                Err(refusal) => self.refuse("flip", refusal.into()),
            };
        }
        self
    }
}

/// Along the last axis. It is its own adjoint.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Reverse;

impl Op for Reverse {
    const IS_ROW_WISE: bool = true;

    fn name(&self) -> &'static str {
        "flip"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let layout = &operands[0].layout;
        Ok(LoweredOp::copied(layout.clone(), Primitive::Reverse))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let gradient = vjp.gradient;
        vjp.accumulate(0, || gradient.graph.record(&Reverse, &[gradient.contiguous()], &[]));
    }
}

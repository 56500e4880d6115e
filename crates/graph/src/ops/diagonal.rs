//! The diagonal of a matrix, which is a view, and its adjoint, which lays a vector along one.

use lockgrad_kernels::Layout;

use crate::ir::{CopyPlan, LoweredOp, TensorType, ValueSource, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

impl Var<'_> {
    /// `yᵢ = xᵢᵢ`, for a matrix of any shape. It is a view, and its sum is the trace.
    ///
    /// ```
    /// # use lockgrad_graph::{Gradcheck, Graph};
    /// # use ndarray::array;
    /// let x = array![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]];
    /// assert_eq!(Graph::new().constant(&x).diagonal().elements()?, [1.0, 5.0]);
    /// Gradcheck { second_order: true, seed: 1 }.run([&x], |_, [x]| x.diagonal().sin() * x.t().diagonal())?;
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[doc(alias = "trace")]
    #[track_caller]
    pub fn diagonal(self) -> Self {
        self.graph.record(&Diagonal, &[self], &[0])
    }
}

fn diagonal_of(matrix: &Layout) -> Result<Layout, Fault> {
    match (matrix.shape(), matrix.strides()) {
        (&[rows, columns], &[down, along]) => Ok(Layout::from_iter([(rows.min(columns), down + along)])),
        (shape, _) => Err(Fault::Shape(format!("expected a matrix, but the shape is {shape:?}"))),
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Diagonal;

impl Op for Diagonal {
    fn name(&self) -> &'static str {
        "diagonal"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let view = ValueSource::View { step: 0, whole: false };
        Ok(LoweredOp { immediates: 1, ..LoweredOp::new(diagonal_of(&operands[0].layout)?, view) })
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (shape, gradient) = (vjp.operands[0].extents(), vjp.gradient);
        vjp.accumulate(0, || {
            gradient.graph.record(&AlongDiagonal { shape: [shape[0], shape[1]] }, &[gradient], &[])
        });
    }
}

/// A matrix of zeros, but for its diagonal.
#[derive(Clone, PartialEq, Eq, Hash)]
struct AlongDiagonal {
    shape: [usize; 2],
}

impl Op for AlongDiagonal {
    fn name(&self) -> &'static str {
        "along_diagonal"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (x, result) = (operands[0], checked_layout(&self.shape)?);
        let diagonal = diagonal_of(&result)?;
        Ok(CopyPlan::new(result, 1.0).add_region(x, x.layout.clone(), diagonal, 0).lower())
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let gradient = vjp.gradient;
        vjp.accumulate(0, || gradient.diagonal());
    }
}

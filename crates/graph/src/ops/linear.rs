//! The product with a weight. The rows of a whole batch go through it as one matrix, however many each node has.

use super::matmul::is_gemm_layout;
use crate::error::require;
use crate::ir::{LoweredOp, Primitive, TensorType, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

impl Var<'_> {
    /// `self·weightᵀ + bias`, for `self` of shape `[.., in]`, `weight` `[out, in]` and `bias` `[out]`. The result is
    /// `[.., out]`.
    ///
    /// The bias may differ from node to node. A recurrence passes its input's projection there.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let (x, weight) = (g.constant(&[1.0, 2.0]), g.constant(&array![[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]));
    /// assert_eq!(x.linear(weight, None).elements()?, [1.0, 2.0, 3.0]);
    /// assert_eq!(x.linear(weight, g.constant(&[10.0, 20.0, 30.0])).elements()?, [11.0, 22.0, 33.0]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn linear(self, weight: Self, bias: impl Into<Option<Self>>) -> Self {
        self.project(Linear::Linear, weight, bias.into())
    }

    #[track_caller]
    pub(super) fn project(self, op: Linear, weight: Self, bias: Option<Self>) -> Self {
        let x = self.in_rows();
        let weight = weight.copy_unless(is_gemm_layout);
        match bias {
            Some(bias) => self.graph.record(&op, &[x, weight, bias.contiguous()], &[]),
            None => self.graph.record(&op, &[x, weight], &[]),
        }
    }
}

/// The method that the user called.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Linear {
    Linear,
    MatMul,
}

impl Op for Linear {
    const IS_ROW_WISE: bool = true;

    fn name(&self) -> &'static str {
        if *self == Linear::Linear { "linear" } else { "matmul" }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (x, weight) = (operands[0], operands[1]);
        let (&[.., width], &[outputs, inputs]) = (x.shape(), weight.shape()) else {
            return Err(Fault::Shape("expected an input [.., in] and a weight [out, in]".into()));
        };
        require!(width == inputs, Shape, "the input has {width} features but the weight takes {inputs}");
        let result = checked_layout(&[x.layout.split_last().0.shape(), &[outputs]].concat())?;
        if let Some(tensor) = operands.get(2) {
            require!(
                tensor.shape() == [outputs],
                Shape,
                "the weight gives {outputs} features but the bias is {:?}",
                tensor.shape()
            );
        }
        Ok(LoweredOp::products(result, inputs, Primitive::Linear))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (x, weight, gradient) = (vjp.operands[0], vjp.operands[1], vjp.gradient);

        let (rows, &[outputs, inputs]) =
            (x.inspect(|tensor| tensor.layout.split_last().0.size()), &weight.extents()[..])
        else {
            unreachable!("a weight is a matrix")
        };
        vjp.accumulate(0, || gradient.linear(weight.t(), None));
        vjp.accumulate_product(1, || [gradient.reshape(&[rows, outputs]), x.reshape(&[rows, inputs])]);
        vjp.accumulate(2, || gradient.sum_to(&[outputs]));
    }
}

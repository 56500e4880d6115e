//! The general matrix product.

use super::dot::Dot;
use super::linear::Linear;
use crate::error::require;
use crate::ir::{LoweredOp, Primitive, TensorType, broadcast_shapes, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

impl Var<'_> {
    /// The matrix product of `[.., m, k]` and `[.., k, n]`, which is `[.., m, n]`. As in PyTorch, a vector counts as a
    /// row on the left and as a column on the right, and axes before the last two broadcast.
    ///
    /// With a matrix or vector parameter on the right, or a matrix one on the left of a vector, it is as fast as
    /// [`linear`](Self::linear).
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let (matrix, vector) = (g.constant(&array![[1.0, 2.0], [3.0, 4.0]]), g.constant(&[1.0, 10.0]));
    /// assert_eq!(matrix.matmul(vector).elements()?, [21.0, 43.0]);
    /// assert_eq!(vector.matmul(matrix).elements()?, [31.0, 42.0]);
    /// assert_eq!(g.zeros(&[5, 1, 2, 3]).matmul(g.zeros(&[4, 3, 6])).shape()?, [5, 4, 2, 6]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn matmul(self, other: Self) -> Self {
        let look = |tensor: &TensorType| (tensor.layout.rank(), tensor.shared.is_some());
        let ((left_rank, left_is_weight), (right_rank, right_is_weight)) =
            (self.inspect(look), other.inspect(look));
        // Anything that does not fit goes to the general op, whose errors speak of the operands as given.
        let (left, right) = (self.extents(), other.extents());
        let fits = self.graph.owns(&other) && left_rank > 0 && left.last() == right.first();
        match (left_rank, right_rank) {
            (1, 1) if fits => self.dot(other, Dot::MatMul),
            (_, 2) if fits && right_is_weight => self.project(Linear::MatMul, other.t(), None),
            (2, 1) if fits && left_is_weight => other.project(Linear::MatMul, self, None),
            (_, 1) if fits && right_is_weight => self
                .project(Linear::MatMul, other.reshape(&[1, right[0]]), None)
                .viewed_as(&left[..left_rank - 1]),
            _ => self.graph.record(
                &MatMul,
                &[self.copy_unless(is_gemm_layout), other.copy_unless(is_gemm_layout)],
                &[],
            ),
        }
    }
}

/// Whether a product can write the gradient of this operand: its matrices need contiguous rows or columns.
pub(super) fn is_gemm_layout(tensor: &TensorType) -> bool {
    tensor.contiguous || tensor.layout.strides().iter().rev().take(2).any(|&stride| stride == 1)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct MatMul;

impl Op for MatMul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (left, right) = (operands[0].shape(), operands[1].shape());
        // A vector is one row on the left, and one column on the right.
        let (Some((&inner, left_outer)), Some((&last, right_outer))) =
            (left.split_last(), right.split_last())
        else {
            return Err(Fault::Shape("a scalar is neither a vector nor a matrix".into()));
        };
        let (rows, left_outer) =
            left_outer.split_last().map_or((None, &[][..]), |(&rows, outer)| (Some(rows), outer));
        let (other, columns, right_outer) = right_outer
            .split_last()
            .map_or((last, None, &[][..]), |(&rows, outer)| (rows, Some(last), outer));
        require!(
            inner == other,
            Shape,
            "the left side has {inner} columns but the right side has {other} rows"
        );
        let shape =
            Vec::from_iter(broadcast_shapes(left_outer, right_outer)?.into_iter().chain(rows).chain(columns));
        Ok(LoweredOp::products(checked_layout(&shape)?, inner, Primitive::MatMul))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (mut shapes, gradient) =
            ([0, 1].map(|index| vjp.operands[index].extents().to_vec()), vjp.gradient);
        // With the axes that a vector lacks, everything is a stack of matrices.
        let mut result = gradient.extents().to_vec();
        if shapes[1].len() == 1 {
            shapes[1].push(1);
            result.push(1);
        }
        if shapes[0].len() == 1 {
            shapes[0].insert(0, 1);
            result.insert(result.len() - 1, 1);
        }
        let (operands, gradient) = (vjp.operands, gradient.viewed_as(&result));
        let turned = |index: usize| {
            operands[index]
                .viewed_as(&shapes[index])
                .transpose(shapes[index].len() - 2, shapes[index].len() - 1)
        };
        vjp.accumulate(0, || gradient.matmul(turned(1)).sum_to(&shapes[0]).viewed_as(&operands[0].extents()));
        vjp.accumulate(1, || turned(0).matmul(gradient).sum_to(&shapes[1]).viewed_as(&operands[1].extents()));
    }
}

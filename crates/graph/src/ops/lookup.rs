//! Rows of a table. The gradient of a parameter table is sparse.

use lockgrad_kernels::Shape;

use crate::error::require;
use crate::ir::{LoweredOp, Primitive, TensorType, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

/// One index or label, or a list of them.
pub trait Indices {
    /// Whether this is a list, which gives a lookup's result an axis, rather than one number.
    const IS_LIST: bool = true;

    /// The numbers.
    fn as_indices(&self) -> &[usize];
}

impl Indices for usize {
    const IS_LIST: bool = false;

    fn as_indices(&self) -> &[usize] {
        std::slice::from_ref(self)
    }
}

impl<const N: usize> Indices for [usize; N] {
    fn as_indices(&self) -> &[usize] {
        self
    }
}

impl<List: AsRef<[usize]> + ?Sized> Indices for &List {
    fn as_indices(&self) -> &[usize] {
        (*self).as_ref()
    }
}

impl Var<'_> {
    /// Rows of this matrix `[rows, width]`: a vector `[width]` for one index, and a matrix `[n, width]` for a list.
    ///
    /// If the matrix is a parameter, only those rows of its gradient are written.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let table = g.constant(&array![[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]);
    /// assert_eq!(table.embedding(1).value()?, array![3.0, 4.0].into_dyn());
    /// assert_eq!(table.embedding([2, 0]).value()?, array![[5.0, 6.0], [1.0, 2.0]].into_dyn());
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn embedding<I: Indices>(self, indices: I) -> Self {
        let indices = indices.as_indices();
        self.look_up(Lookup::Embedding { count: I::IS_LIST.then_some(indices.len()) }, indices)
    }

    /// The entries of `axis` at `indices`, in that order. Along the first axis of a parameter, the gradient is sparse.
    #[track_caller]
    pub fn index_select(self, axis: usize, indices: &[usize]) -> Self {
        let op = Lookup::IndexSelect { count: indices.len() };
        match self.inspect(|tensor| tensor.extent(axis)) {
            Ok(_) if axis == 0 => self.look_up(op, indices),
            Ok(_) => self.transpose(0, axis).look_up(op, indices).transpose(0, axis),
            Err(fault) => self.refuse(op.name(), fault),
        }
    }

    /// The adjoint of a lookup: a table of zeros of this `shape`, with each row of this matrix added at its index.
    pub(crate) fn scatter_rows(self, indices: &[usize], shape: Shape) -> Self {
        self.graph.record(&ScatterRows { shape }, &[self.contiguous()], indices)
    }

    #[track_caller]
    pub(super) fn look_up(self, op: Lookup, indices: &[usize]) -> Self {
        self.graph.record(&op, &[self.contiguous()], indices)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Lookup {
    Embedding { count: Option<usize> },
    IndexSelect { count: usize },
    Select,
}

impl Op for Lookup {
    fn name(&self) -> &'static str {
        match self {
            Lookup::Embedding { .. } => "embedding",
            Lookup::IndexSelect { .. } => "index_select",
            Lookup::Select => "select",
        }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (table, mut count) = (operands[0], None);
        if let Lookup::Embedding { count: listed } = *self {
            require!(
                table.layout.rank() == 2,
                Shape,
                "a table must be a matrix, but its shape is {:?}",
                table.shape()
            );
            count = listed;
        } else if let Lookup::IndexSelect { count: listed } = *self {
            count = Some(listed);
        }
        let result = checked_layout(&[count.as_slice(), &table.shape()[1..]].concat())?;
        let count = count.unwrap_or(1);
        Ok(LoweredOp { immediates: count, ..LoweredOp::copied(result, Primitive::GatherRows) })
    }

    #[inline]
    fn check_immediates(&self, table: &TensorType, indices: &[usize]) -> Result<(), Fault> {
        let len = table.shape()[0];
        indices.iter().find(|&&index| index >= len).map_or(Ok(()), |&index| Err(Fault::Index { index, len }))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let width = vjp.operands[0].extents()[1..].iter().product();
        vjp.accumulate_rows(vjp.gradient.reshape(&[vjp.immediates.len(), width]));
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct ScatterRows {
    shape: Shape,
}

impl Op for ScatterRows {
    fn name(&self) -> &'static str {
        "scatter_rows"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let count = operands[0].extent(0)?;
        Ok(LoweredOp {
            immediates: count,
            ..LoweredOp::copied(checked_layout(&self.shape)?, Primitive::ScatterRows)
        })
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (table, immediates) =
            (vjp.gradient.viewed_as(&[self.shape[0], self.shape[1..].iter().product()]), vjp.immediates);
        vjp.accumulate(0, || table.embedding(immediates));
    }
}

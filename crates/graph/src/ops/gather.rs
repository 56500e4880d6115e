//! Single elements by their indices: `gather`, its adjoint, and `topk`.
//!
//! The indices are a tensor like any other, so those that `topk` computes need not be read before they are used.

use lockgrad_kernels::with_real;
use ndarray::{ArrayViewD, AsArray, Dimension};

use crate::error::require;
use crate::ir::{LoweredOp, Primitive, TensorType, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

/// Up to here an `f32` holds every index.
const MAX_AXIS_LEN: usize = 1 << 24;

/// The result of [`Var::topk`].
#[derive(Clone, Copy, Debug)]
pub struct TopK<'g> {
    /// The best first.
    pub values: Var<'g>,
    /// Where each was along the axis, as whole numbers.
    pub indices: Var<'g>,
}

impl<'g> Var<'g> {
    /// The elements that `index` names along `axis`: for a matrix and axis 1, `y[i, j] = self[i, index[i, j]]`.
    /// The result has the shape of `index`, whose other axes may be shorter than this tensor's.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let x = g.constant(&array![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]);
    /// assert_eq!(x.gather(1, &array![[2], [0]]).value()?, array![[3.0], [4.0]].into_dyn());
    /// assert_eq!(x.gather(0, &array![[1, 0, 1]]).value()?, array![[4.0, 2.0, 6.0]].into_dyn());
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn gather<'a, D: Dimension>(self, axis: usize, index: impl AsArray<'a, usize, D>) -> Self {
        let index = index.into().into_dyn();
        match self.index_lanes(axis, &index) {
            Ok((indices, last)) => {
                let lanes = self.corner(index.shape(), Some(axis)).transpose(axis, last);
                lanes.by_index(IndexOp::Gather, indices).transpose(axis, last)
            }
            Err(fault) => self.refuse("gather", fault),
        }
    }

    /// This tensor with `source` added where [`gather`](Self::gather) would take it from: for a matrix and axis 1,
    /// `y[i, index[i, j]] += source[i, j]`. `source` may be larger than `index`.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// let g = Graph::new();
    /// let sums = g.zeros(&[3]).scatter_add(0, &[2, 0, 2], g.constant(&[1.0, 10.0, 100.0]));
    /// assert_eq!(sums.elements()?, [10.0, 0.0, 101.0]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn scatter_add<'a, D: Dimension>(
        self,
        axis: usize,
        index: impl AsArray<'a, usize, D>,
        source: Self,
    ) -> Self {
        let (index, shape) = (index.into().into_dyn(), self.extents());
        let checked = covers(&source.extents(), index.shape(), None).and(self.index_lanes(axis, &index));
        let (indices, last) = match checked {
            Ok(checked) => checked,
            Err(fault) => return self.graph.refuse("scatter_add", fault, &[self, source]),
        };
        let lanes = source.corner(index.shape(), None).transpose(axis, last);
        let mut placed = lanes.by_index(IndexOp::Scatter { len: shape[axis] }, indices).transpose(axis, last);
        for other in (0..=last).filter(|&other| other != axis && index.shape()[other] < shape[other]) {
            placed = placed.zero_padded(other, 0, shape[other] - index.shape()[other]);
        }
        self.padd(placed)
    }

    /// The `k` greatest elements along `axis`, or the least unless `largest`. That axis has the extent `k` in both
    /// results. NaN counts as greatest, and of equal elements the earlier comes first.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// let g = Graph::new();
    /// let best = g.constant(&[3.0, 9.0, 1.0, 9.0, 5.0]).topk(3, 0, true);
    /// assert_eq!(best.values.elements()?, [9.0, 9.0, 5.0]);
    /// assert_eq!(best.indices.elements()?, [1.0, 3.0, 4.0]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[doc(alias = "argmax", alias = "sort")]
    #[track_caller]
    pub fn topk(self, k: usize, axis: usize, largest: bool) -> TopK<'g> {
        let last = match self.inspect(|tensor| tensor.extent(axis).map(|_| tensor.layout.rank() - 1)) {
            Ok(last) => last,
            Err(fault) => return TopK { values: self.refuse("topk", fault), indices: self },
        };
        let lanes = self.transpose(axis, last).contiguous();
        let indices = self.graph.record(&Rank { k, largest }, &[lanes.without_gradient()], &[]);
        TopK {
            values: lanes.by_index(IndexOp::Gather, indices).transpose(axis, last),
            indices: indices.transpose(axis, last),
        }
    }

    /// `index` as a constant with `axis` last, and the number of the last axis.
    #[track_caller]
    fn index_lanes(self, axis: usize, index: &ArrayViewD<usize>) -> Result<(Self, usize), Fault> {
        let len = self.inspect(|tensor| tensor.extent(axis))?;
        covers(&self.extents(), index.shape(), Some(axis))?;
        // Without a branch or a wide integer, the conversion runs on vectors. An index beyond the axis sets the top
        // bit.
        let mut flags = 0;
        let mut convert = |index: usize| {
            flags |= index | len.wrapping_sub(index).wrapping_sub(1);
            index as i32
        };
        let indices = self.graph.filled(index.shape(), |values, start| {
            with_real!(values.precision(), T => {
                let slots = &mut values.as_mut_slice::<T>()[start..];
                match index.as_slice() {
                    Some(all) => slots.iter_mut().zip(all).for_each(|(slot, &index)| *slot = convert(index) as T),
                    None => slots.iter_mut().zip(index).for_each(|(slot, &index)| *slot = convert(index) as T),
                }
            })
        });
        if flags.leading_zeros() == 0 {
            let index = *index.iter().find(|&&index| index >= len).expect("one was flagged");
            return Err(Fault::Index { index, len });
        }
        Ok((indices.transpose(axis, index.ndim() - 1).contiguous(), index.ndim() - 1))
    }

    /// The first elements of each axis but the one that is `kept`.
    #[track_caller]
    fn corner(mut self, shape: &[usize], kept: Option<usize>) -> Self {
        for (axis, extent) in self.extents().into_iter().enumerate() {
            if Some(axis) != kept && shape[axis] < extent {
                self = self.narrow(axis, 0, shape[axis]);
            }
        }
        self
    }

    #[track_caller]
    fn by_index(self, op: IndexOp, indices: Self) -> Self {
        self.graph.record(&op, &[self.contiguous(), indices], &[])
    }
}

fn covers(shape: &[usize], index: &[usize], free: Option<usize>) -> Result<(), Fault> {
    let fits = shape.len() == index.len()
        && (0..shape.len()).all(|axis| Some(axis) == free || index[axis] <= shape[axis]);
    require!(fits, Shape, "an index of shape {index:?} does not fit in {shape:?}");
    Ok(())
}

/// Lowers an op that maps each vector along the last axis of `x` to `width` elements, with indices below `len`.
fn lower_indexed(x: &TensorType, len: usize, width: usize, primitive: Primitive) -> Result<LoweredOp, Fault> {
    require!(len <= MAX_AXIS_LEN, Shape, "the axis has {len} elements, and the most is {MAX_AXIS_LEN}");
    Ok(LoweredOp::computed(checked_layout(&[x.layout.split_last().0.shape(), &[width]].concat())?, primitive))
}

/// Along the last axis. Each is the adjoint of the other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum IndexOp {
    Gather,
    Scatter { len: usize },
}

impl Op for IndexOp {
    fn name(&self) -> &'static str {
        if *self == IndexOp::Gather { "gather" } else { "scatter_add" }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let [width, k] = [0, 1].map(|index| operands[index].layout.split_last().1.0);
        match *self {
            IndexOp::Gather => lower_indexed(operands[0], width, k, Primitive::Gather),
            IndexOp::Scatter { len } => lower_indexed(operands[0], len, len, Primitive::Scatter),
        }
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (len, indices, gradient) =
            (vjp.operands[0].inspect(|x| x.layout.split_last().1.0), vjp.operands[1], vjp.gradient);
        vjp.accumulate(0, || {
            gradient.by_index(
                if *self == IndexOp::Gather { IndexOp::Scatter { len } } else { IndexOp::Gather },
                indices,
            )
        });
    }
}

/// The indices of the best `k` along the last axis.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Rank {
    k: usize,
    largest: bool,
}

impl Op for Rank {
    fn name(&self) -> &'static str {
        "topk"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (&Rank { k, largest }, len) = (self, operands[0].layout.split_last().1.0);
        require!(k <= len, Shape, "{k} elements cannot be taken from {len}");
        lower_indexed(operands[0], len, k, Primitive::TopK { largest })
    }
}

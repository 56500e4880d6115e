//! Joining tensors, and the named nodes that cut or fold a vector.

use lockgrad_kernels::Layout;
use smallvec::SmallVec;

use crate::error::require;
use crate::ir::{CopyPlan, LoweredOp, TensorType, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Graph, Var};

impl Graph {
    /// Concat: any number of vectors, end to end.
    #[track_caller]
    pub fn concat<'g>(&'g self, parts: impl IntoIterator<Item = Var<'g>>) -> Var<'g> {
        self.concat_padded(parts, 0)
    }

    /// Concat with `distance` zeros in front, or, if it is negative, behind.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// let g = Graph::new();
    /// let parts = [g.constant(&[1.0, 2.0]), g.constant(&[3.0])];
    /// assert_eq!(g.concat_padded(parts, 2).elements()?, [0.0, 0.0, 1.0, 2.0, 3.0]);
    /// assert_eq!(g.concat_padded(parts, -1).elements()?, [1.0, 2.0, 3.0, 0.0]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn concat_padded<'g>(&'g self, parts: impl IntoIterator<Item = Var<'g>>, distance: isize) -> Var<'g> {
        self.join(Join::Concat { distance }, &parts.into_iter().collect::<Parts>())
    }

    /// One or more tensors joined along `axis`. Their other extents must agree.
    #[track_caller]
    pub fn cat<'g>(&'g self, parts: impl IntoIterator<Item = Var<'g>>, axis: usize) -> Var<'g> {
        self.join(Join::Cat { axis, name: "cat" }, &parts.into_iter().collect::<Parts>())
    }

    /// Merge: [`cat`](Self::cat) under EBLearn's name. [`merge_groups`](Self::merge_groups) makes several at once.
    #[track_caller]
    pub fn merge<'g>(&'g self, parts: impl IntoIterator<Item = Var<'g>>, axis: usize) -> Var<'g> {
        self.join(Join::Cat { axis, name: "Merge" }, &parts.into_iter().collect::<Parts>())
    }

    /// One or more tensors of one shape, along a new `axis`: `n` matrices `[a, b]` along axis 1 give `[a, n, b]`.
    #[track_caller]
    pub fn stack<'g>(&'g self, parts: impl IntoIterator<Item = Var<'g>>, axis: usize) -> Var<'g> {
        self.join(Join::Stack { axis }, &parts.into_iter().collect::<Parts>())
    }

    #[track_caller]
    fn join<'g>(&'g self, join: Join, parts: &[Var<'g>]) -> Var<'g> {
        self.record(&join, parts, &[])
    }
}

/// Operands are collected before the tape is borrowed, because their iterator may record.
type Parts<'g> = SmallVec<Var<'g>, 16>;

impl Var<'_> {
    /// CHead: the first `len` elements of a vector, which is extended with zeros if it is shorter.
    #[track_caller]
    pub fn chead(self, len: usize) -> Self {
        match self.inspect(|tensor| tensor.width().is_ok_and(|width| len <= width)) {
            true => self.head(len),
            false => self.graph.record(&CHead { len }, &[self], &[]),
        }
    }

    /// HalfMerge: `yᵢ = x₂ᵢ + x₂ᵢ₊₁`, for a vector of even length.
    #[track_caller]
    pub fn half_merge(self) -> Self {
        self.graph.record(&HalfMerge, &[self], &[])
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Join {
    Concat { distance: isize },
    Cat { axis: usize, name: &'static str },
    Stack { axis: usize },
}

impl Op for Join {
    fn name(&self) -> &'static str {
        match self {
            Join::Concat { .. } => "Concat",
            Join::Cat { name, .. } => name,
            Join::Stack { .. } => "stack",
        }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (axis, stacks) = match *self {
            Join::Concat { distance } => return concat(operands, distance),
            Join::Cat { axis, .. } => (axis, false),
            Join::Stack { axis } => (axis, true),
        };
        require!(!operands.is_empty(), Argument, "there is nothing to join, so the result has no shape");
        let first = operands[0].shape();
        let rank = first.len() + usize::from(stacks);
        if axis >= rank {
            return Err(Fault::Axis { axis, rank });
        }
        let mut shape = first.to_vec();
        for other in operands.iter().map(|operand| operand.shape()) {
            let agrees = |index| first[index] == other[index] || (index == axis && !stacks);
            let fits = first.len() == other.len() && (0..first.len()).all(agrees);
            require!(fits, Shape, "{first:?} and {other:?} cannot be joined along axis {axis}");
        }
        if stacks {
            shape.insert(axis, operands.len());
        } else {
            shape[axis] =
                operands.iter().fold(0, |total, operand| total.saturating_add(operand.shape()[axis]));
        }
        let layout_of = |operand: &TensorType| {
            let (before, after) = (operand.layout.axes().take(axis), operand.layout.axes().skip(axis));
            before.chain(stacks.then_some((1, 0))).chain(after).collect()
        };
        let mut result = checked_layout(&shape)?;
        if !stacks && !operands[0].contiguous && operands[0].layout.is_dense() {
            // Images that are joined keep their channels last.
            result = Layout::dense(&shape, &operands[0].layout.order());
        }
        Ok(side_by_side(result, (axis, 0), operands, layout_of))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (gradient, mut start) =
            (vjp.gradient, if let Join::Concat { distance } = *self { distance.max(0) as usize } else { 0 });
        for (index, part) in vjp.operands.iter().enumerate() {
            let axis = match *self {
                Join::Stack { axis } => {
                    vjp.accumulate(index, || gradient.select(axis, index));
                    continue;
                }
                Join::Cat { axis, .. } => axis,
                Join::Concat { .. } => 0,
            };
            let len = part.extents()[axis];
            vjp.accumulate(index, || gradient.narrow(axis, start, len));
            start += len;
        }
    }
}

fn concat(operands: &[&TensorType], distance: isize) -> Result<LoweredOp, Fault> {
    let mut width = distance.unsigned_abs();
    for operand in operands {
        width = width.saturating_add(operand.width()?);
    }
    let start = distance.max(0) as usize;
    Ok(side_by_side(checked_layout(&[width])?, (0, start), operands, |operand| operand.layout.clone()))
}

/// Lays the operands along `axis` of `result`, from index `start` on.
fn side_by_side(
    result: Layout,
    (axis, mut start): (usize, usize),
    operands: &[&TensorType],
    layout_of: impl Fn(&TensorType) -> Layout,
) -> LoweredOp {
    let stride = result.strides()[axis];
    let mut plan = CopyPlan::new(result, 1.0);
    for operand in operands {
        let layout = layout_of(operand);
        let extent = layout.shape()[axis];
        plan = plan.add_block(operand, layout, start * stride);
        start += extent;
    }
    plan.lower()
}

/// Of a vector that is too short. Otherwise it is a view.
#[derive(Clone, PartialEq, Eq, Hash)]
struct CHead {
    len: usize,
}

impl Op for CHead {
    fn name(&self) -> &'static str {
        "CHead"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let x = operands[0];
        x.width()?;
        Ok(CopyPlan::new(checked_layout(&[self.len])?, 1.0).add_block(x, x.layout.clone(), 0).lower())
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (len, gradient) = (vjp.operands[0].extents()[0], vjp.gradient);
        vjp.accumulate(0, || gradient.chead(len));
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct HalfMerge;

impl Op for HalfMerge {
    fn name(&self) -> &'static str {
        "HalfMerge"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let x = operands[0];
        let (width, stride) = (x.width()?, x.layout.strides()[0]);
        require!(width % 2 == 0, Shape, "the width must be even, but it is {width}");
        let (pairs, sums) = ([(width / 2, 2 * stride), (2, stride)], [(width / 2, 1), (2, 0)]);
        let plan = CopyPlan::new(Layout::contiguous(&[width / 2]), 1.0);
        Ok(plan.add_region(x, Layout::from_iter(pairs), Layout::from_iter(sums), 0).lower())
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let gradient = vjp.gradient;
        vjp.accumulate(0, || gradient.graph.stack([gradient; 2], 1).flatten());
    }
}

//! Views of a part of a tensor. They move no data, forward or backward.

use lockgrad_kernels::{Layout, Shape, room};

use super::lookup::Lookup;
use crate::error::require;
use crate::ir::{LoweredOp, TensorType, ValueSource};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

impl Var<'_> {
    /// The tensor at `index` of `axis`, without that axis.
    ///
    /// A row of a matrix parameter is recorded as a [lookup](Self::embedding), so that different rows batch
    /// together and the gradient stays sparse.
    #[track_caller]
    pub fn select(self, axis: usize, index: usize) -> Self {
        if axis == 0 && self.inspect(|tensor| tensor.is_parameter() && matches!(tensor.layout.rank(), 1 | 2))
        {
            return self.look_up(Lookup::Select, &[index]);
        }
        self.slice(Slice::Select { axis }, index)
    }

    /// The [selection](Self::select) of each index of `axis`, in order, as when a matrix's rows are to feed an LSTM.
    #[track_caller]
    pub fn unbind(self, axis: usize) -> Vec<Self> {
        let checked = self.inspect(|tensor| tensor.extent(axis));
        match checked.and_then(|len| Ok(room::check::<Self>(len).map(|()| len)?)) {
            Ok(len) => {
                let mut parts = Vec::with_capacity(len);
                for index in 0..len {
                    parts.push(self.select(axis, index));
                }
                parts
            }
            Err(fault) => vec![self.refuse("unbind", fault)],
        }
    }

    /// The `len` indices of `axis` from `start` on.
    #[track_caller]
    pub fn narrow(self, axis: usize, start: usize, len: usize) -> Self {
        self.slice(Slice::Narrow { axis, len }, start)
    }

    /// Selection: the `len` elements of a vector from `start` on.
    #[track_caller]
    pub fn selection(self, start: usize, len: usize) -> Self {
        self.slice(Slice::Selection { len }, start)
    }

    /// A vector in `N` equal parts, such as the gates of a recurrent cell. Each is a Selection.
    #[track_caller]
    pub fn chunks<const N: usize>(self) -> [Self; N] {
        let split = self.inspect(|tensor| {
            let width = tensor.width()?;
            require!(
                N > 0 && width % N == 0,
                Shape,
                "a width of {width} does not split into {N} equal parts"
            );
            Ok(width / N)
        });
        let mut parts = [self; N];
        match split {
            Ok(len) => {
                parts[0] = self.selection(0, len);
                for index in 1..N {
                    parts[index] = match parts[0].view_again(index * len) {
                        Some(part) => part,
                        None => self.selection(index * len, len),
                    };
                }
            }
            Err(fault) => parts.fill(self.refuse("chunks", fault)),
        }
        parts
    }

    /// Unconcat: undoes [`Graph::concat_padded`](crate::Graph::concat_padded). The parts have the given
    /// `widths`, and the padding of `distance` is left out.
    #[track_caller]
    pub fn unconcat(self, widths: &[usize], distance: isize) -> Vec<Self> {
        let checked = self.inspect(|tensor| {
            let (width, padding) = (tensor.width()?, distance.unsigned_abs());
            let total = widths.iter().fold(padding, |total, &width| total.saturating_add(width));
            require!(total == width, Shape, "widths {widths:?} and {padding} zeros do not add up to {width}");
            Ok(())
        });
        if let Err(fault) = checked {
            return vec![self.refuse("Unconcat", fault); widths.len()];
        }
        let (mut parts, mut start) = (Vec::with_capacity(widths.len()), distance.max(0) as usize);
        for &len in widths {
            parts.push(self.slice(Slice::Unconcat { len }, start));
            start += len;
        }
        parts
    }

    /// CHead of a vector that is long enough.
    #[track_caller]
    pub(super) fn head(self, len: usize) -> Self {
        self.slice(Slice::Head { len }, 0)
    }

    /// A view like this one, from another `start` that is known to fit, unless that needs another signature or fails.
    #[inline]
    fn view_again(self, start: usize) -> Option<Self> {
        let recorder = &mut self.graph.engine.borrow_mut().recorder;
        let node = recorder.tape.node(self.node);
        let (&[viewed], signature, site) = (recorder.tape.operands(node), node.signature, node.site) else {
            return None;
        };
        let is_alike = recorder.get_type(viewed).shared.is_none() && recorder.try_reserve([1; 3]).is_ok();
        is_alike.then(|| Var { node: recorder.push_fixed(signature, [viewed], [start], site), ..self })
    }

    /// The array of this `shape` from `start` on in a computed node's memory, which includes what it saved.
    #[track_caller]
    pub(crate) fn part(self, start: usize, shape: &[usize]) -> Self {
        self.graph.record(&Part { start, shape: shape.iter().copied().collect() }, &[self], &[1])
    }

    #[track_caller]
    #[inline(always)]
    fn slice(self, slice: Slice, start: usize) -> Self {
        self.record_slice(
            &SliceOp { slice, pinned: self.inspect(|tensor| tensor.shared.map(|_| start)) },
            start,
        )
    }

    #[track_caller]
    fn record_slice(self, op: &SliceOp, start: usize) -> Self {
        self.graph.record(op, &[self], &[start])
    }
}

/// A range of one axis. Where it starts is the node's immediate.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Slice {
    Select { axis: usize },
    Narrow { axis: usize, len: usize },
    Selection { len: usize },
    Head { len: usize },
    Unconcat { len: usize },
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct SliceOp {
    slice: Slice,
    /// The start, if the operand is shared: each part of a weight is a weight of its own.
    pinned: Option<usize>,
}

impl SliceOp {
    /// The axis, and the length of the range if the axis stays.
    fn range(&self) -> (usize, Option<usize>) {
        match self.slice {
            Slice::Select { axis } => (axis, None),
            Slice::Narrow { axis, len } => (axis, Some(len)),
            Slice::Selection { len } | Slice::Head { len } | Slice::Unconcat { len } => (0, Some(len)),
        }
    }
}

impl Op for SliceOp {
    fn name(&self) -> &'static str {
        match self.slice {
            Slice::Select { .. } => "select",
            Slice::Narrow { .. } => "narrow",
            Slice::Selection { .. } => "Selection",
            Slice::Head { .. } => "CHead",
            Slice::Unconcat { .. } => "Unconcat",
        }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (x, (axis, len)) = (operands[0], self.range());
        let extent = if matches!(self.slice, Slice::Selection { .. }) { x.width()? } else { x.extent(axis)? };
        let wanted = len.unwrap_or(0);
        require!(wanted <= extent, Shape, "a range of {wanted} does not fit in a length of {extent}");
        let cut = |(index, (extent, stride))| {
            if index == axis { Some((len?, stride)) } else { Some((extent, stride)) }
        };
        let layout: Layout = x.layout.axes().enumerate().filter_map(cut).collect();
        let step = if layout.size() == 0 { 0 } else { x.layout.strides()[axis] };
        let whole = layout.size() == x.layout.size();
        Ok(LoweredOp { immediates: 1, ..LoweredOp::new(layout, ValueSource::View { step, whole }) })
    }

    #[inline]
    fn check_immediates(&self, x: &TensorType, immediates: &[usize]) -> Result<(), Fault> {
        let (start, (axis, len)) = (immediates[0], self.range());
        let extent = x.shape()[axis];
        match len {
            None if start >= extent => return Err(Fault::Index { index: start, len: extent }),
            None => {}
            Some(len) => {
                require!(
                    start <= extent - len,
                    Shape,
                    "{len} from {start} on do not fit in a length of {extent}"
                );
            }
        }
        Ok(())
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let ((axis, len), mut shape, start) = (self.range(), vjp.operands[0].extents(), vjp.immediates[0]);
        let (extent, len, gradient) = (shape[axis], len.unwrap_or(1), vjp.gradient);
        shape[axis] = len;
        vjp.accumulate(0, || gradient.viewed_as(&shape).zero_padded(axis, start, extent - start - len));
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Part {
    start: usize,
    shape: Shape,
}

impl Op for Part {
    fn name(&self) -> &'static str {
        "output"
    }

    fn lower(&self, _: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let view = ValueSource::View { step: self.start, whole: false };
        Ok(LoweredOp { immediates: 1, ..LoweredOp::new(Layout::contiguous(&self.shape), view) })
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (shape, gradient, end) =
            (vjp.operands[0].extents(), vjp.gradient, self.start + self.shape.iter().product::<usize>());
        match shape.iter().product::<usize>().checked_sub(end) {
            Some(after) => {
                vjp.accumulate(0, || gradient.flatten().zero_padded(0, self.start, after).reshape(&shape))
            }
            None => vjp.record_error(Fault::MissingPass("derivative of what was saved")),
        }
    }
}

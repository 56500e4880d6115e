//! The interface of a CPU kernel: its view of a batch, and the memory that all kernels share.

use lockgrad_kernels::product::{Packed, Workspace};
use lockgrad_kernels::{Buffer, Crew, Isa, Real, Rows, RowsMut, Sink, Source, Write};

use super::packed_weights::PackedWeights;
use crate::Fault;
use crate::ir::{ARENA, BackwardMode, Signature};
use crate::plan::Table;
use crate::storage::MaskStream;

/// One command with its buffers. Row `i` of each operand and of the result belongs to node `i`. To the kernel of a
/// row-wise op, each row of a node is a node.
///
/// Rows are looked up on request: for a batch of one small node, listing them first would cost more than the
/// arithmetic.
pub(crate) struct BatchView<'a, T, Pass> {
    pub signature: &'a Signature,
    pub table: Table<'a>,
    /// The values, by buffer.
    pub sources: &'a [Source<'a, T>],
    pub pass: Pass,
}

/// A forward command, with the buffer for its results.
pub(crate) type Forward<'a, T> = BatchView<'a, T, Sink<'a, T>>;

/// A backward command. In a curvature pass, its "gradients" are curvatures.
pub(crate) type Backward<'a, T> = BatchView<'a, T, GradientOutputs<'a, T>>;

#[derive(Clone, Copy)]
pub(crate) struct GradientOutputs<'a, T> {
    /// The gradients, by buffer.
    pub sinks: &'a [Sink<'a, T>],
    /// For each operand, how this command writes its gradient, if it does.
    pub write_modes: &'a [Option<Write>],
    /// For an operand with a sparse gradient, the row of that gradient for each immediate.
    pub row_indices: &'a [usize],
    /// In a curvature pass, the squares of the values, by buffer.
    pub squares: &'a [Source<'a, T>],
}

impl<'a, T: Real, Pass> BatchView<'a, T, Pass> {
    #[inline(always)]
    pub fn node_count(&self) -> usize {
        self.table.row_count()
    }

    #[inline(always)]
    pub fn arity(&self) -> usize {
        self.signature.slots.len()
    }

    #[inline(always)]
    pub fn operand(&self, index: usize) -> Rows<'a, T> {
        Rows {
            data: self.sources[self.signature.slots[index].buffer],
            starts: self.table.get_value_offsets(index),
        }
    }

    /// The immediates of all nodes, concatenated.
    #[inline(always)]
    pub fn immediates(&self) -> &'a [usize] {
        self.table.get_immediates(self.signature.immediates)
    }
}

impl<'a, T: Real> Forward<'a, T> {
    /// The kernel must write every element.
    #[inline(always)]
    pub fn output(&self) -> RowsMut<'a, T> {
        RowsMut {
            data: self.pass,
            starts: self.table.get_value_offsets(self.arity()),
            write: Write::Overwrite,
        }
    }
}

impl<'a, T: Real> Backward<'a, T> {
    #[inline(always)]
    pub fn output(&self) -> Rows<'a, T> {
        Rows { data: self.sources[ARENA], starts: self.table.get_value_offsets(self.arity()) }
    }

    /// The gradient of the output.
    #[inline(always)]
    pub fn gradient(&self) -> Rows<'a, T> {
        Rows { data: self.pass.sinks[ARENA].source(), starts: self.table.get_gradient_offsets(self.arity()) }
    }

    /// The same batch with every value squared. On this, the backward pass of a bilinear op is its curvature pass.
    pub fn squared(&self) -> Self {
        BatchView { sources: self.pass.squares, ..*self }
    }

    /// The gradient of an operand, with the operand's layout, if this command writes it. If its mode is to overwrite,
    /// the kernel must write every element.
    #[inline(always)]
    pub fn target(&self, index: usize) -> Option<RowsMut<'a, T>> {
        Some(self.get_gradient_rows(index, (*self.pass.write_modes.get(index)?)?))
    }

    #[inline(always)]
    pub fn get_gradient_rows(&self, index: usize, write: Write) -> RowsMut<'a, T> {
        let data = self.pass.sinks[self.signature.slots[index].buffer];
        RowsMut { data, starts: self.table.get_gradient_offsets(index), write }
    }
}

/// The arithmetic of one signature. Each backward method computes the [`BackwardMode`] of its name.
///
/// `backward` may read only the values that
/// [`Primitive::find_backward_reads`](crate::ir::Primitive::find_backward_reads) lists.
pub(crate) trait Kernel: Send + 'static {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext);

    fn backward<T: Real>(&self, _batch: &Backward<T>, _context: &mut KernelContext) {
        unreachable!("no operand of this kernel has a gradient");
    }

    /// The default suits a kernel whose Jacobian has only zeros and ones.
    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.backward(batch, context);
    }

    fn loss_curvature<T: Real>(&self, _batch: &Backward<T>, _context: &mut KernelContext) {
        unreachable!("only a loss has a second derivative");
    }

    /// For the profile: the number of elements of each node that it copies to scratch memory.
    fn count_staged_elements(&self) -> usize {
        0
    }
}

/// The settings and the scratch memory of all kernels, which last from step to step.
#[derive(Default)]
pub(crate) struct KernelContext {
    pub isa: Isa,
    pub crew: Crew,
    pub mask_stream: MaskStream,
    /// Whether no backward pass can follow.
    pub is_inference: bool,
    /// A kernel sets this to stop the pass after its command.
    pub fault: Option<Fault>,
    /// For the offsets of rows that are split into shorter ones.
    pub lists: Vec<Vec<usize>>,
    pub registers: Buffer,
    pub temporary: Buffer,
    pub gemm_workspace: Workspace,
    /// The keys or the values of one attention head.
    pub packed_head: Packed,
    pub packed_weights: PackedWeights,
}

/// Returns the first `count` of `lists`, which grows to have them.
pub(super) fn get_list_slice(lists: &mut Vec<Vec<usize>>, count: usize) -> &mut [Vec<usize>] {
    if lists.len() < count {
        lists.resize_with(count, Vec::new);
    }
    &mut lists[..count]
}

/// As [`get_list_slice`], for a constant count.
pub(super) fn get_lists<const N: usize>(lists: &mut Vec<Vec<usize>>) -> &mut [Vec<usize>; N] {
    get_list_slice(lists, N).try_into().expect("the slice has length N")
}

/// The passes of a [`Kernel`] in one precision. Unlike its generic methods, these can be called through `dyn`.
pub(crate) trait Passes<T> {
    fn run_forward(&self, batch: &Forward<T>, context: &mut KernelContext);
    fn run_backward(&self, mode: BackwardMode, batch: &Backward<T>, context: &mut KernelContext);
}

impl<T: Real, K: Kernel> Passes<T> for K {
    fn run_forward(&self, batch: &Forward<T>, context: &mut KernelContext) {
        self.forward(batch, context);
    }

    fn run_backward(&self, mode: BackwardMode, batch: &Backward<T>, context: &mut KernelContext) {
        match mode {
            BackwardMode::Gradient => self.backward(batch, context),
            BackwardMode::Curvature => self.curvature(batch, context),
            BackwardMode::LossCurvature => self.loss_curvature(batch, context),
        }
    }
}

/// A type-erased [`Kernel`].
pub(crate) trait AnyKernel: Passes<f32> + Passes<f64> + Send {
    fn get_staged_count(&self) -> usize;
}

impl<K: Kernel> AnyKernel for K {
    fn get_staged_count(&self) -> usize {
        self.count_staged_elements()
    }
}

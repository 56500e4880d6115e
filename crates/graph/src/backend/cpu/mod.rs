//! The CPU back end: one kernel call for each command.

mod backward;
mod forward;
mod hooks;
mod kernel;
mod kernels;
mod packed_weights;

use lockgrad_kernels::pointwise::Series;
use lockgrad_kernels::{Buffer, Isa, OutOfMemory, Real, Source, room, with_real};
use smallvec::SmallVec;

use self::backward::BackwardPass;
use self::forward::ForwardPass;
pub(crate) use self::hooks::find_non_finite;
pub(crate) use self::kernel::{AnyKernel, Backward, BatchView, Forward, Kernel, KernelContext};
use self::kernels::{CompiledKernel, ElementwiseKernel};
use super::{Backend, Execution, Failure};
use crate::ir::{SignatureId, SignatureTable};
use crate::plan::Plan;
use crate::schedule::Batch;
use crate::storage::Snapshot;
use crate::{Gradients, Threads};

pub(crate) struct CpuBackend {
    /// By signature.
    kernels: Vec<Option<CompiledKernel>>,
    context: KernelContext,
}

impl CpuBackend {
    pub fn new(isa: Isa) -> Self {
        CpuBackend { kernels: Vec::new(), context: KernelContext { isa, ..KernelContext::default() } }
    }
}

impl Backend for CpuBackend {
    fn set_threads(&mut self, threads: &Threads) {
        self.context.crew.threads = threads.clone();
    }

    fn prepare(
        &mut self,
        execution: &mut Execution,
        build_host_kernel: &dyn Fn(SignatureId) -> Box<dyn AnyKernel>,
    ) -> Result<(), OutOfMemory> {
        let Execution { plan, signatures, .. } = *execution;
        execution.arena.grow_with_headroom(plan.arena_len)?;
        self.kernels.resize_with(signatures.len(), || None);
        let ids = (0..plan.tables.count_groups()).map(|group| plan.tables.get_signature(group));
        // A kernel consists of many small allocations, which abort if they fail.
        let missing = ids.clone().filter(|&id| self.kernels[id as usize].is_none());
        room::check::<u8>(missing.map(|id| signatures.get(id).get_primitive().estimate_bytes()).sum())?;
        for id in ids {
            self.kernels[id as usize]
                .get_or_insert_with(|| kernels::compile(signatures, id, build_host_kernel));
        }
        (self.context.mask_stream, self.context.is_inference) =
            (execution.mask_stream, execution.is_inference);
        self.context.packed_weights.parameter_version = execution.parameter_version;
        Ok(())
    }

    fn run_forward(&mut self, execution: &mut Execution) -> Result<(), Failure> {
        let (precision, isa, mut failure) = (execution.arena.precision(), self.context.isa, None);
        self.context.packed_weights.is_squared = false;
        let program =
            Program { plan: execution.plan, signatures: execution.signatures, kernels: &self.kernels };
        let pass = ForwardPass { program, execution, context: &mut self.context, failure: &mut failure };
        with_real!(precision, T => Series::<T>::run(pass, isa));
        failure.map_or(Ok(()), Err)
    }

    fn run_backward(&mut self, execution: &mut Execution, gradients: &mut Gradients) -> Result<(), Failure> {
        let (precision, isa, mut failure) = (execution.arena.precision(), self.context.isa, None);
        let squares = backward::compute_squares(execution, isa).unwrap_or_else(|error| room::throw(error));
        self.context.packed_weights.is_squared = squares.is_some();
        let program =
            Program { plan: execution.plan, signatures: execution.signatures, kernels: &self.kernels };
        let (squares, context) = (squares.as_ref(), &mut self.context);
        let pass = BackwardPass { program, execution, gradients, squares, context, failure: &mut failure };
        with_real!(precision, T => Series::<T>::run(pass, isa));
        failure.map_or(Ok(()), Err)
    }

    fn end_tape(&mut self) {
        self.context.packed_weights.end_tape();
    }

    fn clear_caches(&mut self) {
        self.kernels = Vec::new();
        self.context.packed_weights = Default::default();
    }

    fn release_memory(&mut self) {
        let old = std::mem::take(&mut self.context);
        (self.context.isa, self.context.crew.threads) = (old.isa, old.crew.threads);
    }
}

/// A plan with its compiled kernels.
#[derive(Clone, Copy)]
struct Program<'a> {
    plan: &'a Plan,
    signatures: &'a SignatureTable,
    kernels: &'a [Option<CompiledKernel>],
}

impl<'a> Program<'a> {
    #[inline(always)]
    fn get_kernel(self, batch: Batch) -> &'a CompiledKernel {
        let kernel = &self.kernels[self.plan.tables.get_signature(batch.group) as usize];
        kernel.as_ref().expect("the plan has been prepared")
    }

    #[inline(always)]
    fn make_view<T, Pass>(
        self,
        batch: Batch,
        sources: &'a [Source<'a, T>],
        pass: Pass,
    ) -> BatchView<'a, T, Pass> {
        let signature = self.signatures.get(self.plan.tables.get_signature(batch.group));
        BatchView { signature, table: self.plan.tables.get(batch), sources, pass }
    }
}

/// For each group with a small elementwise kernel, that kernel bound to the rows of the group.
///
/// A batch of one node then needs no call, which is most of the time of a recurrence that cannot be batched.
struct BoundKernels<Bound>(Vec<Option<Bound>>);

impl<Bound> BoundKernels<Bound> {
    fn new(plan: &Plan) -> Self {
        BoundKernels((0..plan.tables.count_groups()).map(|_| None).collect())
    }

    /// Returns the bound kernel for `batch`, if it is one small node. `bind` is given the whole group, on first use.
    #[inline(always)]
    fn get<'a>(
        &mut self,
        program: Program<'a>,
        batch: &Batch,
        bind: impl FnOnce(&'a ElementwiseKernel, Batch) -> Bound,
    ) -> Option<&Bound> {
        let bound = self.0.get_mut(batch.group as usize).filter(|_| batch.end - batch.start == 1)?;
        if bound.is_none()
            && let CompiledKernel::Small(kernel) = program.get_kernel(*batch)
        {
            *bound = Some(bind(kernel, program.plan.tables.get_whole_group(batch.group)));
        }
        bound.as_ref()
    }
}

/// Returns `arena` and then the parameters, which are the buffers that a tensor type can refer to.
fn list_sources<'a, T: Real>(
    arena: Source<'a, T>,
    parameters: &'a [Snapshot],
) -> SmallVec<Source<'a, T>, 32> {
    let get_source =
        |snapshot: &'a Snapshot| snapshot.as_deref().map(Buffer::as_slice).unwrap_or_default().into();
    [arena].into_iter().chain(parameters.iter().map(get_source)).collect()
}

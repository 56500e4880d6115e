//! Back ends, which execute plans. A back end sees a plan, the signature table and buffers, but no tape.

pub(crate) mod cpu;

use std::time::Instant;

use lockgrad_kernels::{Buffer, OutOfMemory};

use crate::ir::{SignatureId, SignatureTable};
use crate::plan::Plan;
use crate::schedule::Batch;
use crate::storage::{MaskStream, Snapshot};
use crate::{Fault, Gradients, Threads};

pub(crate) trait Backend: Send {
    fn set_threads(&mut self, threads: &Threads);

    /// Compiles the kernels of `execution` that are not cached, and reserves its arena. `build_host_kernel` supplies
    /// the kernel of a [host call](crate::ir::Primitive::Host).
    fn prepare(
        &mut self,
        execution: &mut Execution,
        build_host_kernel: &dyn Fn(SignatureId) -> Box<dyn cpu::AnyKernel>,
    ) -> Result<(), OutOfMemory>;

    fn run_forward(&mut self, execution: &mut Execution) -> Result<(), Failure>;

    /// Adds the derivatives of the parameters to `gradients`.
    fn run_backward(&mut self, execution: &mut Execution, gradients: &mut Gradients) -> Result<(), Failure>;

    /// Evicts cached data that later tapes are unlikely to use.
    fn end_tape(&mut self);

    /// Drops all that is cached by signature ID.
    fn clear_caches(&mut self);

    /// Frees its scratch memory.
    fn release_memory(&mut self);
}

/// A plan with its inputs.
pub(crate) struct Execution<'a> {
    pub plan: &'a Plan,
    pub signatures: &'a SignatureTable,
    pub arena: &'a mut Buffer,
    /// By slot.
    pub parameters: &'a [Snapshot],
    /// It changes whenever any of the `parameters` does.
    pub parameter_version: u64,
    pub mask_stream: MaskStream,
    /// Whether no backward pass can follow.
    pub is_inference: bool,
    pub hooks: &'a mut ExecutionHooks,
}

/// The command at which a pass stopped, and the cause.
pub(crate) struct Failure {
    pub batch: Batch,
    pub fault: Fault,
}

/// Optional work after each command.
#[derive(Default)]
pub(crate) struct ExecutionHooks {
    /// The commands so far, if they are being timed.
    pub events: Option<Vec<Event>>,
    /// Whether a backward pass fails at the first gradient that is not finite.
    pub checks_finite: bool,
}

/// The execution of one batch. A backward one includes any deferred command that follows it.
pub(crate) struct Event {
    pub signature: SignatureId,
    pub node_count: usize,
    pub row_count: usize,
    /// The number of elements of each row that the kernel copied to scratch memory.
    pub staged_count: usize,
    pub is_forward: bool,
    pub start: Instant,
    pub end: Instant,
}

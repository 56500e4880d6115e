//! The state of host calls that run on a nested graph: recomputed blocks and custom gradients.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use lockgrad_kernels::Precision;

use crate::backend::cpu::KernelContext;
use crate::storage::Snapshot;
use crate::{Graph, Mode, Parameter, Settings, Var};

pub(crate) type BlockFunction = dyn for<'g> Fn(&[Var<'g>]) -> Vec<Var<'g>> + Send + Sync;

/// The engine shares this with its host kernels.
#[derive(Clone, Default)]
pub(crate) struct HostHandle(Arc<Mutex<HostState>>);

#[derive(Default)]
pub(crate) struct HostState {
    /// The recomputed blocks of this tape, by ID. An op does not hold its function, because it outlives the tape and
    /// would keep the captured parameters alive.
    pub functions: HashMap<u64, Arc<BlockFunction>>,
    /// By buffer, the parameters that those capture, with this tape's snapshots.
    pub parameters: HashMap<usize, (Parameter, Snapshot)>,
    /// All calls use the same one, so it is as large as the largest of them needs.
    nested_graph: Option<Box<Graph>>,
}

impl HostHandle {
    pub fn lock(&self) -> MutexGuard<'_, HostState> {
        // A panic in a user's function drops the nested graph, and leaves the rest valid.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl HostState {
    pub fn end_tape(&mut self) {
        self.functions.clear();
        self.parameters.clear();
    }

    pub fn count_bytes(&self) -> usize {
        self.nested_graph.as_ref().map_or(0, |graph| graph.memory())
    }

    /// Calls `run` with an empty graph that has the instruction set, the threads and the dropout stream of `context`.
    pub fn with_nested_graph<R>(
        &mut self,
        context: &mut KernelContext,
        (precision, mode, batching): (Precision, Mode, bool),
        run: impl FnOnce(&mut Graph, &Self, &mut KernelContext) -> R,
    ) -> R {
        let settings = Settings { mode, batching, precision, isa: context.isa, fusion: true };
        let cached = self.nested_graph.take().filter(|graph| graph.settings().batching == batching);
        let mut graph = cached.unwrap_or_else(|| Box::new(Graph::with(settings)));
        graph.set_mode(mode);
        graph.engine.get_mut().mask_stream = context.mask_stream;
        graph.set_threads(&context.crew.threads);
        let result = run(&mut graph, self, context);
        graph.clear();
        self.nested_graph = Some(graph);
        result
    }
}

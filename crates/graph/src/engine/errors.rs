//! Errors of a tape. The first one is kept, and every later read returns it.

use lockgrad_kernels::{OutOfMemory, room};

use crate::engine::Engine;
use crate::error::CallSite;
use crate::ir::{NodeClass, OpProperty, ValueSource};
use crate::record::NodeId;
use crate::{Error, Fault, Operand, Result};

impl Engine {
    pub fn parameter_name(&self, id: NodeId) -> Option<&str> {
        match self.recorder.signatures.get(self.recorder.tape.node(id).signature).value_source {
            ValueSource::Parameter(slot) => Some(self.storage.gradients.name(slot)),
            _ => None,
        }
    }

    /// Returns a node as an error shows it.
    pub fn describe(&self, id: NodeId) -> Operand {
        let node = self.recorder.tape.node(id);
        if let OpProperty::Copy = self.recorder.signatures.get(node.signature).property {
            return self.describe(self.recorder.tape.operands(node)[0]);
        }
        let origin = match self.parameter_name(id) {
            Some(name) => format!("parameter {name:?}"),
            None => format!("{} at {}", self.recorder.signatures.get(node.signature).name, node.site),
        };
        Operand { shape: self.recorder.get_type(id).shape().to_vec(), origin }
    }

    pub fn make_error(&self, op: &'static str, fault: Fault, operands: &[NodeId], site: CallSite) -> Error {
        Error::at(site, op, fault, operands.iter().map(|&operand| self.describe(operand)).collect())
    }

    /// Returns an error of a recorded node, at its call site.
    pub fn make_node_error(&self, id: NodeId, fault: Fault) -> Error {
        let (tape, node) = (&self.recorder.tape, self.recorder.tape.node(id));
        let operands = if node.class == NodeClass::Leaf { &[id] } else { tape.operands(node) };
        self.make_error(self.recorder.signatures.get(node.signature).name, fault, operands, node.site)
    }

    /// As [`Recorder::record_error`](crate::record::Recorder::record_error).
    #[cold]
    pub fn record_error(
        &mut self,
        op: &'static str,
        fault: Fault,
        operands: &[NodeId],
        site: CallSite,
    ) -> NodeId {
        self.recorder.record_error(self.make_error(op, fault, operands, site), site)
    }

    #[cold]
    pub fn set_node_error(&mut self, id: NodeId, fault: Fault) {
        let error = self.make_node_error(id, fault);
        self.recorder.error.get_or_insert(error);
    }

    pub fn check_error(&self) -> Result<()> {
        self.recorder.error.clone().map_or(Ok(()), Err)
    }

    /// Runs `pass` unless the tape has an error. If it fails, the tape keeps that error.
    pub fn run_guarded(
        &mut self,
        op: &'static str,
        site: CallSite,
        pass: impl FnOnce(&mut Self) -> PassResult,
    ) -> Result<()> {
        self.check_error()?;
        self.storage.activate_isolation();
        let outcome = if self.recorder.tape.is_trace {
            Err(PassError::General(Fault::ReadInBlock))
        } else if self.storage.has_foreign_gradients() {
            let message = "the graph's gradients were moved out of it; clear it, and use absorb instead";
            Err(PassError::General(Fault::Argument(message.into())))
        } else if std::mem::replace(&mut self.is_running, true) {
            Err(PassError::General(Fault::Interrupted))
        } else {
            let outcome = room::catch(|| pass(self));
            self.is_running = false;
            outcome
        };
        match outcome {
            Ok(()) => {}
            Err(PassError::General(fault)) => drop(self.record_error(op, fault, &[], site)),
            Err(PassError::AtNode(node, fault)) => self.set_node_error(node, fault),
        }
        self.check_error()
    }
}

pub(crate) type PassResult<T = ()> = Result<T, PassError>;

/// The reason that a pass stopped.
pub(crate) enum PassError {
    General(Fault),
    AtNode(NodeId, Fault),
}

impl From<OutOfMemory> for PassError {
    fn from(error: OutOfMemory) -> Self {
        PassError::General(error.into())
    }
}

//! Tapes for unit tests, built from primitives without ops or kernels.

use std::panic::Location;

use foldhash::HashMap;
use lockgrad_kernels::Layout;

use super::{NodeId, Recorder, ValueLocation};
use crate::ir::{LoweredOp, SignatureId, TensorTypeId, ValueSource};

pub(crate) struct TestTape {
    pub recorder: Recorder,
    signatures: HashMap<(&'static str, usize, Vec<TensorTypeId>), SignatureId>,
}

impl TestTape {
    pub fn new() -> Self {
        TestTape { recorder: Recorder::new(false), signatures: HashMap::default() }
    }

    /// Records a node with a result of `len` elements. Nodes with equal names, lengths and operand types are batched.
    pub fn record(
        &mut self,
        (name, len): (&'static str, usize),
        operands: &[NodeId],
        immediates: &[usize],
        lower: impl FnOnce(Layout) -> LoweredOp,
    ) -> NodeId {
        let Recorder { tape, signatures, .. } = &mut self.recorder;
        let types: Vec<_> = operands.iter().map(|&operand| tape.node(operand).type_id).collect();
        let signature = *self.signatures.entry((name, len, types.clone())).or_insert_with(|| {
            signatures.add(
                name,
                LoweredOp { immediates: immediates.len(), ..lower(Layout::contiguous(&[len])) },
                &types,
            )
        });
        self.recorder.try_reserve([1, operands.len(), immediates.len()]).expect("the tape is small");
        self.recorder.push(signature, operands, immediates, Location::caller())
    }

    /// Records a variable of `len` elements at `offset` in the arena.
    pub fn record_variable(&mut self, len: usize, offset: usize) -> NodeId {
        self.record(("variable", len), &[], &[offset], |layout| LoweredOp {
            trainable: true,
            ..LoweredOp::new(layout, ValueSource::Stored)
        })
    }

    pub fn record_parameter(&mut self) -> NodeId {
        self.record(("parameter", 1), &[], &[], |layout| LoweredOp {
            trainable: true,
            ..LoweredOp::new(layout, ValueSource::Parameter(0))
        })
    }

    pub fn record_detach(&mut self, operand: NodeId) -> NodeId {
        self.record(("detach", self.get_len(operand)), &[operand], &[], |layout| {
            LoweredOp::new(layout, ValueSource::Detach)
        })
    }

    pub fn get_len(&self, node: NodeId) -> usize {
        self.recorder.get_type(node).layout.size()
    }

    pub fn get_location(&self, node: NodeId) -> ValueLocation {
        self.recorder.tape.node(node).location
    }
}

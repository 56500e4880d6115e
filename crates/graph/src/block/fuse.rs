//! From a block's traced tape to the few nodes that each call records.

use std::collections::BTreeSet;
use std::sync::Arc;

use lockgrad_kernels::{Real, with_real};

use crate::engine::Engine;
use crate::ir::{
    Expansion, Formula, Function, Input, LoweredOp, NodeClass, OpProperty, SignatureTable, TensorTypeId,
    TraceEntry, Value, ValueSource, aligned_stride,
};
use crate::record::{NodeId, Tape};

/// The entries that compute `results` from the first `arguments` nodes of `tape`, and where the results are.
pub(super) fn fuse(
    name: &'static str,
    tape: &Tape,
    arguments: usize,
    results: &[NodeId],
    engine: &mut Engine,
) -> (Vec<TraceEntry>, Vec<usize>) {
    let (units, mut escapes) =
        Source { tape, signatures: &engine.recorder.signatures, results }.partition(arguments);
    let mut emitter = Emitter {
        name,
        tape,
        results,
        arguments,
        entries: Vec::new(),
        places: (0..tape.nodes.len()).collect(),
    };
    for row_signature in units {
        match row_signature {
            Unit::Single(id) => emitter.copy(id, engine),
            Unit::Run(members) => {
                let source = Source { tape, signatures: &engine.recorder.signatures, results };
                for members in source.split_by_dependencies(members, &mut escapes) {
                    emitter.fused(&members, &escapes, &mut engine.recorder.signatures);
                }
            }
        }
    }
    (emitter.entries, results.iter().map(|&result| emitter.places[result as usize]).collect())
}

/// What becomes one node.
enum Unit {
    Single(NodeId),
    /// Pointwise nodes of one shape.
    Run(Vec<NodeId>),
}

/// The traced tape.
#[derive(Clone, Copy)]
struct Source<'a> {
    tape: &'a Tape,
    signatures: &'a SignatureTable,
    results: &'a [NodeId],
}

impl<'a> Source<'a> {
    /// The function of a node that is worth fusing. A shared node is not: it is computed once for all calls.
    /// Nor is a loss, because a curvature pass starts there.
    fn function(self, id: NodeId) -> Option<&'a Arc<Function>> {
        let signature = self.signatures.get(self.tape.node(id).signature);
        match &signature.property {
            OpProperty::Pointwise(function) if !signature.is_shared && !signature.is_loss => Some(function),
            _ => None,
        }
    }

    fn constant(self, id: NodeId) -> Option<f64> {
        match self.signatures.get(self.tape.node(id).signature).property {
            OpProperty::Constant(number) => Some(number),
            _ => None,
        }
    }

    /// The node that `id` is a view of. A fused node reads it directly, so the view need not be recorded.
    /// But a view that the caller gets stays on the path, since a gradient may be taken for it.
    fn viewed(self, mut id: NodeId) -> NodeId {
        while self.tape.node(id).class == NodeClass::View && !self.results.contains(&id) {
            id = self.tape.operands(self.tape.node(id))[0];
        }
        id
    }

    /// The nodes that `id` reads once fusion is done, each with whether it reads through a view.
    fn reads(self, id: NodeId) -> Vec<(NodeId, bool)> {
        let operands = self.tape.operands(self.tape.node(id)).iter().copied();
        if self.function(id).is_none() {
            return operands.map(|operand| (operand, false)).collect();
        }
        let variable = operands.filter(|&operand| self.constant(operand).is_none());
        variable.map(|operand| (self.viewed(operand), self.viewed(operand) != operand)).collect()
    }

    /// The `members` of a run, with the views and constants that it absorbs, from its `operands` to its `results`.
    fn expansion(self, operands: &[NodeId], members: &[NodeId], results: &[NodeId]) -> Expansion {
        let (mut inner, mut stack) = (Vec::new(), members.to_vec());
        while let Some(id) = stack.pop() {
            if !operands.contains(&id) && !inner.contains(&id) {
                inner.push(id);
                stack.extend(self.tape.operands(self.tape.node(id)));
            }
        }
        inner.sort_unstable();
        let place = |id: &NodeId| {
            operands.iter().chain(&inner).position(|known| known == id).expect("all were collected")
        };
        let entry = |&id: &NodeId| {
            let node = self.tape.node(id);
            let immediates =
                self.tape.immediates(node, self.signatures.get(node.signature).immediates).to_vec();
            TraceEntry {
                signature: node.signature,
                operands: self.tape.operands(node).iter().map(place).collect(),
                immediates,
                literal: Vec::new(),
            }
        };
        Expansion { entries: inner.iter().map(entry).collect(), results: results.iter().map(place).collect() }
    }

    /// Splits a run until all outputs of each part depend on the same operands, and updates `escapes`.
    ///
    /// If any output of a fused node is used, every operand is computed and gets a gradient. Without the split, a
    /// parameter that feeds only an unused output would get a gradient of zeros, and weight decay would change it.
    fn split_by_dependencies(self, members: Vec<NodeId>, escapes: &mut [bool]) -> Vec<Vec<NodeId>> {
        let mut dependencies: Vec<BTreeSet<NodeId>> = Vec::new();
        for &member in &members {
            let mut operands = BTreeSet::new();
            for (read, _) in self.reads(member) {
                if let Ok(index) = members.binary_search(&read) {
                    operands.extend(&dependencies[index]);
                } else {
                    operands.insert(read);
                }
            }
            dependencies.push(operands);
        }
        let outputs = members.iter().zip(&dependencies).filter(|&(&member, _)| escapes[member as usize]);
        let smallest = outputs.clone().map(|output| output.1).min_by_key(|operands| operands.len());
        let first_outputs: Vec<NodeId> =
            outputs.filter(|output| Some(output.1) == smallest).map(|output| *output.0).collect();
        let is_first = self.tape.find_ancestors(&first_outputs, |_| true);
        let (first, rest): (Vec<_>, Vec<_>) = members.iter().partition(|&&member| is_first[member as usize]);
        if rest.is_empty() {
            return vec![members];
        }
        for (read, _) in rest.iter().flat_map(|&member| self.reads(member)) {
            escapes[read as usize] |= first.contains(&read);
        }
        [first, rest].into_iter().flat_map(|part| self.split_by_dependencies(part, escapes)).collect()
    }

    /// Sorts the live nodes into units, in an order to record them in. Also tells, for each node, whether it
    /// is read outside its unit.
    fn partition(self, arguments: usize) -> (Vec<Unit>, Vec<bool>) {
        let ids = arguments as NodeId..self.tape.nodes.len() as NodeId;
        let mut live = vec![false; self.tape.nodes.len()];
        self.results.iter().for_each(|&result| live[result as usize] = true);
        let mut escapes = live.clone();
        for id in ids.clone().rev() {
            // Even a mask that is not used is drawn, so that the later ones are those of the unfused function.
            live[id as usize] |=
                matches!(self.signatures.get(self.tape.node(id).signature).property, OpProperty::Random);
            if live[id as usize] {
                self.reads(id).iter().for_each(|&(read, _)| live[read as usize] = true);
            }
        }

        // A run stays open to new members, of its own type, until something else reads from it.
        let (mut units, mut open): (Vec<Unit>, Vec<(TensorTypeId, Vec<NodeId>)>) = Default::default();
        for id in ids.filter(|&id| live[id as usize]) {
            let joins = self.function(id).map(|_| self.tape.node(id).type_id);
            let reads = self.reads(id);
            let must_close = |(tensor, members): &mut (TensorTypeId, Vec<NodeId>)| {
                reads
                    .iter()
                    .any(|(read, by_view)| members.contains(read) && (*by_view || joins != Some(*tensor)))
            };
            units.extend(open.extract_if(.., must_close).map(|(_, members)| Unit::Run(members)));
            let run = open.iter_mut().find(|(tensor, _)| joins == Some(*tensor)).map(|(_, members)| members);
            for (read, _) in reads {
                escapes[read as usize] |= !run.as_ref().is_some_and(|members| members.contains(&read));
            }
            match (run, joins) {
                (Some(members), _) => members.push(id),
                (None, Some(tensor)) => open.push((tensor, vec![id])),
                (None, None) => units.push(Unit::Single(id)),
            }
        }
        units.extend(open.into_iter().map(|(_, members)| Unit::Run(members)));
        (units, escapes)
    }
}

struct Emitter<'a> {
    name: &'static str,
    tape: &'a Tape,
    results: &'a [NodeId],
    arguments: usize,
    entries: Vec<TraceEntry>,
    /// For each traced node that has been emitted, its number among the arguments and entries.
    places: Vec<usize>,
}

impl Emitter<'_> {
    fn emit(&mut self, entry: TraceEntry) -> usize {
        self.entries.push(entry);
        self.arguments + self.entries.len() - 1
    }

    fn copy(&mut self, id: NodeId, engine: &Engine) {
        let node = self.tape.node(id);
        let signature = engine.recorder.signatures.get(node.signature);
        let stored = if matches!(signature.value_source, ValueSource::Stored) {
            node.location.offset..node.location.offset + signature.size
        } else {
            0..0
        };
        let values = &engine.storage.arena;
        self.places[id as usize] = self.emit(TraceEntry {
            signature: node.signature,
            operands: self.tape.operands(node).iter().map(|&operand| self.places[operand as usize]).collect(),
            immediates: self.tape.immediates(node, signature.immediates).to_vec(),
            literal: with_real!(values.precision(), T => values.as_slice::<T>()[stored].iter().map(|x| x.convert()).collect()),
        });
    }

    fn fused(&mut self, members: &[NodeId], escapes: &[bool], signatures: &mut SignatureTable) {
        let (tape, source) = (self.tape, Source { tape: self.tape, signatures, results: self.results });
        let layout_of = |id: NodeId| source.signatures.get_type(tape.node(id).type_id).layout.clone();
        let layout = layout_of(members[0]);
        let mut formula = Formula::new(layout.clone());
        let mut operands: Vec<NodeId> = Vec::new();
        for &member in members {
            let argument = |&id: &NodeId| {
                if let Some(step) = members.iter().position(|&member| member == id) {
                    return Value::Step(step);
                }
                if let Some(number) = source.constant(id) {
                    return Value::Constant(number);
                }
                let viewed = source.viewed(id);
                let operand = operands.iter().position(|&known| known == viewed).unwrap_or_else(|| {
                    operands.push(viewed);
                    operands.len() - 1
                });
                formula.add_input(Input {
                    operand,
                    offset: tape.node(id).location.offset - tape.node(viewed).location.offset,
                    layout: layout_of(id),
                })
            };
            let arguments = tape.operands(tape.node(member)).iter().map(argument).collect();
            formula.add_step(source.function(member).expect("members are pointwise").clone(), arguments);
        }

        let outputs: Vec<usize> =
            (0..members.len()).filter(|&step| escapes[members[step] as usize]).collect();
        let types: Vec<TensorTypeId> = operands.iter().map(|&operand| tape.node(operand).type_id).collect();
        let lowered = formula.lower(outputs.iter().map(|&step| Value::Step(step)).collect());
        let results: Vec<NodeId> = outputs.iter().map(|&step| members[step]).collect();
        let property = OpProperty::Fused(Arc::new(source.expansion(&operands, members, &results)));
        let signature = signatures.add(self.name, LoweredOp { property, ..lowered }, &types);
        let operands = operands.iter().map(|&operand| self.places[operand as usize]).collect();
        let whole =
            self.emit(TraceEntry { signature, operands, immediates: Vec::new(), literal: Vec::new() });
        if let [only] = outputs[..] {
            self.places[members[only] as usize] = whole;
            return;
        }
        let all = signatures.get(signature).type_id;
        for (index, &step) in outputs.iter().enumerate() {
            let view = LoweredOp::new(
                layout.clone(),
                ValueSource::View { step: aligned_stride(layout.size()), whole: false },
            );
            let signature = signatures.add("output", LoweredOp { immediates: 1, ..view }, &[all]);
            let entry =
                TraceEntry { signature, operands: vec![whole], immediates: vec![index], literal: Vec::new() };
            self.places[members[step] as usize] = self.emit(entry);
        }
    }
}

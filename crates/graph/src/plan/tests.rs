//! Tests of the planner. A simulator runs each plan on an arena whose elements say which value or gradient they hold.

use std::ops::Range;

use foldhash::HashMap;
use lockgrad_kernels::Write;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::allocator::ArenaAllocator;
use super::{BackwardKind, BackwardRequest, GradientLayout, MemoryReuse, Planner, PlannerInput, Seed};
use crate::ir::{ARENA, LoweredOp, Primitive, ReduceFunction, Signature, ValueSource};
use crate::record::testing::TestTape;
use crate::record::{NodeId, TaskId, ValueLocation};
use crate::schedule::Batch;

/// What the backward pass of a test op reads.
#[derive(Clone, Copy)]
enum TestOp {
    ReadsNothing,
    ReadsResult,
    ReadsOperandAndSaved,
    ReadsBothOperands,
    Linear,
    View,
    /// A detached view of what the operand has saved, if it has.
    SavedData,
    Detach,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Content {
    Garbage,
    Zero,
    Value(TaskId),
    Gradient(TaskId),
}

struct Simulator {
    tape: TestTape,
    planner: Planner,
    gradients: GradientLayout,
    reuse: MemoryReuse,
    has_backward: bool,
    arena: Vec<Content>,
    /// By task, how often it has been computed.
    run_counts: HashMap<TaskId, usize>,
}

impl Simulator {
    fn new(reuse: MemoryReuse, has_backward: bool) -> Self {
        let (planner, gradients, arena, run_counts) = Default::default();
        Simulator { tape: TestTape::new(), planner, gradients, reuse, has_backward, arena, run_counts }
    }

    fn record_variable(&mut self, len: usize) -> NodeId {
        let offset = self.planner.values.allocate_constant(len);
        let node = self.tape.record_variable(len, offset);
        self.arena.resize(self.arena.len().max(offset + len), Content::Garbage);
        self.arena[offset..offset + len].fill(Content::Value(self.tape.get_location(node).task));
        node
    }

    fn record_op(&mut self, op: TestOp, [a, b]: [NodeId; 2], len: usize) -> NodeId {
        let reduce = |function| Primitive::ReduceInner { function, len };
        let (name, operands, primitive, saved) = match op {
            TestOp::ReadsNothing => ("reverse", vec![a], Primitive::Reverse, 0),
            TestOp::ReadsResult => ("softmax", vec![a], reduce(ReduceFunction::Softmax), 0),
            TestOp::ReadsOperandAndSaved => ("logsumexp", vec![a], reduce(ReduceFunction::LogSumExp), 20),
            TestOp::ReadsBothOperands => ("dot", vec![a, b], Primitive::Dot, 0),
            TestOp::Linear => ("linear", vec![a, self.tape.record_parameter(), b], Primitive::Linear, 0),
            TestOp::Detach => return self.tape.record_detach(a),
            TestOp::SavedData => {
                let Signature { size, saved, .. } =
                    *self.tape.recorder.signatures.get(self.tape.recorder.tape.node(a).signature);
                let view = ValueSource::View { step: 1, whole: false };
                let saved_data = self
                    .tape
                    .record(("saved", saved), &[a], &[size - saved], |layout| LoweredOp::new(layout, view));
                return if saved > 0 { self.tape.record_detach(saved_data) } else { a };
            }
            TestOp::View => {
                let (len, view) = (self.tape.get_len(a), ValueSource::View { step: 1, whole: false });
                return self.tape.record(("view", len.div_ceil(2)), &[a], &[len / 2], |layout| {
                    LoweredOp::new(layout, view)
                });
            }
        };
        self.tape.record((name, len), &operands, &[], |layout| LoweredOp {
            saved,
            ..LoweredOp::computed(layout, primitive)
        })
    }

    fn read_value(&mut self, output: NodeId) {
        let (tape, signatures) = (&self.tape.recorder.tape, &self.tape.recorder.signatures);
        let input =
            PlannerInput { tape, signatures, batching: true, has_backward: self.has_backward, retained: &[] };
        self.planner.plan_forward(&input, &[output], self.reuse);
        self.run_plan(None);
        let location = self.tape.get_location(output);
        let start = self.planner.values.get_offset(&location);
        self.assert_content(start..start + self.tape.get_len(output), Content::Value(location.task));
    }

    fn run_backward(&mut self, output: NodeId) {
        let seed = self.record_variable(self.tape.get_len(output));
        let (tape, signatures) = (&self.tape.recorder.tape, &self.tape.recorder.signatures);
        let input = PlannerInput { tape, signatures, batching: true, has_backward: true, retained: &[] };
        let seeds = &[Seed { output, source: self.tape.get_location(seed).offset }];
        let request =
            BackwardRequest { kind: BackwardKind::Gradient, outputs: &[output], seeds, extra_outputs: &[] };
        self.planner.plan_backward(&input, &request, &mut self.gradients, self.reuse);
        self.run_plan(Some(output));
    }

    #[track_caller]
    fn assert_content(&self, range: Range<usize>, expected: Content) {
        let actual = self.arena[range.clone()].iter().find(|&&content| content != expected);
        assert_eq!(
            actual,
            None,
            "expected {expected:?} in {range:?} of\n{}",
            self.planner.plan.display(&self.tape.recorder.signatures)
        );
    }

    /// Returns the signature of `batch`, and the task and the operands of each of its rows.
    fn describe_command(&self, batch: Batch) -> (&Signature, Vec<(TaskId, &[ValueLocation])>) {
        let task_graph = &self.tape.recorder.tape.task_graph;
        let tasks =
            (batch.start..batch.end).map(|start| self.planner.find_first_task(Batch { start, ..batch }));
        let signature =
            self.tape.recorder.signatures.get(self.planner.plan.tables.get_signature(batch.group));
        (signature, tasks.map(|task| (task, task_graph.operands(task_graph.task(task)))).collect())
    }

    fn run_plan(&mut self, seeded_output: Option<NodeId>) {
        let plan = &self.planner.plan;
        self.arena.resize(self.arena.len().max(plan.arena_len), Content::Garbage);
        let (mut zero_fills, mut write_modes) =
            (plan.zero_fills.clone().into_iter(), plan.write_modes.clone().into_iter());
        let (seed, backward) = (
            plan.seeds.first().map(|seed| (seed.target, seed.write, seed.zero_fill_count)),
            plan.backward.clone(),
        );
        for command in plan.forward.clone() {
            self.run_command(command, None);
        }
        if let Some(((target, write, zero_fill_count), output)) = seed.zip(seeded_output) {
            zero_fills
                .by_ref()
                .take(zero_fill_count as usize)
                .for_each(|range| self.arena[range].fill(Content::Zero));
            self.write_range(
                target..target + self.tape.get_len(output),
                Content::Gradient(self.tape.get_location(output).task),
                write,
            );
        }
        for command in backward {
            zero_fills
                .by_ref()
                .take(command.zero_fill_count as usize)
                .for_each(|range| self.arena[range].fill(Content::Zero));
            let arity = command.arity as usize;
            self.run_command(command.batch, Some(&Vec::from_iter(write_modes.by_ref().take(arity))));
        }
    }

    /// Checks what a command reads both before and after its writes, so that those cannot overlap.
    fn run_command(&mut self, batch: Batch, write_modes: Option<&[Option<Write>]>) {
        let ((signature, rows), table) = (self.describe_command(batch), self.planner.plan.tables.get(batch));
        let (mut reads, mut writes, arity) = (Vec::new(), Vec::new(), signature.slots.len());
        let (backward_reads, result_len) = (signature.get_backward_reads(), signature.size - signature.saved);
        for (row, &(task, operands)) in rows.iter().enumerate() {
            for (column, slot) in signature.slots.iter().enumerate().filter(|(_, slot)| slot.buffer == ARENA)
            {
                let (len, operand) = (
                    self.tape.recorder.signatures.get_type(slot.type_id).layout.size(),
                    operands[column].task,
                );
                if write_modes.is_none() || backward_reads.operands[column] {
                    let start = table.get_value_offsets(column)[row];
                    reads.push((start..start + len, Content::Value(operand)));
                }
                if let Some(write) = write_modes.and_then(|modes| modes[column]) {
                    let start = table.get_gradient_offsets(column)[row];
                    writes.push((start..start + len, Content::Gradient(operand), write));
                }
            }
            let start = table.get_value_offsets(arity)[row];
            if write_modes.is_none() {
                writes.push((start..start + signature.size, Content::Value(task), Write::Overwrite));
                continue;
            }
            reads.extend(backward_reads.result.then_some((start..start + result_len, Content::Value(task))));
            reads.extend(
                backward_reads
                    .saved
                    .then_some((start + result_len..start + signature.size, Content::Value(task))),
            );
            let start = table.get_gradient_offsets(arity)[row];
            reads.push((start..start + result_len, Content::Gradient(task)));
        }
        for task in Vec::from_iter(rows.iter().map(|row| row.0).filter(|_| write_modes.is_none())) {
            *self.run_counts.entry(task).or_default() += 1;
        }
        for (range, content) in &reads {
            // The part of a gradient that no view has written is zero.
            if let Content::Gradient(_) = content {
                self.write_range(range.clone(), *content, Write::Add);
            }
            self.assert_content(range.clone(), *content);
        }
        writes.into_iter().for_each(|(range, content, write)| self.write_range(range, content, write));
        reads.into_iter().for_each(|(range, content)| self.assert_content(range, content));
    }

    #[track_caller]
    fn write_range(&mut self, range: Range<usize>, content: Content, write: Write) {
        if write == Write::Add {
            self.arena[range.clone()]
                .iter_mut()
                .filter(|old| **old == Content::Zero)
                .for_each(|old| *old = content);
            self.assert_content(range.clone(), content);
        }
        self.arena[range].fill(content);
    }

    /// Records a chain of `count` ops with results of `len` elements, and returns its nodes.
    fn record_chain(&mut self, op: TestOp, count: usize, len: usize) -> Vec<NodeId> {
        let mut nodes = vec![self.record_variable(len)];
        for index in 0..count {
            nodes.push(self.record_op(op, [nodes[index]; 2], len));
        }
        nodes
    }
}

#[test]
fn live_values_never_share_memory() {
    use TestOp::*;
    const OPS: [TestOp; 8] =
        [ReadsNothing, ReadsResult, ReadsOperandAndSaved, ReadsBothOperands, Linear, View, SavedData, Detach];
    const LENS: [usize; 4] = [3, 40, 4200, 9000];
    let mut arena_lens = [0; 2];
    for (seed, reuse) in (0..300).flat_map(|seed| [(seed, MemoryReuse::Off), (seed, MemoryReuse::On)]) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut simulator = Simulator::new(reuse, seed % 4 != 0);
        let example_count = rng.random_range(1..=3);
        // Each step has a node for each example, so that there are batches.
        let mut steps = vec![Vec::from_iter(
            (0..example_count).map(|_| simulator.record_variable(LENS[seed as usize % 4])),
        )];
        for remaining_count in (0..rng.random_range(1..30)).rev() {
            let (op, len) = (*OPS.choose(rng).unwrap(), *LENS.choose(rng).unwrap());
            let [a, b] = [2, steps.len()]
                .map(|reach| rng.random_range(steps.len().saturating_sub(reach)..steps.len()));
            let record_example =
                |example: usize| simulator.record_op(op, [steps[a][example], steps[b][example]], len);
            let nodes = Vec::from_iter((0..example_count).map(record_example));
            let total = nodes
                .iter()
                .copied()
                .reduce(|a, b| simulator.record_op(ReadsBothOperands, [a, b], 1))
                .unwrap();
            steps.push(nodes);
            match rng.random_range(0..12) {
                0 => simulator.read_value(*steps.choose(rng).unwrap().choose(rng).unwrap()),
                choice if choice > 1 && remaining_count > 0 => {}
                _ if simulator.has_backward => simulator.run_backward(total),
                _ => simulator.read_value(total),
            }
        }
        arena_lens[usize::from(reuse == MemoryReuse::On)] += simulator.arena.len();
        steps.concat().into_iter().for_each(|node| simulator.read_value(node));
        assert!(
            simulator.run_counts.values().all(|&count| count <= 2),
            "seed {seed}: {:?}",
            simulator.run_counts
        );
    }
    assert!(arena_lens[1] < arena_lens[0], "{arena_lens:?}");
}

#[test]
fn backward_pass_keeps_only_the_values_that_it_reads() {
    const LEN: usize = 1 << 12;
    let count_tensors = |op, reuse| {
        let mut simulator = Simulator::new(reuse, true);
        let nodes = simulator.record_chain(op, 20, LEN);
        simulator.run_backward(nodes[20]);
        simulator.planner.plan.arena_len / LEN
    };
    // The variable, its gradient and the seed are always there.
    assert_eq!(count_tensors(TestOp::ReadsNothing, MemoryReuse::Off), 3 + 20 + 20);
    assert_eq!(count_tensors(TestOp::ReadsNothing, MemoryReuse::On), 3 + 1 + 2);
    assert_eq!(count_tensors(TestOp::ReadsResult, MemoryReuse::On), 3 + 20 + 2);
}

#[test]
fn recomputed_value_is_retained_on_later_tapes() {
    let mut simulator = Simulator::new(MemoryReuse::On, true);
    for expected_run_count in [2, 1] {
        let nodes = simulator.record_chain(TestOp::ReadsNothing, 4, 100);
        simulator.run_backward(nodes[4]);
        simulator.read_value(nodes[2]);
        assert_eq!(simulator.run_counts[&simulator.tape.get_location(nodes[2]).task], expected_run_count);
        simulator.tape.recorder.tape.clear();
        simulator.planner.begin_tape();
        simulator.gradients.begin_tape();
        simulator.run_counts.clear();
    }
}

#[test]
fn allocator_merges_splits_and_extends_free_ranges() {
    const UNIT: usize = 1 << 12;
    let mut allocator = ArenaAllocator::default();
    let [a, b, _, d] = [1, 2, 1, 1].map(|count| allocator.allocate(count * UNIT));
    [b, d, a].into_iter().for_each(|range| allocator.free(range));
    assert_eq!(allocator.allocate(2 * UNIT), 0..2 * UNIT);
    assert_eq!(allocator.allocate(3 * UNIT), 4 * UNIT..7 * UNIT);
    assert_eq!(allocator.allocate(UNIT), 2 * UNIT..3 * UNIT);

    let small = allocator.allocate(100);
    allocator.free(small.clone());
    assert_eq!(allocator.allocate(99), small);
}

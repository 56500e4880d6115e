use super::Scheduler;
use crate::ir::{LoweredOp, Primitive};
use crate::record::NodeId;
use crate::record::testing::TestTape;

fn record_unary(tape: &mut TestTape, name: &'static str, operand: NodeId) -> NodeId {
    tape.record((name, 4), &[operand], &[], |layout| LoweredOp::computed(layout, Primitive::Reverse))
}

fn record_linear(tape: &mut TestTape, name: &'static str, input: NodeId, bias: NodeId) -> NodeId {
    let weight = tape.record_parameter();
    tape.record((name, 4), &[input, weight, bias], &[], |layout| {
        LoweredOp::computed(layout, Primitive::Linear)
    })
}

/// Returns the name and the size of each batch, in forward order.
fn list_batches(scheduler: &Scheduler, tape: &TestTape) -> Vec<(&'static str, usize)> {
    let schedule = scheduler.get_schedule();
    let get_name = |batch| tape.recorder.signatures.get(schedule.get_group(batch).signature).name;
    schedule.batches.iter().rev().map(|&batch| (get_name(batch), batch.range().len())).collect()
}

fn schedule_backward(scheduler: &mut Scheduler, tape: &TestTape, outputs: &[NodeId], batching: bool) -> bool {
    let outputs = Vec::from_iter(outputs.iter().map(|&output| tape.get_location(output)));
    scheduler.schedule_backward(
        (&tape.recorder.tape.task_graph, &tape.recorder.signatures),
        &outputs,
        batching,
    )
}

#[test]
fn chains_of_different_lengths_share_batches() {
    let (mut tape, mut scheduler) = (TestTape::new(), Scheduler::default());
    let outputs = [1, 2, 3].map(|len| {
        let input = tape.record_variable(4, 0);
        (0..len).fold(input, |state, _| record_unary(&mut tape, "step", state))
    });
    schedule_backward(&mut scheduler, &tape, &outputs, true);
    assert_eq!(list_batches(&scheduler, &tape), [("step", 1), ("step", 2), ("step", 3)]);
    schedule_backward(&mut scheduler, &tape, &outputs, false);
    assert_eq!(list_batches(&scheduler, &tape), [("step", 1); 6]);
}

#[test]
fn input_projections_of_a_recurrence_form_one_batch() {
    let (mut tape, mut scheduler) = (TestTape::new(), Scheduler::default());
    let mut state = tape.record_variable(4, 0);
    for _ in 0..3 {
        let input = tape.record_variable(4, 0);
        let projection = record_linear(&mut tape, "input", input, input);
        state = record_linear(&mut tape, "hidden", state, projection);
    }
    schedule_backward(&mut scheduler, &tape, &[state], true);
    assert_eq!(list_batches(&scheduler, &tape), [("input", 3), ("hidden", 1), ("hidden", 1), ("hidden", 1)]);
}

#[test]
fn backward_schedule_skips_dead_and_detached_tasks() {
    let (mut tape, mut scheduler) = (TestTape::new(), Scheduler::default());
    let input = tape.record_variable(4, 0);
    record_unary(&mut tape, "dead", input);
    let hidden = record_unary(&mut tape, "hidden", input);
    let detached = tape.record_detach(hidden);
    let output = record_linear(&mut tape, "output", input, detached);
    assert!(schedule_backward(&mut scheduler, &tape, &[output], true));
    assert_eq!(list_batches(&scheduler, &tape), [("output", 1)]);

    let graph = (&tape.recorder.tape.task_graph, &tape.recorder.signatures);
    scheduler.schedule_forward(graph, &[tape.get_location(output)], |location| !location.is_leaf, true);
    assert_eq!(list_batches(&scheduler, &tape), [("hidden", 1), ("output", 1)]);
}

#[test]
fn second_schedule_reaches_tasks_of_the_first() {
    let (mut tape, mut scheduler) = (TestTape::new(), Scheduler::default());
    let input = tape.record_variable(4, 0);
    let shared = record_unary(&mut tape, "shared", input);
    let first = record_unary(&mut tape, "first", shared);
    assert!(!schedule_backward(&mut scheduler, &tape, &[first], true));
    let second = record_linear(&mut tape, "second", shared, shared);
    schedule_backward(&mut scheduler, &tape, &[second], true);
    assert_eq!(list_batches(&scheduler, &tape), [("shared", 1), ("second", 1)]);
}

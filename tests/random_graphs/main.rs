//! Several examples run one random [`Program`] on a tape. Every way of running them must give what the unbatched run
//! gives, and that must agree with differences in `f64`. No generated program is skipped.

mod program;
#[path = "../support/steps.rs"]
mod steps;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use approx::assert_relative_eq;
use lockgrad::ndarray::{ArrayD, aview1};
use lockgrad::nn::{Sgd, Trainer};
use lockgrad::{AnyArray, Block, Gradcheck, Graph, Isa, Mode, Parameter, Precision, Settings, Var};
use program::{Data, INPUTS, OUTPUTS, PARAMETERS, Program, Rng};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

const PROGRAM_COUNT: u64 = 400;

/// The lengths of the programs' vectors.
const WIDTHS: [usize; 5] = [3, 4, 16, 17, 40];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    Plain,
    Fused,
    Recomputed,
    ReadMidway,
    /// A backward pass after each example, which must add up to the same.
    BackwardPerExample,
    /// In a block, with the gradients recorded as nodes.
    GradientNodes,
}

const STYLES: [Style; 7] = [
    Style::Plain,
    Style::Fused,
    Style::Recomputed,
    Style::ReadMidway,
    Style::BackwardPerExample,
    Style::GradientNodes,
    Style::Plain,
];

#[derive(Debug)]
struct Outcome {
    loss: f64,
    /// For each array of the data. A constant's are zero. A recomputed block has no curvatures.
    gradients: Vec<ArrayD<f64>>,
    curvatures: Vec<ArrayD<f64>>,
    /// For each parameter.
    has_gradient: Vec<bool>,
    /// The forward and backward calls of the user's node.
    call_counts: [usize; 2],
}

/// Examples use different outputs, so a batch has nodes at different distances from the loss.
fn record_loss(example: usize, outputs: [Var; OUTPUTS]) -> Var {
    let g = outputs[0].graph();
    g.padd(outputs[example % OUTPUTS..].iter().map(|&output| {
        let mut weights = (1..).map(|index: i32| f64::from(index % 5) - 1.5);
        output.pdot(
            g.constant(&ArrayD::from_shape_simple_fn(output.shape().unwrap(), || weights.next().unwrap())),
        )
    }))
}

fn run_program(
    graph: &mut Graph,
    program: &Arc<Program>,
    data: &Data,
    parameters: &[Parameter],
    style: Style,
) -> Outcome {
    graph.clear();
    program.call_counts.iter().for_each(|count| count.store(0, Ordering::Relaxed));
    let (g, traced) = (&*graph, program.clone());
    let block = Block::new("program", move |leaves: [Var; PARAMETERS + INPUTS]| {
        let values = traced.record(&leaves, &mut drop);
        traced.outputs.map(|output| values[output])
    });
    let block = if style == Style::Recomputed { block.recomputed() } else { block };
    let (leaves, mut recorded, mut losses) = (data.leaves(g, parameters), Vec::new(), Vec::new());
    for (example, inputs) in leaves[PARAMETERS..].chunks(INPUTS).enumerate() {
        g.begin_example(0, example as u64);
        let leaves = [&leaves[..PARAMETERS], inputs].concat();
        let outputs = if matches!(style, Style::Fused | Style::Recomputed | Style::GradientNodes) {
            block.call(leaves.try_into().unwrap())
        } else {
            let values = program.record(&leaves, &mut |value| {
                recorded.push(value);
                if style == Style::ReadMidway && recorded.len() % 7 == 0 {
                    value.elements().unwrap();
                }
            });
            program.outputs.map(|output| values[output])
        };
        losses.push(record_loss(example, outputs));
        if style == Style::BackwardPerExample {
            losses[example].backward().unwrap();
        }
    }
    let loss = g.padd(losses);
    if style == Style::BackwardPerExample {
        g.backward_from::<f64, lockgrad::ndarray::Ix0>(&[]).unwrap();
    } else {
        loss.backward().unwrap();
    }
    assert!(leaves.iter().chain(&recorded).all(|value| value.locks() == 0), "a lock was not released");
    let call_counts = program.call_counts.each_ref().map(|count| count.load(Ordering::Relaxed));
    let read_derivatives = |read: &dyn Fn(usize) -> lockgrad::Result<ArrayD<f64>>| {
        let read_one = |index| {
            if Data::is_constant(index) { ArrayD::zeros(data.0[index].shape()) } else { read(index).unwrap() }
        };
        (0..leaves.len()).map(read_one).collect()
    };
    let gradients = match style {
        Style::GradientNodes => read_derivatives(&|index| loss.gradient(leaves[index]).value_as()),
        _ => read_derivatives(&|index| leaves[index].grad_as()),
    };
    let mut curvatures = Vec::new();
    if style != Style::Recomputed {
        g.backward_curvature_from(&[(loss, aview1(&[1.0]))]).unwrap();
        curvatures = read_derivatives(&|index| leaves[index].curvature_as());
    }
    let (loss, all_gradients) = (loss.scalar().unwrap(), graph.finish());
    let has_gradient = parameters.iter().map(|parameter| all_gradients.contains(parameter)).collect();
    Outcome { loss, gradients, curvatures, has_gradient, call_counts }
}

/// Calls `check` on programs of these `widths` that have none of the `excluded_ops`.
fn for_each_program(
    widths: &[usize],
    excluded_ops: &[&str],
    mut check: impl FnMut(&mut Rng, &Arc<Program>, &Data),
) {
    let count = std::env::var("LOCKGRAD_PROGRAMS").map_or(PROGRAM_COUNT, |count| count.parse().unwrap());
    for seed in 0..count {
        let rng = &mut Rng::seed_from_u64(seed);
        let (width, example_count) = (*widths.choose(rng).unwrap(), *[1, 2, 5, 9].choose(rng).unwrap());
        let data = Data::random(rng, width, example_count);
        let program = Arc::new(Program::random(rng, width, &data, excluded_ops));
        println!("seed {seed}\n{program}");
        check(rng, &program, &data);
    }
}

fn create_unbatched_graph() -> Graph {
    Graph::with(Settings {
        mode: Mode::Train { seed: 1 },
        precision: Precision::F64,
        batching: false,
        ..Settings::default()
    })
}

/// Calls `check` with the unbatched outcome and that of each style, after requiring the same parameters to have
/// gradients and the user's node to run as often.
fn compare_styles(rng: &mut Rng, program: &Arc<Program>, data: &Data, check: impl Fn(&Outcome, &Outcome)) {
    let (parameters, mut unbatched) = (data.parameters(), create_unbatched_graph());
    let expected = run_program(&mut unbatched, program, data, &parameters, Style::Plain);
    let isa = *Isa::available().choose(rng).unwrap();
    // One graph serves all the styles, so each meets the memory and the signatures that the others left.
    let mut shared_graph = Graph::with(Settings { batching: true, isa, ..unbatched.settings() });
    for (style, reuses_memory) in STYLES.into_iter().flat_map(|style| [(style, false), (style, true)]) {
        println!("{style:?} on {isa}, reuses_memory {reuses_memory}");
        // A graph retains the values that it has once had to recompute, so this one is new.
        let mut new_graph = Graph::with(shared_graph.settings());
        new_graph.force_memory_reuse();
        let g = if reuses_memory { &mut new_graph } else { &mut shared_graph };
        let actual = run_program(g, program, data, &parameters, style);
        assert_eq!(actual.has_gradient, expected.has_gradient);
        // Reading midway also computes values that the loss does not use.
        let first = usize::from(style == Style::ReadMidway);
        assert_eq!(actual.call_counts[first..], expected.call_counts[first..]);
        check(&expected, &actual);
    }
}

#[test]
fn every_style_equals_the_unbatched_run() {
    for_each_program(&WIDTHS, &[], |rng, program, data| {
        compare_styles(rng, program, data, |expected, actual| {
            assert_relative_eq!(actual.loss, expected.loss, epsilon = 1e-9, max_relative = 1e-9);
            let curvatures = actual.curvatures.iter().zip(&expected.curvatures);
            for (actual, expected) in actual.gradients.iter().zip(&expected.gradients).chain(curvatures) {
                assert_relative_eq!(actual, expected, epsilon = 1e-9, max_relative = 1e-9);
            }
        });
    });
}

#[test]
fn every_style_has_the_same_finite_elements() {
    // `op_laws` says how causal attention spreads NaN.
    for_each_program(&WIDTHS, &["scaled_dot_product_attention"], |rng, program, data| {
        let mut data = data.clone();
        let array = rng.random_range(0..PARAMETERS + INPUTS);
        let elements = data.0[array].as_slice_mut().unwrap();
        elements[rng.random_range(0..elements.len())] =
            *[f64::INFINITY, f64::NEG_INFINITY, f64::NAN].choose(rng).unwrap();
        compare_styles(rng, program, &data, |expected, actual| {
            let [expected, actual] =
                [expected, actual].map(|outcome| outcome.gradients.iter().flatten().chain([&outcome.loss]));
            for (index, (&expected, &actual)) in expected.zip(actual).enumerate() {
                assert_eq!(
                    actual.is_finite(),
                    expected.is_finite(),
                    "element {index}: expected {expected}, got {actual}"
                );
                if expected.is_finite() {
                    assert_relative_eq!(actual, expected, epsilon = 1e-9, max_relative = 1e-9);
                }
            }
        });
    });
}

#[test]
fn a_training_step_ignores_threads_and_micro_batches() {
    for_each_program(&WIDTHS, &[], |rng, program, data| {
        let examples = Vec::from_iter(data.0[PARAMETERS..].chunks(INPUTS).enumerate());
        let take_step = |trainer: Trainer, batching| {
            // The offset makes every loss depend on a parameter.
            let (parameters, offset) = (data.parameters(), Parameter::new("offset", &[0.0]).unwrap());
            let mut trainer =
                trainer.with_settings(Settings { batching, ..create_unbatched_graph().settings() });
            let step = trainer.step(&examples, |g, &(example, inputs)| {
                let leaves = parameters.iter().map(|parameter| g.parameter(parameter));
                let values = program.record(
                    &Vec::from_iter(leaves.chain(inputs.iter().map(|input| g.constant(input)))),
                    &mut drop,
                );
                record_loss(example, program.outputs.map(|output| values[output])) + g.parameter(&offset)
            });
            step.unwrap();
            Vec::from_iter(parameters.iter().map(Parameter::value_as::<f64>))
        };
        // Weight decay shows which parameters have a gradient.
        let create_trainer = || Trainer::new(Sgd { weight_decay: 0.5, ..Sgd::new(1.0) });
        let expected = take_step(create_trainer().with_threads(1), false);
        let actual = take_step(
            create_trainer().with_threads(rng.random_range(1..5)).with_micro_batch(rng.random_range(1..5)),
            true,
        );
        assert_relative_eq!(actual[..], expected[..], epsilon = 1e-9, max_relative = 1e-9);
    });
}

#[test]
fn inference_gives_every_value_in_any_order_of_reading() {
    for_each_program(&WIDTHS, &[], |rng, program, data| {
        let parameters = data.parameters();
        let plain = Graph::with(Settings { mode: Mode::Evaluate, ..create_unbatched_graph().settings() });
        let mut g = Graph::with(Settings { mode: Mode::Infer, batching: true, ..plain.settings() });
        g.force_memory_reuse();
        let [expected, actual] = [&plain, &g].map(|g| {
            let leaves = data.leaves(g, &parameters);
            let examples = leaves[PARAMETERS..].chunks(INPUTS);
            Vec::from_iter(
                examples.map(|inputs| program.record(&[&leaves[..PARAMETERS], inputs].concat(), &mut drop)),
            )
        });
        for index in program.outputs.into_iter().chain([rng.random_range(0..actual[0].len())]) {
            g.evaluate(actual.iter().map(|values| values[index])).unwrap();
            for (actual, expected) in actual.iter().zip(&expected) {
                let [actual, expected] =
                    [actual, expected].map(|values| values[index].value_as::<f64>().unwrap());
                assert_relative_eq!(actual, expected, epsilon = 1e-9, max_relative = 1e-9);
            }
        }
    });
}

#[test]
fn gradients_agree_with_differences() {
    const STEP: f64 = 1e-6;
    for_each_program(&WIDTHS, &["detach"], |rng, program, data| {
        let mut directions =
            Vec::from_iter(data.0.iter().map(|array| array.mapv(|_| rng.random_range(-1.0..1.0))));
        (0..directions.len())
            .filter(|&index| Data::is_constant(index))
            .for_each(|index| directions[index].fill(0.0));
        let run_at = |distance: f64| {
            let moved = Data(
                data.0
                    .iter()
                    .zip(&directions)
                    .map(|(array, direction)| array + direction * distance)
                    .collect(),
            );
            run_program(&mut create_unbatched_graph(), program, &moved, &moved.parameters(), Style::Plain)
        };
        let derivative: f64 = run_at(0.0)
            .gradients
            .iter()
            .zip(&directions)
            .map(|(gradient, direction)| (gradient * direction).sum())
            .sum();
        let difference = (run_at(STEP).loss - run_at(-STEP).loss) / (2.0 * STEP);
        assert_relative_eq!(difference, derivative, epsilon = 1e-5, max_relative = 1e-5);
    });
}

#[test]
fn gradcheck_passes_to_second_order() {
    for_each_program(&WIDTHS[..2], &[], |rng, program, data| {
        let inputs: [&dyn AnyArray; PARAMETERS + INPUTS] = std::array::from_fn(|index| &data.0[index] as _);
        let checked = Gradcheck { seed: rng.random(), second_order: true }.run(inputs, |g, leaves| {
            let values = program.record(&leaves, &mut drop);
            g.concat(program.outputs.map(|output| values[output].flatten()))
        });
        checked.unwrap();
    });
}

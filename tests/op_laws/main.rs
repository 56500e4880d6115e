//! Holds every op in the table of [`samples`] to the same laws. `LOCKGRAD_OP=NAME` runs the samples of one op.

mod execution;
mod inputs;
mod samples;

use std::collections::BTreeSet;
use std::path::Path;

use execution::{Execution, Outcome, Runner};
use inputs::{EXAMPLE_COUNT, Inputs, Regime, generate_seed};
use lockgrad::Precision;
use lockgrad::ndarray::ArrayD;
use samples::{Sample, list_large_samples, list_small_samples};

/// The violations of a law, of which each sample reports its first few.
struct Report {
    violations: Vec<String>,
}

impl Report {
    /// Requires the same elements to be finite, and those to differ by at most `tolerance` times the greatest magnitude
    /// in `expected`, plus `floor`.
    fn compare_arrays(
        &mut self,
        label: impl Fn() -> String,
        [expected, actual]: [&[ArrayD<f64>]; 2],
        [tolerance, floor]: [f64; 2],
    ) {
        assert!(expected.iter().map(ArrayD::shape).eq(actual.iter().map(ArrayD::shape)), "{}", label());
        for (index, (expected, actual)) in expected.iter().zip(actual).enumerate() {
            let magnitude = expected.iter().filter(|x| x.is_finite()).fold(0.0, |max, x| x.abs().max(max));
            let differs = |&(_, (expected, actual)): &(usize, (&f64, &f64))| {
                expected.is_finite() != actual.is_finite()
                    || (expected.is_finite() && (expected - actual).abs() > tolerance * magnitude + floor)
            };
            if let Some((element, (expected, actual))) = expected.iter().zip(actual).enumerate().find(differs)
            {
                let location = format!("array {index}, element {element}");
                return self.violations.push(format!(
                    "{}, {location}: expected {expected:e}, got {actual:e} (max {magnitude:e})",
                    label()
                ));
            }
        }
    }

    fn compare_outcomes(
        &mut self,
        label: impl Fn() -> String,
        [expected, actual]: [&Outcome; 2],
        tolerances: [f64; 2],
    ) {
        self.compare_arrays(|| label() + ", value", [&expected.values, &actual.values], tolerances);
        self.compare_arrays(|| label() + ", gradient", [&expected.gradients, &actual.gradients], tolerances);
    }
}

/// Applies `law` to each of `samples`, and fails with the violations of all of them.
fn check_law(samples: Vec<Sample>, law: impl Fn(&Sample, &mut Report)) {
    let (selected_op, mut messages) = (std::env::var("LOCKGRAD_OP").ok(), String::new());
    for sample in samples.iter().filter(|sample| selected_op.as_ref().is_none_or(|op| op == sample.op)) {
        let mut report = Report { violations: Vec::new() };
        law(sample, &mut report);
        if !report.violations.is_empty() {
            let first = report.violations[..report.violations.len().min(5)].join("\n  ");
            messages += &format!("\n{}: {} violations\n  {first}", sample.source, report.violations.len());
        }
    }
    assert!(messages.is_empty(), "{messages}");
}

fn list_all_samples() -> Vec<Sample> {
    list_small_samples().into_iter().chain(list_large_samples()).collect()
}

/// Returns the relative and the absolute error that rounding may cause.
fn get_tolerances(precision: Precision, regime: Regime) -> [f64; 2] {
    let (relative, epsilon, underflow) = if precision == Precision::F32 {
        (2e-4, f32::EPSILON.into(), 1e-37)
    } else {
        (1e-11, f64::EPSILON, 1e-300)
    };
    match regime {
        // Symmetry makes many gradients 0, as sums of products of two operands that cancel.
        Regime::Equal(value) => [relative, 8.0 * epsilon * value * value],
        _ => [relative, underflow],
    }
}

/// Replaces by NaN each element of both sets of arrays where `predicate` holds for the expected and the actual one.
fn exclude_elements(
    expected: &mut [ArrayD<f64>],
    actual: &mut [ArrayD<f64>],
    predicate: impl Fn(f64, f64) -> bool,
) {
    for (expected, actual) in expected.iter_mut().flatten().zip(actual.iter_mut().flatten()) {
        if predicate(*expected, *actual) {
            (*expected, *actual) = (f64::NAN, f64::NAN);
        }
    }
}

/// Requires every execution of `sample` to equal the plain one in each of `regimes`.
fn compare_executions(sample: &Sample, regimes: &[Regime], report: &mut Report) {
    for precision in [Precision::F32, Precision::F64] {
        let mut plain = Runner::new(sample, Execution::Plain, precision);
        let mut runners = Vec::from_iter(
            Execution::list_optimized()
                .into_iter()
                .map(|execution| Runner::new(sample, execution, precision)),
        );
        for (&regime, has_parameters) in regimes.iter().flat_map(|regime| [(regime, false), (regime, true)]) {
            let inputs = Inputs::generate(sample, regime, has_parameters);
            let (expected, tolerances) = (plain.run(&inputs), get_tolerances(precision, regime));
            for runner in &mut runners {
                let (mut expected, mut actual) = (expected.clone(), runner.run(&inputs));
                // Causal attention skips some masked pairs, which its gradient as nodes multiplies by 0. So an example
                // that has a non-finite operand gets NaN in other elements. Those that are finite in both must still
                // agree.
                if sample.source.contains("Causal")
                    && matches!(
                        (regime, runner.execution),
                        (Regime::Outlier { .. }, Execution::GradientNodes)
                    )
                {
                    let is_finite =
                        |outcome: &Outcome| outcome.gradients.iter().flatten().all(|x| x.is_finite());
                    assert_eq!(is_finite(&expected), is_finite(&actual), "{}, {regime:?}", sample.source);
                    exclude_elements(&mut expected.gradients, &mut actual.gradients, |a, b| {
                        a.is_finite() != b.is_finite()
                    });
                }
                let label = || {
                    format!(
                        "{precision:?}, {regime:?}, has_parameters {has_parameters}, {:?}",
                        runner.execution
                    )
                };
                report.compare_outcomes(label, [&expected, &actual], tolerances);
                if regime == Regime::Ordinary && !matches!(runner.execution, Execution::Recomputed) {
                    report.compare_arrays(
                        || label() + ", curvature",
                        [&expected.curvatures, &actual.curvatures],
                        tolerances,
                    );
                }
            }
        }
    }
}

#[test]
fn executions_agree_on_ordinary_inputs() {
    check_law(list_all_samples(), |sample, report| compare_executions(sample, &[Regime::Ordinary], report));
}

#[test]
fn executions_agree_on_extreme_inputs() {
    check_law(list_small_samples(), |sample, report| {
        compare_executions(sample, &Regime::list_extreme(sample), report)
    });
}

#[test]
fn executions_agree_on_non_finite_inputs() {
    check_law(list_small_samples(), |sample, report| {
        compare_executions(sample, &Regime::list_non_finite(sample), report)
    });
}

#[test]
fn derivatives_equal_central_differences() {
    const STEP: f64 = 1e-6;
    check_law(list_all_samples(), |sample, report| {
        let mut runner = Runner::new(sample, Execution::Plain, Precision::F64);
        for has_parameters in [false, true] {
            let inputs = Inputs::generate(sample, Regime::Ordinary, has_parameters);
            let gradients = runner.run(&inputs).gradients;
            // Each operand moves alone, so that a wrong derivative cannot hide behind another's.
            for moved_operand in 0..inputs.operands.len() {
                let directions: Vec<_> = (inputs.operands.iter().enumerate())
                    .flat_map(|(operand, arrays)| arrays.iter().map(move |array| (operand, array)))
                    .enumerate()
                    .map(|(index, (operand, array))| {
                        generate_seed(100 + index, array.shape()) * f64::from(operand == moved_operand)
                    })
                    .collect();
                let [after, before] = [STEP, -STEP].map(|step| {
                    let mut moved = inputs.clone();
                    moved
                        .operands
                        .iter_mut()
                        .flatten()
                        .zip(&directions)
                        .for_each(|(array, direction)| array.scaled_add(step, direction));
                    runner.run(&moved)
                });
                let differentiate = |after: &[ArrayD<f64>], before: &[ArrayD<f64>]| {
                    Vec::from_iter(
                        after.iter().zip(before).map(|(after, before)| (after - before) / (2.0 * STEP)),
                    )
                };
                let changes = differentiate(&after.values, &before.values);
                let seeds =
                    (0..=EXAMPLE_COUNT).map(|example| generate_seed(example, changes[example].shape()));
                let label = |order| {
                    format!("has_parameters {has_parameters}, operand {moved_operand}, {order} derivative")
                };
                let [expected, actual] = [(&changes, &seeds.collect()), (&gradients, &directions)].map(
                    |(a, b): (&Vec<_>, &Vec<_>)| {
                        [ArrayD::from_elem(vec![], a.iter().zip(b).map(|(a, b)| (a * b).sum()).sum())]
                    },
                );
                report.compare_arrays(|| label("first"), [&expected, &actual], [1e-6, 1e-7]);
                report.compare_arrays(
                    || label("directional"),
                    [&changes, &runner.multiply_jacobian(&inputs, &directions)],
                    [1e-6, 1e-7],
                );
                let expected = differentiate(&after.gradients, &before.gradients);
                report.compare_arrays(
                    || label("second"),
                    [&expected, &runner.multiply_hessian(&inputs, &directions)],
                    [1e-6, 1e-7],
                );
            }
        }
    });
}

/// No intermediate may overflow, underflow or cancel in `f32` where the result in `f64` is representable.
#[test]
fn single_precision_equals_double_precision() {
    check_law(list_small_samples(), |sample, report| {
        let [mut double, mut single] = [Precision::F64, Precision::F32]
            .map(|precision| Runner::new(sample, Execution::Batched, precision));
        for regime in Regime::list_extreme(sample).into_iter().chain([Regime::Ordinary]) {
            let inputs = Inputs::generate(sample, regime, false);
            let (mut expected, mut actual) = (double.run(&inputs), single.run(&inputs));
            // Here the derivative itself may overflow, before an upstream gradient below 1 multiplies it.
            exclude_elements(&mut expected.gradients, &mut actual.gradients, |expected, _| {
                (1e36..1e39).contains(&expected.abs())
            });
            for array in expected.values.iter_mut().chain(&mut expected.gradients) {
                array.mapv_inplace(|x| f64::from(x as f32));
            }
            report.compare_outcomes(
                || format!("{regime:?}"),
                [&expected, &actual],
                get_tolerances(Precision::F32, regime),
            );
        }
    });
}

/// Adds the public methods of `Var` and `Graph` that the files under `directory` define.
fn collect_public_ops(directory: &Path, ops: &mut BTreeSet<String>) {
    for path in std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            collect_public_ops(&path, ops);
            continue;
        }
        let (source, mut item) = (std::fs::read_to_string(path).unwrap(), "");
        for line in source.lines() {
            if !line.is_empty() && !line.starts_with(' ') {
                item = line;
            }
            let definition = match item {
                "impl Var<'_> {" | "impl<'g> Var<'g> {" | "impl Graph {" => line.strip_prefix("    pub fn "),
                "functions! {" | "functions_with_a_setting! {" => line.strip_prefix("    "),
                _ => None,
            };
            let name = definition.and_then(|definition| definition.split(['(', '<', ' ', ':']).next());
            ops.extend(name.filter(|name| name.starts_with(char::is_alphabetic)).map(String::from));
        }
    }
}

#[test]
fn every_op_has_a_sample() {
    // These have no operands, or no result.
    let exempt = [
        "constant",
        "variable",
        "scalar",
        "full",
        "zeros",
        "parameter",
        "begin_example",
        "begin_batch",
        "example",
        "blend_into",
    ];
    let mut ops = BTreeSet::from(["add", "sub", "mul", "div", "neg", "call"].map(String::from));
    for directory in ["ops", "custom"] {
        collect_public_ops(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/graph/src").join(directory),
            &mut ops,
        );
    }
    ops.retain(|op| !exempt.contains(&op.as_str()));
    let sampled: BTreeSet<String> = list_small_samples().iter().map(|sample| sample.op.to_owned()).collect();
    assert_eq!(Vec::from_iter(ops.difference(&sampled)), [""; 0], "these ops have no sample");
    assert_eq!(Vec::from_iter(sampled.difference(&ops)), [""; 0], "these samples name no op");
}

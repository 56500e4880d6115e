//! Known values at inputs where a naive formula overflows, cancels or makes `0·∞`.

#[path = "support/arrays.rs"]
mod arrays;

use approx::assert_relative_eq;
use arrays::{Rng, for_each_seed, random};
use lockgrad::ndarray::{Array2, ArrayD, array};
use lockgrad::prelude::*;
use lockgrad::{CrossEntropy, Precision, Result, Settings};
use rand::{RngExt, SeedableRng};

const INFINITY: f64 = f64::INFINITY;

type Function = for<'g> fn(Var<'g>) -> Var<'g>;

fn create_graph(precision: Precision) -> Graph {
    Graph::with(Settings { precision, ..Settings::default() })
}

/// Returns the value of `function` at `input` and the gradient of its sum, which must equal the gradient as a node.
fn differentiate(
    precision: Precision,
    input: &[f64],
    function: impl for<'g> Fn(Var<'g>) -> Var<'g>,
) -> [Vec<f64>; 2] {
    let g = create_graph(precision);
    let x = g.variable(input);
    let (y, loss) = (function(x), function(x).sum(..));
    loss.backward().unwrap();
    let [value, gradient, node] =
        [y.value_as(), x.grad_as(), loss.gradient(x).value_as()].map(|array| Vec::from_iter(array.unwrap()));
    let magnitude = gradient.iter().fold(0.0, |max: f64, x: &f64| x.abs().max(max));
    assert_relative_eq!(node[..], gradient[..], epsilon = 1e-4 * magnitude);
    [value, gradient]
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64]) {
    assert_relative_eq!(actual, expected, epsilon = 0.0, max_relative = 2e-5);
}

#[test]
fn activations_reach_their_asymptotes() -> Result<()> {
    let functions: [Function; 4] = [|x| x.silu(), |x| x.gelu(), |x| x.gelu_tanh(), |x| x.softplus(5.0)];
    for function in functions {
        for magnitude in [1e3, 1e13, 1e20, f32::MAX.into()] {
            let [value, gradient] =
                differentiate(Precision::F32, &[magnitude, -magnitude, -INFINITY], function);
            assert_close(&value, &[magnitude, 0.0, 0.0]);
            assert_eq!(gradient, [1.0, 0.0, 0.0]);
            let g = Graph::new();
            let x = g.variable(&[magnitude, -magnitude]);
            assert_eq!(function(x).sum(..).gradient(x).sum(..).gradient(x).elements()?, [0.0; 2]);
        }
    }
    Ok(())
}

#[test]
fn log_domain_gradients_ignore_a_common_offset() {
    for (precision, offset) in [(Precision::F32, 1e6), (Precision::F32, -1e30), (Precision::F64, 1e300)] {
        assert_close(&differentiate(precision, &[offset; 4], |x| x.logsumexp(0))[1], &[0.25; 4]);
        assert_close(
            &differentiate(precision, &[offset; 2], |x| x.select(0, 0).logaddexp(x.select(0, 1)))[1],
            &[0.5; 2],
        );
    }
}

#[test]
fn logaddexp_has_its_second_derivative_at_a_tie() -> Result<()> {
    let g = Graph::new();
    let x = g.scalar(3.0);
    assert_relative_eq!(x.logaddexp(g.scalar(3.0)).gradient(x).gradient(x).scalar()?, 0.25);
    Ok(())
}

#[test]
fn masked_classes_change_no_loss() {
    let losses: [Function; 4] = [
        |x| x.log_softmax(0).kl_div((2.0 * x).softmax(0), Reduction::Sum),
        |x| x.log_softmax(0).kl_div_log_target((2.0 * x).log_softmax(0), Reduction::Sum),
        |x| x.binary_cross_entropy_with_logits(x.graph().zeros(x.shape().unwrap()), None, Reduction::Sum),
        |x| {
            let (g, classes) = (x.graph(), x.shape().unwrap()[0]);
            // The smoothing of each class is 0.1, whatever their number.
            let weight = Some(g.constant(&[2.0 / (1.0 - 0.1 * classes as f64), 1.0, 0.0][..classes]));
            let options = CrossEntropy {
                weight,
                label_smoothing: 0.1 * classes as f64,
                reduction: Reduction::Sum,
                ignore_index: None,
            };
            let smoothed = x.cross_entropy_with(0, options);
            smoothed + x.log_softmax(0).select(0, 0) * (0.2 / (1.0 - 0.1 * classes as f64))
        },
    ];
    for loss in losses {
        let [value, gradient] = differentiate(Precision::F64, &[0.5, -1.0], loss);
        let masked = differentiate(Precision::F64, &[0.5, -1.0, -INFINITY], loss);
        assert_close(&masked[0], &value);
        assert_close(&masked[1], &[gradient[0], gradient[1], 0.0]);
    }
}

#[test]
fn an_unselected_branch_has_a_gradient_of_zero() {
    let function: Function = |x| x.greater(x.graph().scalar(0.0)).if_else(x.sqrt(), x * 2.0);
    assert_eq!(
        differentiate(Precision::F32, &[4.0, 0.0, -1.0], function),
        [[2.0, 0.0, -2.0], [0.25, 2.0, 2.0]]
    );
}

/// The three norms of a vector, without `eps`, unless one is given.
fn list_norms<'g>(x: Var<'g>, eps: f64) -> [Var<'g>; 3] {
    let len = x.shape().unwrap()[0];
    [
        x.layer_norm(&[len], None, None, eps),
        x.reshape(&[1, len, 1]).group_norm(1, None, None, eps).flatten(),
        x.reshape(&[len, 1]).batch_norm(None, None, eps).output.flatten(),
    ]
}

#[test]
fn equal_elements_have_no_deviation() {
    for (precision, len) in
        [Precision::F32, Precision::F64].into_iter().flat_map(|p| [3, 7, 49, 768].map(|len| (p, len)))
    {
        for value in [0.1, 1000.1, 1.1e17, 3e38] {
            let (input, zeros) = (vec![value; len], vec![0.0; len]);
            assert_eq!(differentiate(precision, &input, |x| x.std(.., 1)), [vec![0.0], zeros.clone()]);
            assert_eq!(differentiate(precision, &input, |x| x.var(.., 1)), [vec![0.0], zeros.clone()]);
            for index in 0..3 {
                let g = create_graph(precision);
                let output = list_norms(g.constant(&input), 1e-12)[index].value_as::<f64>().unwrap();
                assert_eq!(Vec::from_iter(output), zeros, "norm {index} of {len} times {value}");
            }
        }
    }
}

#[test]
fn statistics_scale_with_their_input() {
    // Each function with the power of the scale that its value follows.
    let functions: [(Function, i32); 10] = [
        (|x| x.mean(..), 1),
        (|x| x.std(.., 0), 1),
        (|x| x.narrow(0, 2, 2).norm(..), 1),
        (|x| x.narrow(0, 0, 4).sum(..), 1),
        (|x| x.rms_norm(&[5], None, 0.0).select(0, 1), 0),
        (|x| list_norms(x, 0.0)[0].select(0, 1), 0),
        (|x| list_norms(x, 0.0)[1].select(0, 1), 0),
        (|x| list_norms(x, 0.0)[2].select(0, 1), 0),
        (|x| x.normalize(0).select(0, 1), 0),
        (|x| x.cosine_similarity(x.flip(&[0]), 0), 0),
    ];
    let input = [1.5, 1.25, -1.75, 0.5, 1.75];
    for (index, (function, power)) in functions.into_iter().enumerate() {
        let [value, gradient] = differentiate(Precision::F64, &input, function);
        for (precision, exponent) in [
            (Precision::F32, 127),
            (Precision::F32, 70),
            (Precision::F32, -100),
            (Precision::F64, 1000),
            (Precision::F64, -1000),
        ] {
            // The last two divide by a fixed number once the length is tiny.
            if exponent < 0 && index >= 8 {
                continue;
            }
            println!("function {index}, {precision:?}, exponent {exponent}");
            let scale = 2f64.powi(exponent);
            let scaled = differentiate(precision, &input.map(|x| x * scale), function);
            assert_close(&[scaled[0][0] / scale.powi(power)], &value);
            let rescaled = Vec::from_iter(scaled[1].iter().map(|x| x * scale.powi(1 - power)));
            assert_relative_eq!(rescaled[..], gradient[..], epsilon = 1e-5);
        }
    }
}

#[test]
fn a_product_does_not_depend_on_the_order_of_its_factors() {
    for (precision, large) in [(Precision::F32, 2f64.powi(100)), (Precision::F64, 2f64.powi(900))] {
        for order in [[large, 1.0 / large], [1.0 / large, large]] {
            let input = [vec![order[0]; 40], vec![order[1]; 40], vec![3.0]].concat();
            let expected = [vec![3.0], input.iter().map(|x| 3.0 / x).collect()];
            assert_eq!(differentiate(precision, &input, |x| x.prod(..)), expected);
        }
    }
}

/// Returns the CRF loss and the CTC loss of `scores`, for tags that change every third frame.
fn compute_sequence_losses<'g>(scores: Var<'g>, transitions: &ArrayD<f64>) -> [Var<'g>; 2] {
    let (g, frame_count) = (scores.graph(), scores.shape().unwrap()[0]);
    let tags = Vec::from_iter((0..frame_count).map(|frame| 1 + frame / 3 % 4));
    let target = Vec::from_iter(tags.iter().copied().step_by(3));
    [
        scores.crf_nll(g.constant(transitions), [g.zeros(&[5]); 2], &tags),
        scores.log_softmax(1).ctc_loss(&target, 0),
    ]
}

#[test]
fn confident_sequence_losses_are_not_negative() {
    for_each_seed(40, |rng, double| {
        let (g, frame_count) = (
            Graph::with(Settings { precision: Precision::F32, ..double.settings() }),
            rng.random_range(1..100),
        );
        let is_likely =
            |(frame, class): (usize, usize)| class == 1 + frame / 3 % 4 || (class == 0 && frame % 3 == 2);
        let bonus =
            Array2::from_shape_fn((frame_count, 5), |index| if is_likely(index) { 20.0 } else { 0.0 });
        for loss in compute_sequence_losses(
            g.constant(&(random(rng, &[frame_count, 5]) + bonus)),
            &random(rng, &[5, 5]),
        ) {
            assert!(loss.scalar().unwrap() >= 0.0);
        }
    });
}

#[test]
fn sequence_losses_stay_accurate_on_long_sequences() -> Result<()> {
    let rng = &mut Rng::seed_from_u64(1);
    let scores = (random(rng, &[6000, 5]) * 2.0 + 50.0).mapv(|x| f64::from(x as f32));
    let transitions = random(rng, &[5, 5]);
    for (index, tolerance) in [1e-5, 1e-3].into_iter().enumerate() {
        let [expected, actual] = [Precision::F64, Precision::F32].map(|precision| {
            let g = create_graph(precision);
            let x = g.variable(&scores);
            let loss = compute_sequence_losses(x, &transitions)[index];
            loss.backward().unwrap();
            (loss.scalar().unwrap(), x.grad_as::<f64>().unwrap())
        });
        assert_relative_eq!(actual.0, expected.0, max_relative = 1e-6);
        let error = (actual.1 - expected.1).fold(0.0, |max: f64, x| x.abs().max(max));
        println!("loss {index}: the gradient's error is {error:e}");
        assert!(error < tolerance);
    }
    Ok(())
}

#[test]
fn a_forbidden_tag_gives_an_infinite_crf_loss() -> Result<()> {
    let g = Graph::new();
    let (transitions, ends) = (g.constant(&array![[0.0, -INFINITY], [0.0, -INFINITY]]), [g.zeros(&[2]); 2]);
    assert_eq!(g.zeros(&[3, 2]).crf_nll(transitions, ends, &[0, 1, 0]).scalar()?, INFINITY);
    Ok(())
}

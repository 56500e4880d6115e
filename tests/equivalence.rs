//! Optimizations change rounding only: not which elements are finite, which parameters get a gradient, or how often a
//! user's node runs. `op_laws` and `random_graphs` test this broadly; these cases need particular inputs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use approx::assert_relative_eq;
use lockgrad::ndarray::{Array4, ArrayD, ArrayViewD, ArrayViewMutD};
use lockgrad::prelude::*;
use lockgrad::{Call, Custom, CustomGradient, Fault, Float, Isa, Node, Precision, Result, Settings, Shapes};

#[test]
fn a_block_rounds_each_product() -> Result<()> {
    let (g, values) = (Graph::new(), Vec::from_iter((1..=100).map(|index| index as f32 * 0.1)));
    let block = Block::new("leg", |[a, b]| [(a * a - b * b).sqrt()]);
    assert_eq!(block.call([g.constant(&values), g.constant(&values)])[0].elements()?, [0.0; 100]);
    Ok(())
}

#[test]
fn an_unused_output_gives_no_parameter_a_gradient() -> Result<()> {
    let [used, unused, detached] =
        ["used", "unused", "detached"].map(|name| Parameter::new(name, &[2.0f32]).unwrap());
    let captured = detached.clone();
    let block = Block::new("pair", move |[a, b]| {
        let shared = a.tanh() * a.graph().parameter(&captured).detach();
        [shared * 2.0, shared * b]
    });
    for block in [block.clone(), block.recomputed()] {
        let mut g = Graph::new();
        let input = g.constant(&[1.0]);
        block.call([g.parameter(&used) * input, g.parameter(&unused) * input])[0].backward()?;
        assert_eq!(Vec::from_iter(g.finish().parameters()), std::slice::from_ref(&used));
    }
    Ok(())
}

/// The identity, which counts its forward and backward calls.
struct CountingNode {
    counts: Arc<[AtomicUsize; 2]>,
    is_pure: bool,
}

impl Node for CountingNode {
    fn shapes(&self, inputs: &[&[usize]]) -> Result<Shapes, Fault> {
        Ok(Shapes::of([inputs[0]]))
    }

    fn forward<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]) {
        self.counts[0].fetch_add(1, Ordering::Relaxed);
        outputs[0].assign(&inputs[0]);
    }

    fn backward<T: Float>(&self, call: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        self.counts[1].fetch_add(1, Ordering::Relaxed);
        gradients[0].assign(&call.gradients[0]);
    }

    fn is_pure(&self) -> bool {
        self.is_pure
    }
}

/// Returns the forward and backward calls of a node on a parameter, in a step on 12 examples.
fn count_calls(is_pure: bool, thread_count: usize, is_recomputed: bool) -> Result<[usize; 2]> {
    let (counts, weight) = (Arc::<[AtomicUsize; 2]>::default(), Parameter::new("weight", &[1.0f32])?);
    let node = Custom::new("counting", CountingNode { counts: counts.clone(), is_pure });
    let block = Block::new("layer", move |[x]| [node.apply([x.graph().parameter(&weight)]) * x]);
    let block = if is_recomputed { block.recomputed() } else { block };
    Trainer::new(Sgd::new(0.1))
        .with_threads(thread_count)
        .step(&[1.0; 12], |g, &x| block.call([g.scalar(x)])[0])?;
    Ok(counts.each_ref().map(|count| count.load(Ordering::Relaxed)))
}

#[test]
fn a_node_runs_once_for_each_call_unless_it_is_pure() -> Result<()> {
    for (thread_count, is_recomputed) in [(1, false), (3, false), (1, true)] {
        assert_eq!(count_calls(false, thread_count, is_recomputed)?, [12, 12]);
    }
    assert_eq!(count_calls(true, 1, false)?, [1, 1]);
    assert_eq!(count_calls(true, 1, true)?, [2, 1]);
    Ok(())
}

#[test]
fn a_nonlinear_gradient_on_a_parameter_sees_one_call_at_a_time() -> Result<()> {
    let clipped = CustomGradient::new("clipped", |[x]| [x], |_, _, [gradient]| [gradient.clamp(-1.0, 1.0)]);
    for thread_count in [1, 3, 8] {
        let weight = Parameter::new("weight", &[0.0f32])?;
        Trainer::new(Sgd::new(1.0))
            .with_threads(thread_count)
            .step(&[100.0; 8], |g, &x| clipped.call([g.parameter(&weight)])[0] * x)?;
        assert_eq!(weight.value()[0], -8.0);
    }
    Ok(())
}

/// The order of a sum depends on the vector width, so its bits show which instruction set ran.
#[test]
fn a_custom_gradient_uses_the_instruction_set_of_its_graph() -> Result<()> {
    let total = CustomGradient::new("total", |[x]| [x.sum(..)], |[x], _, [gradient]| [x * 0.0 + gradient]);
    let values = Vec::from_iter((1..=1000).map(|index| (index as f32).sin()));
    for isa in Isa::available() {
        let g = Graph::with(Settings { isa, ..Settings::default() });
        let x = g.constant(&values);
        assert_eq!(total.call([x])[0].scalar()?, x.sum(..).scalar()?, "{isa}");
    }
    Ok(())
}

/// Returns the result of a wide 3×3 convolution of 8 images, and the gradients for an upstream gradient of `images` too.
fn convolve_batch(
    precision: Precision,
    images: &Array4<f64>,
    weight: &Array4<f64>,
) -> Result<[ArrayD<f64>; 3]> {
    let g = Graph::with(Settings { precision, ..Settings::default() });
    let (x, weight) = (g.variable(images), g.variable(weight));
    let y = x.conv2d(weight, None, Window::new(3).padding(1));
    g.backward_from(&[(y, images.view())])?;
    Ok([y.value_as()?, x.grad_as()?, weight.grad_as()?])
}

#[test]
fn a_large_pixel_under_a_small_tap_erases_no_result() -> Result<()> {
    let mut images =
        Array4::from_shape_fn((8, 24, 8, 8), |(a, b, c, d)| 1.0 + ((a + b + c + d) % 7) as f64 / 8.0);
    images[[5, 0, 4, 4]] = 2f64.powi(30);
    // One tap of one filter is 0, or all the taps below the top row are 0 or tiny.
    let taps: [fn([usize; 4]) -> f64; 3] = [
        |index| f64::from(index != [0, 0, 2, 1]),
        |index| f64::from(index[2] == 0),
        |index| 2f64.powi(-40 * index[2] as i32),
    ];
    for tap in taps {
        let weight = Array4::from_shape_fn((24, 24, 3, 3), |index| tap(index.into()) * (0.1f32 as f64));
        let [expected, actual] =
            [Precision::F64, Precision::F32].map(|precision| convolve_batch(precision, &images, &weight));
        assert_relative_eq!(actual?[..], expected?[..], epsilon = 1e-20, max_relative = 1e-4);
    }
    Ok(())
}

#[test]
fn a_masked_tap_contributes_exactly_nothing() -> Result<()> {
    let weight = Array4::from_shape_fn((24, 24, 3, 3), |(a, b, row, _)| {
        f64::from(row == 0) * ((a + 2 * b) as f64).cos()
    });
    let [first, second] = [0.3, 0.9].map(|last_row| {
        let pixel = |(_, channel, row, _)| if row == 7 { last_row } else { (channel as f64).cos() };
        convolve_batch(Precision::F32, &Array4::from_shape_fn((8, 24, 8, 8), pixel), &weight)
    });
    assert_eq!(first?[0], second?[0]);
    Ok(())
}

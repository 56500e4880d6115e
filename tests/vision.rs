//! Vision layers: batching, threads, and batch norm's statistics.

#[path = "support/arrays.rs"]
mod arrays;

use approx::assert_relative_eq;
use arrays::{Rng, for_each_seed, random};
use lockgrad::ndarray::{ArrayD, Axis};
use lockgrad::prelude::*;
use lockgrad::{FlatMerge, Interpolation, Padding, Precision, Result, Settings, Threads};
use rand::SeedableRng;

/// Every image op, for `[3, 24, 24]` or a batch of those.
struct Everything {
    parameters: Parameters,
    convs: [Conv2d; 2],
    up: ConvTranspose2d,
    norm: GroupNorm,
}

impl Everything {
    fn new() -> Result<Self> {
        let mut parameters = Parameters::new(1);
        let first = Conv2d::new(&mut parameters, "first", 3, 20, Window::new(3).padding(1))?;
        let depthwise = Conv2d::new(&mut parameters, "depthwise", 20, 20, Window::new(3).groups(20))?;
        let up = ConvTranspose2d::new(&mut parameters, "up", 20, 8, Window::new(2).stride(2))?;
        let norm = GroupNorm::new(&mut parameters, "norm", 4, 20)?;
        Ok(Everything { parameters, convs: [first, depthwise], up, norm })
    }

    fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        let fine = self.norm.apply(self.convs[0].apply(x)).tanh();
        let coarse = self.convs[1].apply(fine.pad(&[1; 4], Padding::Reflect)).max_pool2d(2);
        let smooth = self
            .up
            .apply(coarse)
            .avg_pool2d(3)
            .interpolate(24, Interpolation::Bilinear { align_corners: true });
        let merge = FlatMerge::new([Window::new(2), Window::new(1).rational_stride(1, 2)]);
        x.graph().flat_merge(&merge, [smooth, coarse]).unfold(2).fold(23, 2).adaptive_avg_pool2d(5)
    }

    /// The loss of `images`, which are recorded one by one or as they are, and then every gradient.
    fn run(&self, g: &Graph, images: &ArrayD<f64>, one_by_one: bool) -> Result<Vec<ArrayD<f64>>> {
        let x = g.variable(images);
        let each = (0..images.shape()[0]).map(|index| self.apply(x.select(0, index)));
        let y = if one_by_one { g.stack(each, 0) } else { self.apply(x) };
        let loss = y.pdot(y);
        loss.backward()?;
        let gradients = self.parameters.iter().map(|parameter| g.parameter(parameter).grad_as());
        [loss.value_as(), x.grad_as()].into_iter().chain(gradients).collect()
    }
}

#[test]
fn single_images_batch_and_equal_one_tensor_on_any_number_of_threads() -> Result<()> {
    let (model, images) = (Everything::new()?, random(&mut Rng::seed_from_u64(1), &[13, 3, 24, 24]));
    let graph = |threads| {
        let mut g = Graph::with(Settings { precision: Precision::F64, ..Settings::default() });
        g.set_threads(&Threads::new(threads));
        g
    };
    let wants = model.run(&graph(1), &images, false)?;
    for (threads, one_by_one) in [(1, true), (3, true), (4, false)] {
        let g = graph(threads);
        for (got, want) in model.run(&g, &images, one_by_one)?.iter().zip(&wants) {
            assert_relative_eq!(got, want, epsilon = 1e-9, max_relative = 1e-9);
        }
        for op in
            ["conv2d", "conv_transpose2d", "group_norm", "max_pool2d", "avg_pool2d", "FlatMerge", "Fold"]
        {
            let sizes: Vec<usize> =
                g.batches().iter().filter(|batch| batch.0 == op).map(|batch| batch.1).collect();
            assert!(
                !sizes.is_empty() && sizes.iter().all(|&size| size == if one_by_one { 13 } else { 1 }),
                "{op}: {sizes:?}"
            );
        }
    }
    Ok(())
}

fn batch_loss<'g>(g: &'g Graph, norm: &BatchNorm, images: &[ArrayD<f64>]) -> Var<'g> {
    norm.apply(g.stack(images.iter().map(|image| g.constant(image)), 0)).tanh().mean(..)
}

#[test]
fn batch_norm_keeps_running_statistics_with_the_same_bits_on_any_number_of_threads() -> Result<()> {
    let all = random(&mut Rng::seed_from_u64(2), &[11, 20, 30, 30]) + 100.0;
    let images: Vec<ArrayD<f64>> = all.outer_iter().map(|image| image.to_owned()).collect();
    let train = |threads| -> Result<_> {
        let norm = BatchNorm::for_images(&mut Parameters::new(1), "norm", 20)?;
        let mut trainer = Trainer::new(Sgd::new(0.1)).with_threads(threads);
        for _ in 0..2 {
            trainer.step_batch(&images, |g, images| batch_loss(g, &norm, images))?;
        }
        let state =
            [&norm.running_mean, &norm.running_var, &norm.weight, &norm.bias].map(Parameter::value_as::<f64>);
        Ok((state, trainer.predict(&images[..1], |g, image| norm.apply(g.constant(image)))?))
    };
    let one = train(1)?;
    assert_eq!(one, train(2)?);
    assert_eq!(one, train(5)?);
    let ([mean, variance, weight, bias], evaluated) = one;
    for (channel, values) in all.axis_iter(Axis(1)).enumerate() {
        assert_relative_eq!(mean[channel], 0.19 * values.mean().unwrap(), max_relative = 1e-6);
        assert_relative_eq!(variance[channel], 0.81 + 0.19 * values.var(1.0), max_relative = 1e-6);
        let standard = (values[[0, 3, 4]] - mean[channel]) / (variance[channel] + 1e-5).sqrt();
        let got = f64::from(evaluated[0][[channel, 3, 4]]);
        assert_relative_eq!(got, standard * weight[channel] + bias[channel], max_relative = 1e-5);
    }
    Ok(())
}

#[test]
fn the_norms_gradients_agree_with_differences() {
    for_each_seed(12, |rng, g| {
        let shapes: [&[usize]; 3] = [&[3, 18, 12, 13], &[18], &[18]];
        let (values, directions) =
            (shapes.map(|shape| random(rng, shape)), shapes.map(|shape| random(rng, shape)));
        let weights = g.constant(&random(rng, shapes[0]));
        let at = |step: f64| {
            let leaves @ [x, weight, bias] =
                [0, 1, 2].map(|index| g.variable(&(&values[index] + &directions[index] * step)));
            (
                x.batch_norm(weight, bias, 1e-5)
                    .output
                    .tanh()
                    .group_norm(3, bias, weight, 1e-5)
                    .pdot(weights),
                leaves,
            )
        };
        let (loss, leaves) = at(0.0);
        loss.backward().unwrap();
        let slope = leaves
            .iter()
            .zip(&directions)
            .map(|(leaf, direction)| (leaf.grad_as::<f64>().unwrap() * direction).sum());
        let difference = (at(1e-6).0.scalar().unwrap() - at(-1e-6).0.scalar().unwrap()) / 2e-6;
        assert_relative_eq!(slope.sum::<f64>(), difference, epsilon = 1e-5);
    });
}

#[test]
fn a_step_that_fails_leaves_the_running_statistics_alone() -> Result<()> {
    let (norm, mut trainer) =
        (BatchNorm::for_images(&mut Parameters::new(1), "norm", 2)?, Trainer::new(Sgd::new(0.1)));
    let images = vec![ArrayD::from_elem(vec![2, 3, 3], 7.0); 4];
    let refusals = [
        trainer.step(&images, |g, image| norm.apply(g.constant(image)).sum(..)),
        trainer.step(&images, |g, _| batch_loss(g, &norm, &images)),
        trainer.step_batch(&images[..1], |g, images| batch_loss(g, &norm, images)),
    ];
    for error in refusals.map(Result::unwrap_err) {
        assert!(error.to_string().contains("step_batch") && error.location().file() == file!(), "{error}");
    }
    trainer.step_batch(&images, |g, images| batch_loss(g, &norm, images) * f64::NAN).unwrap_err();
    let vast = [1e20, -1e20].map(|value| ArrayD::from_elem(vec![2, 3, 3], value));
    trainer.step_batch(&vast, |g, images| batch_loss(g, &norm, images)).unwrap_err();
    assert_eq!((norm.running_mean.value()[0], norm.running_var.value()[0]), (0.0, 1.0));
    trainer.step_batch(&images, |g, images| batch_loss(g, &norm, images))?;
    assert_relative_eq!(norm.running_mean.value()[0], 0.7);

    let mut g = Graph::training(1);
    let loss = batch_loss(&g, &norm, &images);
    loss.backward()?;
    g.zero_grad();
    loss.backward()?;
    Optimizer::new(Sgd::new(0.1)).step(g.finish())?;
    assert_relative_eq!(norm.running_mean.value()[0], 1.33);
    Ok(())
}

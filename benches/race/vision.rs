//! Classifiers of Fashion-MNIST, written for one image.

use anyhow::Result;
use lockgrad::data::idx;
use lockgrad::ndarray::{Axis, Ix3};
use lockgrad::prelude::*;

use crate::protocol::{Tensors, infer, run};
use crate::{Options, Workload};

/// Races a `model` that gives the scores of an image.
fn classify(options: &Options, tensors: &Tensors, model: impl Fn(Var) -> Var + Sync) -> Result<()> {
    let file = |name| options.data.join("fashion-mnist").join(name);
    let images = idx::read::<u8>(file("train-images-idx3-ubyte.gz"))?
        .into_dimensionality::<Ix3>()?
        .insert_axis(Axis(1))
        .mapv(|pixel| f32::from(pixel) / 255.0);
    let examples: Vec<_> =
        images.outer_iter().zip(idx::read::<usize>(file("train-labels-idx1-ubyte.gz"))?).collect();
    if options.workload == Workload::InferLenet {
        return infer(options, &examples, |g, (image, _)| model(g.constant(image)));
    }
    run(options, (tensors, Adam::new(0.001)), &examples, |g, (image, label)| {
        model(g.constant(image)).cross_entropy(*label)
    })
}

/// Each stage is a convolution, given as its outputs, inputs, kernel and padding, with ReLU and 2×2 max pooling.
/// Linear layers with ReLU between them follow, from each of the `widths` to the next.
pub fn race(options: &Options, stages: &[[usize; 4]], widths: &[usize]) -> Result<()> {
    let mut tensors = Tensors::default();
    let stages = stages.iter().map(|&stage| tensors.conv(stage)).collect::<Result<Vec<_>>>()?;
    let layers =
        widths.windows(2).map(|pair| tensors.linear(pair[1], pair[0])).collect::<Result<Vec<_>>>()?;
    classify(options, &tensors, |image| {
        // Pooling first gives the same values, and leaves the ReLU a quarter of the work.
        let features = stages.iter().fold(image, |x, conv| conv.apply(x).max_pool2d(2).relu());
        layers[1..].iter().fold(layers[0].apply(features.flatten()), |x, layer| layer.apply(x.relu()))
    })
}

/// A stem, three depthwise-separable convolutions, and a mean over the image.
pub fn separable(options: &Options) -> Result<()> {
    let (mut tensors, window) = (Tensors::default(), Window::new(3).padding(1));
    let mut convs = vec![Conv2d { conv: window.stride(2).into(), ..tensors.conv([32, 1, 3, 1])? }];
    for (inputs, outputs, stride) in [(32, 64, 1), (64, 128, 2), (128, 128, 1)] {
        convs.push(Conv2d { conv: window.stride(stride).groups(inputs), ..tensors.conv([inputs, 1, 3, 1])? });
        convs.push(tensors.conv([outputs, inputs, 1, 0])?);
    }
    let output = tensors.linear(10, 128)?;
    classify(options, &tensors, |image| {
        output.apply(convs.iter().fold(image, |x, conv| conv.apply(x).relu()).mean([1, 2]))
    })
}

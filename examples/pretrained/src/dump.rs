//! Writes inputs, outputs and the gradients of a loss, which compare.py checks against PyTorch's.

use std::path::Path;

use anyhow::{Context, Result};
use lockgrad::Gradients;
use lockgrad::ndarray::Array4;
use lockgrad::prelude::*;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::bert::Bert;
use crate::resnet::ResNet;

const TEXTS: [&str; 4] = [
    "A warm, funny film.",
    "The café's crème brûlée cost €12.50, which is UNBELIEVABLY steep for 東京!",
    "",
    "Each text is recorded by itself, with no padding, and the engine finds the batches among all of their nodes.",
];

fn save(mut dump: Checkpoint, gradients: &Gradients, folder: &Path, name: &str) -> Result<()> {
    for parameter in gradients.parameters() {
        let gradient = gradients.get::<f32>(&parameter).context("a gradient is missing")?;
        dump = dump.with_array(&format!("gradient.{}", parameter.name()), &gradient)?;
    }
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let path = folder.join(format!("{name}.dump.safetensors"));
    dump.save(&path)?;
    println!("wrote {}", path.display());
    Ok(())
}

/// Without dropout, whose masks no two engines share.
pub fn bert(
    folder: &Path,
    model: &str,
    bert: &Bert,
    head: &Linear,
    tokenize: impl Fn(&str) -> Result<Vec<usize>>,
) -> Result<()> {
    let (tokens, labels) = (TEXTS.into_iter().map(tokenize).collect::<Result<Vec<_>>>()?, vec![1, 0, 0, 1]);
    let mut g = Graph::new();
    let states: Vec<Var> = tokens.iter().map(|tokens| bert.apply(&g, tokens)).collect();
    let scores = head.apply(g.stack(states.iter().map(|states| states.mean(0)), 0));
    let loss = scores.cross_entropy(&labels);
    loss.backward()?;
    let mut dump = Checkpoint::default()
        .with("model", &model.to_owned())?
        .with("texts", &TEXTS.map(String::from))?
        .with("tokens", &tokens)?
        .with("labels", &labels)?
        .with_array("output.states", &g.cat(states, 0).value()?)?
        .with_array("output.scores", &scores.value()?)?
        .with_array("output.loss", &loss.value()?)?;
    for parameter in head.bias.iter().chain([&head.weight]) {
        dump = dump.with_array(parameter.name(), &parameter.value())?;
    }
    save(dump, g.finish(), folder, "bert")
}

/// On random images, once with batch norm's running statistics and once with the batch's own.
pub fn resnet(folder: &Path, model: &str, resnet: &ResNet, seed: u64) -> Result<()> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let images = Array4::<f32>::from_shape_simple_fn((4, 3, 64, 64), || rng.random());
    let labels = vec![1, 0, 0, 1];
    for (name, mut g) in [("resnet-evaluating", Graph::new()), ("resnet-training", Graph::training(seed))] {
        let features = resnet.features(g.constant(&images));
        let scores = resnet.head.apply(features);
        let loss = scores.cross_entropy(&labels);
        loss.backward()?;
        let dump = Checkpoint::default()
            .with("model", &model.to_owned())?
            .with("labels", &labels)?
            .with_array("images", &images)?
            .with_array("output.features", &features.value()?)?
            .with_array("output.scores", &scores.value()?)?
            .with_array("output.loss", &loss.value()?)?;
        save(dump, g.finish(), folder, name)?;
    }
    Ok(())
}

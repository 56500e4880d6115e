//! The memory of a graph: reuse within a step, and bounded caches across steps.

#[path = "../crates/data/tests/common/scarcity.rs"]
mod scarcity;

use lockgrad::ndarray::{Array1, Array4};
use lockgrad::nn::Carry;
use lockgrad::prelude::*;
use lockgrad::{Result, Threads};

/// Returns the largest number of bytes that this thread holds between `step_count` calls of `run_step`.
fn measure_heap(step_count: u32, mut run_step: impl FnMut(f64)) -> i64 {
    let changes =
        (0..step_count).map(|step| allocation_counter::measure(|| run_step(step.into())).bytes_current);
    changes.fold((0, 0), |(total, peak), change| (total + change, peak.max(total + change))).1
}

fn create_training_graph() -> Graph {
    let mut g = Graph::training(1);
    g.set_threads(&Threads::new(1));
    g
}

#[test]
fn batch_norm_network_keeps_two_tensors_per_layer() -> Result<()> {
    const LAYER_COUNT: usize = 12;
    let parameters = &mut Parameters::new(1);
    let create_layer = |index| {
        let conv = Conv2d::new(parameters, &format!("conv{index}"), 8, 8, Window::new(1))?;
        Ok((conv, BatchNorm::for_images(parameters, &format!("norm{index}"), 8)?))
    };
    let layers = (0..LAYER_COUNT).map(create_layer).collect::<Result<Vec<_>>>()?;
    let images = Array4::from_shape_fn((4, 8, 32, 32), |(n, c, y, x)| ((n + c * y + x * x) % 7) as f32);
    let run_step = |reads_first: bool, reuses_memory: bool| -> Result<_> {
        let mut g = create_training_graph();
        if !reuses_memory {
            g.retain_all_values();
        }
        let loss = layers
            .iter()
            .fold(g.constant(&images), |x, (conv, norm)| norm.apply(conv.apply(x)).relu())
            .mean(..);
        if reads_first {
            loss.scalar()?;
        }
        loss.backward()?;
        Ok((g.memory() / (4 * images.len()), g.finish().get::<f32>(&layers[0].0.weight).unwrap()))
    };
    let (tensor_count, expected) = run_step(false, false)?;
    assert!(tensor_count >= 6 * LAYER_COUNT, "{tensor_count}");
    for reads_first in [false, true] {
        let (tensor_count, actual) = run_step(reads_first, true)?;
        assert!(tensor_count <= 2 * LAYER_COUNT + 4, "{tensor_count} with reads_first {reads_first}");
        assert_eq!(actual, expected);
    }
    Ok(())
}

#[test]
fn freed_values_can_be_read_and_differentiated_again() -> Result<()> {
    let (g, input) = (create_training_graph(), Array1::linspace(0.0f32, 1.0, 1 << 17));
    let x = g.variable(&input);
    let hidden = (x + 1.0).dropout(0.5);
    let loss = ((hidden + 1.0) * 2.0).exp().sum(..);
    loss.backward()?;
    let gradient = x.grad()?;
    loss.backward()?;
    assert_eq!(x.grad()?, &gradient * 2.0);
    for ((&value, &x), &gradient) in hidden.elements()?.iter().zip(&input).zip(&gradient) {
        assert_eq!(value, if gradient == 0.0 { 0.0 } else { 2.0 * (x + 1.0) });
    }
    Ok(())
}

#[test]
fn reads_inside_a_loss_closure_free_nothing() -> Result<()> {
    let weight = Parameters::new(1).add("weight", &[1 << 18], Init::Constant(1.0))?;
    let (input, mut trainer) = (Array1::<f32>::ones(1 << 18), Trainer::new(Sgd::new(0.1)).with_threads(1));
    trainer.try_step(&[()], |g, ()| {
        let hidden = g.constant(&input) + g.parameter(&weight);
        let loss = (-hidden).sum(..);
        loss.scalar()?;
        let batches = g.batches();
        hidden.value()?;
        assert_eq!(g.batches(), batches, "the second read needs no pass");
        Ok(loss)
    })?;
    Ok(())
}

#[test]
fn packed_copies_of_computed_weights_are_evicted() -> Result<()> {
    let weight = Parameters::new(1).add("weight", &[256, 256], Init::for_width(256))?;
    let mut trainer = Trainer::new(Sgd::new(0.01)).with_threads(1);
    let examples = Array1::linspace(0.0f32, 1.0, 32).to_vec();
    let peak_bytes = measure_heap(200, |step| {
        let outcome = trainer.step(&examples, |g, &x| {
            let scaled = g.parameter(&weight) * (1.0 - step * 1e-4);
            (0..3).fold(g.constant(&[x; 256]), |state, _| state.linear(scaled, None)).mean(..)
        });
        outcome.unwrap();
    });
    assert!(peak_bytes < 56 << 20, "{peak_bytes}");
    Ok(())
}

#[test]
fn signature_table_is_bounded() {
    let mut g = create_training_graph();
    let weight = Parameter::new("weight", &[1.0f32; 4]).unwrap();
    let peak_bytes = measure_heap(30_000, |step| {
        g.clear();
        (g.parameter(&weight) * step).dropout(step * 1e-5).sum(..).backward().unwrap();
    });
    assert!(peak_bytes < 64 << 20, "{peak_bytes}");
}

struct Classifier {
    words: Embedding,
    output: Linear,
}

impl Classifier {
    fn record_loss<'g>(&self, g: &'g Graph, tokens: &[usize]) -> Var<'g> {
        assert_eq!(g.node_count(), 0, "the scores of one example fill a tape");
        self.output.apply(self.words.lookup(g, tokens)).cross_entropy(tokens)
    }
}

#[test]
fn every_step_and_prediction_ends_a_full_tape() -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let words = Embedding::new(parameters, "words", 200, 4)?;
    let model = Classifier { words, output: Linear::new(parameters, "output", 4, 10_000)? };
    let examples = Vec::from_iter((0..3).map(|first| Vec::from_iter(first..first + 128)));
    let mut trainer = Trainer::new(Sgd::new(0.0)).with_threads(1);
    let carries = &mut vec![Carry::default(); examples.len()];
    let read_loss =
        async |g: &Graph, tokens: &Vec<usize>| Ok(model.record_loss(g, tokens).read().await?.sum());
    let losses = [
        trainer.mean(&examples, |g, tokens| model.record_loss(g, tokens))?,
        f64::from(trainer.predict_async(&examples, read_loss)?.iter().sum::<f32>()) / 3.0,
        trainer.step_async(&examples, async |g, tokens| Ok(model.record_loss(g, tokens)))?,
        trainer.step_carrying(&examples, carries, |g, tokens, _| model.record_loss(g, tokens))?,
    ];
    let expected = trainer.step(&examples, |g, tokens| model.record_loss(g, tokens))?;
    assert!(losses.iter().all(|loss| (loss - expected).abs() < 1e-5), "{losses:?}, expected {expected}");
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn step_that_runs_out_of_memory_changes_no_parameter() {
    scarcity::with_little_memory(|| {
        let mut parameters = Parameters::new(1);
        let scale = parameters.add("scale", &[1], Init::Constant(1.0)).unwrap();
        let table = Embedding::with_init(&mut parameters, "table", 50_000, 64, Init::Constant(1.0)).unwrap();
        let mut trainer = Trainer::new(Adam::new(0.1)).with_threads(1);
        let mut take_step =
            || trainer.step(&[0usize], |g, &row| (g.parameter(&scale) * table.lookup(g, row)).sum(..));
        take_step().unwrap();
        // While a checkpoint shares the values, an update has to copy them.
        let (_checkpoint, expected) = (Checkpoint::of(&parameters).unwrap(), scale.value()[0]);
        let errors = scarcity::errors_until_it_fits(|| {
            take_step().inspect_err(|_| assert_eq!(scale.value()[0], expected))
        });
        assert!(errors.iter().any(|error| error.op() == "update"), "{errors:?}");
    });
}

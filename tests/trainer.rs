//! A training step does what the program asks for, or returns an error that says what to write instead.

use std::hint::black_box;
use std::sync::Barrier;

use lockgrad::ndarray::{ArrayD, array};
use lockgrad::prelude::*;
use lockgrad::{Fault, Mode, Precision, Result, Settings};

#[track_caller]
fn assert_argument_error<T: std::fmt::Debug>(outcome: Result<T>, expected: &str) {
    let error = outcome.expect_err(expected);
    assert!(matches!(error.fault(), Fault::Argument(message) if message.contains(expected)), "{error}");
    assert_eq!(error.location().file(), file!(), "{error}");
}

fn make_weight(len: usize) -> Result<Parameter> {
    Parameters::new(1).add("weight", &[len], Init::Constant(0.0))
}

#[test]
fn buffer_is_never_trained() -> Result<()> {
    let (mut parameters, weight) = (Parameters::new(1), make_weight(1)?);
    let buffer = parameters.add_buffer("buffer", &[1], Init::Constant(2.0))?;
    parameters.set_frozen("", false)?;
    let captured = buffer.clone();
    let block = Block::new("scale", move |[x]| [x * x.graph().parameter(&captured)]);
    let mut trainer = Trainer::new(Sgd { weight_decay: 0.5, ..Sgd::new(1.0) });
    trainer.step(&[()], |g, ()| block.call([g.parameter(&weight)])[0] + g.parameter(&buffer))?;
    assert_eq!([buffer.value()[0], weight.value()[0]], [2.0, -2.0]);
    Ok(())
}

#[test]
fn step_without_gradients_is_an_error() -> Result<()> {
    let (weight, mut trainer, expected) =
        (make_weight(1)?, Trainer::new(Adam::new(0.1)), "no trainable parameter");
    assert_argument_error(trainer.step(&[()], |g, ()| g.parameter(&weight).detach()), expected);
    assert_argument_error(trainer.step_batch(&[()], |g, _| g.variable(&[1.0])), expected);
    let mut g = Graph::new();
    g.parameter(&weight).scalar()?;
    assert_argument_error(trainer.optimizer.step(g.finish()), expected);
    weight.set_frozen(true);
    assert_argument_error(trainer.step(&[()], |g, ()| g.parameter(&weight)), expected);
    assert_eq!(trainer.steps(), 0);

    // One example that reaches a parameter is enough, and so is an empty lookup.
    weight.set_frozen(false);
    let mut trainer = trainer.with_micro_batch(1);
    trainer.step(
        &[false, true, false],
        |g, &is_used| if is_used { g.parameter(&weight) } else { g.scalar(0.0) },
    )?;
    let bag = lockgrad::nn::EmbeddingBag::new(&mut Parameters::new(1), "bag", 3, 2, Pooling::Mean)?;
    trainer.step(&[()], |g, ()| bag.lookup(g, &[]).cross_entropy(0))?;
    assert_eq!(trainer.steps(), 2);
    Ok(())
}

#[test]
fn passes_inside_the_loss_do_not_change_the_step() -> Result<()> {
    for (micro_batch, thread_count) in [(8, 1), (1, 1), (3, 1), (1, 2)] {
        for (runs_backward, runs_zero_grad) in [(true, true), (true, false), (false, true)] {
            let weights = [make_weight(1)?, make_weight(1)?];
            let mut trainer =
                Trainer::new(Sgd::new(1.0)).with_micro_batch(micro_batch).with_threads(thread_count);
            // The second weight first appears on a later tape.
            trainer.try_step(&[0, 0, 0, 0, 0, 0, 1, 1], |g, &index| {
                let weight = g.parameter(&weights[index]);
                if runs_backward {
                    (weight * 100.0).backward()?;
                }
                if runs_zero_grad {
                    assert_eq!(weight.grad()?[0], if runs_backward { 100.0 } else { 0.0 });
                    g.zero_grad();
                }
                Ok(weight * 4.0)
            })?;
            assert_eq!(weights.map(|weight| weight.value()[0]), [-3.0, -1.0]);
        }
    }
    Ok(())
}

#[test]
fn settings_keep_training_mode() -> Result<()> {
    let settings = Settings { precision: Precision::F64, ..Settings::default() };
    let trainer = Trainer::new(Sgd::new(0.0)).with_seed(7).with_settings(settings);
    assert_eq!(
        (trainer.settings().mode, trainer.settings().precision),
        (Mode::Train { seed: 7 }, Precision::F64)
    );
    let (weight, mut trainer) =
        (make_weight(1)?, trainer.with_settings(Settings { mode: Mode::Train { seed: 8 }, ..settings }));
    assert_eq!(trainer.settings().mode, Mode::Train { seed: 8 });
    assert_eq!(trainer.step(&[()], |g, ()| (g.parameter(&weight) + 1.0).dropout(1.0))?, 0.0);
    let mut trainer = trainer.with_mode(Mode::Evaluate);
    assert_eq!(trainer.step(&[()], |g, ()| (g.parameter(&weight) + 1.0).dropout(1.0))?, 1.0);
    Ok(())
}

#[test]
fn step_batch_rejects_a_batch_above_the_micro_batch() -> Result<()> {
    let (weight, mut trainer) = (make_weight(1)?, Trainer::new(Sgd::new(1.0)).with_micro_batch(2));
    assert_argument_error(trainer.step_batch(&[(); 3], |g, _| g.parameter(&weight)), "with_micro_batch(2)");
    trainer.step_batch(&[(); 2], |g, _| g.parameter(&weight))?;
    assert_eq!(weight.value()[0], -1.0);
    Ok(())
}

#[test]
fn empty_parameter_group_is_an_error() -> Result<()> {
    let mut parameters = Parameters::new(1);
    let weight = parameters.add("body.weight", &[1], Init::Constant(0.0))?;
    let optimizer = Optimizer::new(Sgd::new(1.0)).with_group(parameters.under("bod"), Sgd::new(0.1));
    assert_argument_error(
        Trainer::new(optimizer).step(&[()], |g, ()| g.parameter(&weight)),
        "has no parameters",
    );
    assert_eq!(weight.value()[0], 0.0);
    Ok(())
}

type Model = fn(&Graph, &Parameter) -> Result<()>;

fn draw_mask(g: &Graph) -> Var<'_> {
    g.constant(&[1.0; 64]).dropout(0.5)
}

/// Takes a step for each of `seeds` on a new graph, and returns the gradients.
fn train_on_new_graphs(seeds: &[u64], model: Model) -> Result<Vec<ArrayD<f32>>> {
    let (weight, mut optimizer, mut gradients) =
        (make_weight(64)?, Optimizer::new(Sgd::new(1.0)), Vec::new());
    for &seed in seeds {
        let mut g = Graph::training(seed);
        model(&g, &weight)?;
        gradients.extend(g.finish().get(&weight));
        optimizer.step(g.finish())?;
    }
    Ok(gradients)
}

#[test]
fn new_graph_in_each_step_draws_new_masks_reproducibly() -> Result<()> {
    let models: [Model; 4] = [
        |g, weight| g.parameter(weight).dropout(0.5).sum(..).backward(),
        |g, weight| draw_mask(g).pdot(g.parameter(weight)).backward(),
        |g, weight| {
            Block::new("dropout", |[x]| [x.dropout(0.5)]).call([g.parameter(weight)])[0].sum(..).backward()
        },
        |g, weight| {
            let block = Block::new("dropout", |[x]| [x.dropout(0.5)]).recomputed();
            block.call([g.parameter(weight)])[0].sum(..).backward()
        },
    ];
    let masks = train_on_new_graphs(&[1; 6], models[0])?;
    assert!((0..6).all(|step| !masks[..step].contains(&masks[step])));
    assert_eq!(masks[0], draw_mask(&Graph::training(1)).value()?);
    for model in models {
        assert_eq!(train_on_new_graphs(&[1; 6], model)?, masks);
    }
    assert_eq!(train_on_new_graphs(&[1, 2], models[0])?[1], draw_mask(&Graph::training(2)).value()?);
    Ok(())
}

#[test]
fn explicit_step_number_decides_the_masks() -> Result<()> {
    let masks = train_on_new_graphs(&[1; 2], |g, weight| {
        g.begin_batch(0);
        draw_mask(g).pdot(g.parameter(weight)).backward()
    })?;
    assert_eq!(masks, vec![draw_mask(&Graph::training(1)).value()?; 2]);
    Ok(())
}

#[test]
fn repeated_masks_that_precede_every_parameter_are_an_error() {
    let outcome = train_on_new_graphs(&[1; 2], |g, weight| {
        let mask = draw_mask(g);
        mask.value()?;
        mask.pdot(g.parameter(weight)).backward()
    });
    assert_argument_error(outcome, "g.begin_batch(optimizer.steps())");
}

/// Recurses until the stack has grown by `byte_count` from the address `start`.
fn consume_stack(start: usize, byte_count: usize) {
    let frame = black_box([0u8; 4096]);
    if start.abs_diff(frame.as_ptr().addr()) < byte_count {
        consume_stack(start, byte_count);
    }
    black_box(&frame);
}

#[test]
fn workers_have_the_stack_of_a_main_thread_or_of_the_caller() -> Result<()> {
    let sizes = [(2 << 20, 7 << 20), (32 << 20, 30 << 20)];
    for (caller_size, byte_count) in &sizes[..if cfg!(target_os = "linux") { 2 } else { 1 }] {
        let (weight, barrier) = (Parameter::new("weight", &array![0.0f32])?, Barrier::new(2));
        // The barrier forces the second example onto the worker.
        let train = || {
            Trainer::new(Sgd::new(1.0)).with_threads(2).step(&[0, *byte_count], |g, &byte_count| {
                barrier.wait();
                consume_stack((&raw const byte_count).addr(), byte_count);
                g.parameter(&weight)
            })
        };
        let caller = std::thread::Builder::new().stack_size(*caller_size);
        std::thread::scope(|scope| caller.spawn_scoped(scope, train).unwrap().join().unwrap())?;
        assert_eq!(weight.value()[0], -1.0);
    }
    Ok(())
}

//! The training loop, stopping and resuming it, freezing, accumulation, and steps that fail.

#[path = "support/classifier.rs"]
mod classifier;

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use approx::assert_relative_eq;
use classifier::{Classifier, examples};
use lockgrad::Fault;
use lockgrad::ndarray::array;
use lockgrad::nn::{Epoch, History, OneCycle, Sampling, sinusoids};
use lockgrad::prelude::*;
use tempfile::tempdir;

/// The bytes of a checkpoint with all of a trainer's state.
fn state(trainer: &Trainer, parameters: &Parameters) -> Result<Vec<u8>> {
    let folder = tempdir()?;
    Checkpoint::default().with_trainer(trainer, parameters)?.save(folder.path().join("state"))?;
    Ok(fs::read(folder.path().join("state"))?)
}

/// A run in three batches an epoch, whose second epoch is its best. It fails before step number `stop`. A resume may
/// use another `seed`, which shows that the weights and the dropout seed come from the file.
fn run(optimizer: Optimizer, fit: Fit, seed: u64, stop: u64) -> Result<(History, Vec<u8>)> {
    let (model, examples) = (Classifier::new(seed)?, examples());
    let mut trainer = Trainer::new(optimizer).with_threads(2).with_seed(seed);
    let mut history = fit
        .quiet()
        .ignore_fingerprint()
        .validate(|trainer| {
            trainer.optimizer.rate_factor *= 0.9;
            let loss = trainer.mean(&examples, |g, example| model.loss(g, example))?;
            Ok([("distance", trainer.steps().abs_diff(6) as f64), ("loss", loss), ("nothing", f64::INFINITY)])
        })
        .stop_early(Best::Lowest, 2)
        .run_steps(&mut trainer, &model.parameters, &examples, |trainer, batch| {
            ensure!(trainer.steps() < stop, "stopped");
            Ok(trainer.step(batch, |g, example| model.loss(g, example))?)
        })?;
    history.epochs.iter_mut().for_each(|epoch| epoch.seconds = 0.0);
    Ok((history, state(&trainer, &model.parameters)?))
}

#[test]
fn stopping_and_resuming_gives_the_same_bits() -> Result<()> {
    let optimizers: [fn() -> Optimizer; 3] = [
        || Optimizer::new(Adam::new(0.05)).with_schedule(OneCycle::new(20).into()).with_clipping(0.5),
        || Optimizer::new(AdamW::new(0.05).used_rows_only()).with_schedule(Schedule::decay(20)),
        || Optimizer::new(Sdlm { sampling: Sampling { size: 6, every: 15 }, ..Sdlm::new(0.01) }),
    ];
    for optimizer in optimizers {
        let whole = run(optimizer(), Fit::new(9, 4), 1, u64::MAX)?;
        assert_eq!((whole.0.epochs.len(), whole.0.best), (4, Some(1)));
        // The first stops after every step. The second saves only between epochs, and so repeats some steps.
        for (every, stops) in [(1, &Vec::from_iter(0..12)), (1000, &vec![2, 4, 11])] {
            let folder = tempdir()?;
            let fit = || {
                Fit::new(9, 4).checkpoint(folder.path().join("run"), Checkpoint::default()).save_every(every)
            };
            for (seed, &stop) in (1..).zip(stops) {
                assert_eq!(run(optimizer(), fit(), seed, stop).unwrap_err().to_string(), "stopped");
            }
            assert!(run(optimizer(), fit(), 20, u64::MAX)? == whole, "saving every {every}");
            assert!(run(optimizer(), fit(), 21, 0)? == whole, "a finished run takes no step");
        }
    }
    Ok(())
}

#[test]
fn a_run_ends_with_its_best_weights_and_a_longer_one_goes_on_from_its_last() -> Result<()> {
    let (folder, adam) = (tempdir()?, || Optimizer::new(Adam::new(0.05)));
    let fit = |epochs, name| Fit::new(epochs, 4).checkpoint(folder.path().join(name), Checkpoint::default());
    let weights = |name| -> Result<_> {
        let model = Classifier::new(0)?;
        Checkpoint::open(folder.path().join(name))?.load(&model.parameters)?;
        Ok(model.values())
    };
    run(adam(), fit(2, "short"), 1, u64::MAX)?;
    run(adam(), fit(3, "long"), 1, u64::MAX)?;
    assert_eq!(weights("long")?, weights("short")?);
    assert!(run(adam(), fit(4, "long"), 2, u64::MAX)? == run(adam(), Fit::new(4, 4), 1, u64::MAX)?);
    assert_eq!(weights("long")?, weights("short")?);
    Ok(())
}

#[test]
fn an_epoch_has_each_example_once_and_the_mean_of_their_losses() -> Result<()> {
    let (examples, mut seen) = (Vec::from_iter(0..7), Vec::new());
    let mut scores = [f64::NAN, 0.5, 0.7, 0.7, f64::NAN, 0.6, 0.9].into_iter();
    let fit = Fit::new(9, 3)
        .quiet()
        .validate(|_| Ok([("score", scores.next().unwrap())]))
        .stop_early(Best::Highest, 3);
    assert_eq!(fit.steps(7), 27);
    let history =
        fit.run_steps(&mut Trainer::new(Sgd::new(0.1)), &Parameters::new(1), &examples, |_, batch| {
            seen.extend(batch.iter().map(|&&example| example));
            anyhow::Ok(batch.iter().map(|&&example| f64::from(example)).sum::<f64>() / batch.len() as f64)
        })?;
    assert_eq!((history.epochs.len(), history.best), (6, Some(2)));
    assert_ne!(seen[..7], seen[7..14]);
    for (epoch, seen) in history.epochs.iter().zip(seen.chunks_mut(7)) {
        seen.sort();
        assert_eq!(seen, examples);
        assert_relative_eq!(epoch.loss, 3.0, epsilon = 1e-12);
    }
    Ok(())
}

/// A checkpoint stores only the seed, the epoch and the position, so another order would change a resumed epoch.
#[test]
fn shuffle_order_is_stable() -> Result<()> {
    let mut order = Vec::new();
    let (fit, examples) = (Fit::new(2, 4).seed(7).quiet(), Vec::from_iter(0..10));
    fit.run_steps(&mut Trainer::new(Sgd::new(0.1)), &Parameters::new(1), &examples, |_, batch| {
        order.extend(batch.iter().map(|&&example| example));
        anyhow::Ok(0.0)
    })?;
    assert_eq!(order, [9, 1, 3, 0, 8, 5, 4, 6, 7, 2, 8, 2, 3, 9, 7, 0, 5, 6, 4, 1]);
    // Long sequences take another path through `rand`.
    let examples = Vec::from_iter(0..100_000);
    assert_eq!(Shuffler::new(7).next_batch(&examples, 4), Some(vec![&72826, &76195, &80498, &81551]));
    Ok(())
}

#[test]
fn a_short_last_batch_is_left_out_when_asked() -> Result<()> {
    let (fit, mut sizes) = (Fit::new(2, 3).quiet().drop_last(), Vec::new());
    assert_eq!((fit.steps(7), fit.steps(6)), (4, 4));
    let history =
        fit.run_steps(&mut Trainer::new(Sgd::new(0.1)), &Parameters::new(1), &[(); 7], |_, batch| {
            sizes.push(batch.len());
            anyhow::Ok(2.0)
        })?;
    assert_eq!((sizes, history.epochs[1].loss), (vec![3; 4], 2.0));
    Ok(())
}

#[test]
fn a_run_that_cannot_be_right_is_refused_and_its_file_is_left_alone() -> Result<()> {
    let (model, examples, folder) = (Classifier::new(1)?, examples(), tempdir()?);
    let start = |fit: Fit, len| {
        fit.quiet().run(&mut Trainer::new(Sgd::new(0.1)), &model.parameters, &examples[..len], |g, e| {
            model.loss(g, e)
        })
    };
    let (path, plain, nowhere) =
        (folder.path().join("run"), folder.path().join("plain"), folder.path().join("no/file"));
    let extras = |words: [&str; 2]| {
        Checkpoint::default().with("words", &Vocabulary::from_iter(words))?.with_array("table", &[1.0f32])
    };
    let saved = |fit: Fit<'static>| fit.checkpoint(&path, extras(["a", "b"]).unwrap());
    start(saved(Fit::new(1, 4)), 11)?;
    Checkpoint::of(&model.parameters)?.save(&plain)?;
    let before = (fs::read(&path)?, fs::read(&plain)?);
    let scores =
        |names: &'static [&str]| Fit::new(2, 4).validate(move |_| Ok(names.iter().map(|&name| (name, 1.0))));
    let wrong = [
        (saved(Fit::new(2, 4)), 10, "examples: 10"),
        (saved(Fit::new(2, 5)), 11, "batch: 5"),
        (saved(Fit::new(2, 4).seed(3)), 11, "seed: 3"),
        (saved(scores(&["a"]).stop_early(Best::Lowest, 1)), 11, "Lowest"),
        (Fit::new(2, 4).checkpoint(&path, extras(["b", "a"])?), 11, "\"words\" differs"),
        (Fit::new(2, 4).checkpoint(&plain, Checkpoint::default()), 11, "no run to resume"),
        (Fit::new(2, 4).checkpoint(&nowhere, Checkpoint::default()), 11, "no/file"),
        (Fit::new(2, 4).log(&nowhere), 11, "no/file"),
        (Fit::new(2, 4).plot(&nowhere), 11, "no/file"),
        (saved(Fit::new(2, 4).log(&path)), 11, "two outputs"),
        (saved(Fit::new(2, 4).drop_last()), 11, "drops_last: true"),
        (Fit::new(2, 4).drop_last(), 3, "leaves no batch"),
        (Fit::new(2, 4), 0, "no examples"),
        (Fit::new(2, 0), 11, "at least one example"),
        (Fit::new(2, 4).save_every(1), 11, "needs a checkpoint"),
        (saved(Fit::new(2, 4)).save_every(0), 11, "at least one step"),
        (Fit::new(2, 4).stop_early(Best::Lowest, 1), 11, "needs a score"),
        (scores(&[]).stop_early(Best::Lowest, 1), 11, "needs a score"),
        (scores(&["a", "b", "a"]), 11, "two scores"),
    ];
    for (fit, len, words) in wrong {
        let error = start(fit, len).unwrap_err();
        assert!(error.to_string().contains(words) && error.location().file() == file!(), "{words}: {error}");
    }
    assert!((fs::read(&path)?, fs::read(&plain)?) == before);
    assert_eq!(start(saved(Fit::new(2, 4)), 11)?.epochs.len(), 2);

    model.parameters.get("output.bias").unwrap().set(&[f32::NAN; 3])?;
    let error = start(Fit::new(1, 4), 11).unwrap_err();
    assert!(
        matches!(error.fault(), Fault::NonFiniteLoss(_)) && error.location().file() == file!(),
        "{error}"
    );
    Ok(())
}

#[test]
fn a_run_does_not_pass_over_a_bad_loss_or_weights_that_it_cannot_bring_back() -> Result<()> {
    let (model, examples, none) = (Classifier::new(1)?, examples(), Parameters::new(1));
    let (fit, trainer) = (|epochs| Fit::new(epochs, 4).quiet(), &mut Trainer::new(Sgd::new(0.1)));
    let outcome: lockgrad::Result<_> = fit(1).run_steps(trainer, &none, &examples, |_, _| Ok(f64::INFINITY));
    assert_eq!(*outcome.unwrap_err().fault(), Fault::NonFiniteLoss(f64::INFINITY));

    assert_eq!(fit(0).run(trainer, &none, &examples, |g, e| model.loss(g, e))?, History::default());
    let stopping = fit(2).validate(|_| Ok([("score", 1.0)])).stop_early(Best::Highest, 1);
    let error = stopping.run(trainer, &none, &examples, |g, e| model.loss(g, e)).unwrap_err();
    assert!(
        error.to_string().contains("not among the parameters") && error.location().file() == file!(),
        "{error}"
    );
    Ok(())
}

#[test]
fn the_log_and_the_picture_keep_names_as_text() -> Result<()> {
    let names = ["loss", "=1+1", "F1, \"exact\"\nspans", "<b>P</b> & R\u{1}"];
    let epoch = |number: u8| {
        let x = f64::from(number);
        let scores = names.map(String::from).into_iter().zip([2.0 / x, 1.0, x * x, f64::NAN]).collect();
        Epoch { loss: 1e-7 / x, rate: 0.5, seconds: x, scores }
    };
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let (log, plot) = (folder.join("history.csv"), folder.join("history.svg"));
    let history = History { epochs: (1..=4).map(epoch).collect(), best: Some(2) };
    history.write_csv(&log)?;
    history.write_plot(&plot)?;
    let start = "epoch,seconds,rate,training loss,loss,'=1+1,\"F1, \"\"exact\"\"\nspans\",<b>P</b> & R\u{1}\n\
                 1,1.000,0.5,0.0000001,2,1,1,NaN\n2,2.000,0.5,0.00000005,1,1,4,NaN\n";
    assert_eq!(fs::read_to_string(&log)?[..start.len()], *start);
    let svg = fs::read_to_string(&plot)?;
    assert!(svg.contains("&lt;b&gt;P&lt;/b&gt; &amp; R") && !svg.contains(['\u{1}']) && !svg.contains("NaN"));
    assert!(svg.contains("6.00e-8"), "a small loss has labels other than 0");

    let folder = tempdir()?;
    let (log, plot) = (folder.path().join("log"), folder.path().join("plot"));
    run(Sgd::new(0.1).into(), Fit::new(3, 4).log(&log).plot(&plot), 1, 7).unwrap_err();
    assert_eq!(fs::read_to_string(log)?.lines().count(), 3, "a run that fails leaves its finished epochs");
    assert!(fs::read_to_string(plot)?.contains("distance"));
    Ok(())
}

#[test]
fn log_escapes_formulas_after_any_separator() -> Result<()> {
    let cases = [
        ("a;=1+1;", "a;'=1+1;"),
        ("a\t@b|+c", "a\t'@b|'+c"),
        ("a; -1", "a;' -1"),
        ("a\n=1,=2", "\"a\n'=1,'=2\""),
        ("a;\"=1", "\"a;'\"\"=1\""),
        ("top-1; f1=x", "top-1; f1=x"),
    ];
    let file = tempfile::NamedTempFile::new()?;
    for (name, expected) in cases {
        let epoch = Epoch { scores: vec![(name.into(), 0.5)], ..Epoch::default() };
        History { epochs: vec![epoch], best: None }.write_csv(file.path())?;
        let expected = format!("epoch,seconds,rate,training loss,{expected}\n1,0.000,0,0,0.5\n");
        assert_eq!(fs::read_to_string(file.path())?, expected);
    }
    Ok(())
}

#[test]
fn terminal_output_escapes_control_characters() -> Result<()> {
    if std::env::var_os("LOCKGRAD_TEST_PRINTS").is_some() {
        let fit = Fit::new(1, 1).validate(|_| Ok([("Cohen's κ\x1b[2J\r\n\u{9b}\u{202e}", 0.5)]));
        fit.run_steps(&mut Trainer::new(Sgd::new(0.1)), &Parameters::new(1), &[()], |_, _| anyhow::Ok(0.0))?;
        return Ok(());
    }
    let output = std::process::Command::new(std::env::current_exe()?)
        .args(["--nocapture", "terminal_output_escapes_control_characters"])
        .env("LOCKGRAD_TEST_PRINTS", "1")
        .output()?;
    let stdout = String::from_utf8(output.stdout)?;
    assert!(stdout.contains(r"Cohen's κ\u{1b}[2J\r\n\u{9b}\u{202e} 0.5000"), "{stdout:?}");
    Ok(())
}

#[test]
fn a_frozen_parameter_rests_until_it_is_thawed() -> Result<()> {
    let train = |in_block: bool| -> Result<_> {
        let mut parameters = Parameters::new(1);
        let (body, head) =
            (Linear::new(&mut parameters, "body", 2, 3)?, Linear::new(&mut parameters, "body2", 3, 2)?);
        let captured = body.clone();
        let block = Block::new("body", move |[x]| [captured.apply(x).tanh()]);
        // Momentum and decay would move a weight whose gradient was merely zero.
        let (mut trainer, mut trail) = (Trainer::new(AdamW::new(0.1)).with_threads(2), Vec::new());
        for is_frozen in [true, false, true, true, false] {
            parameters.set_frozen("body", is_frozen)?;
            let before = [body.weight.value(), head.weight.value()];
            trainer.step(&[0.5, -1.0, 2.0], |g, &x| {
                let x = g.constant(&[x, 1.0]);
                head.apply(if in_block { block.call([x])[0] } else { body.apply(x).tanh() }).cross_entropy(0)
            })?;
            assert_eq!(
                [body.weight.value() == before[0], head.weight.value() == before[1]],
                [is_frozen, false]
            );
            assert_eq!(parameters.elements(), if is_frozen { 8 } else { 17 });
            trail.extend(parameters.iter().map(Parameter::value));
        }
        let error = parameters.set_frozen("bod", true).unwrap_err();
        assert_eq!(*error.fault(), Fault::Argument("no parameter is under \"bod\"".into()));
        Ok(trail)
    };
    train(true)?
        .iter()
        .zip(&train(false)?)
        .for_each(|(got, want)| assert_relative_eq!(got, want, epsilon = 1e-5));
    Ok(())
}

#[test]
fn accumulated_gradients_equal_those_of_the_whole_batch() -> Result<()> {
    let optimizers: [fn() -> Optimizer; 2] = [
        || Optimizer::new(Sgd { momentum: 0.9, ..Sgd::new(0.5) }).with_clipping(0.1),
        || Sdlm::new(0.01).into(),
    ];
    for optimizer in optimizers {
        let (examples, [whole, micro, by_hand]) =
            (examples(), [1; 3].map(|seed| Classifier::new(seed).unwrap()));
        let mut trainers =
            [usize::MAX, 2].map(|size| Trainer::new(optimizer()).with_threads(2).with_micro_batch(size));
        let (mut g, mut optimizer) = (Graph::training(0), optimizer());
        for step in 0..3 {
            let loss = trainers[0].step(&examples, |g, example| whole.loss(g, example))?;
            assert_relative_eq!(
                trainers[1].step(&examples, |g, example| micro.loss(g, example))?,
                loss,
                epsilon = 1e-5
            );
            for (number, example) in (0..).zip(&examples) {
                g.begin_example(step, number);
                let loss = by_hand.loss(&g, example) / examples.len() as f64;
                loss.backward()?;
                if optimizer.wants_curvature() {
                    loss.backward_curvature()?;
                }
                g.finish();
            }
            optimizer.step_graph(&mut g, examples.len(), &lockgrad::Threads::new(1))?;
        }
        for model in [micro, by_hand] {
            model
                .values()
                .iter()
                .zip(&whole.values())
                .for_each(|(got, want)| assert_relative_eq!(got, want, epsilon = 1e-5));
        }
    }
    Ok(())
}

#[test]
fn unused_rows_rest_only_when_asked_to() -> Result<()> {
    let sgd = Sgd { momentum: 0.5, ..Sgd::new(1.0) };
    // Row 0 has a gradient of 1 in the first and the third step, and row 1 in the second.
    for (method, want) in [(sgd, [-2.75, -1.5, 0.0]), (sgd.used_rows_only(), [-2.5, -1.0, 0.0])] {
        let table = Embedding::with_init(&mut Parameters::new(1), "table", 3, 1, Init::Constant(0.0))?;
        let mut trainer = Trainer::new(method);
        for row in [0, 1, 0] {
            trainer.step(&[row], |g, &row| table.lookup(g, row))?;
        }
        assert_eq!(table.weight.value().as_slice(), Some(&want[..]));
    }
    Ok(())
}

#[test]
fn a_gradient_that_is_not_finite_changes_nothing() -> Result<()> {
    let optimizers: [fn() -> Optimizer; 3] = [
        || Adam::new(0.1).into(),
        || Optimizer::new(Adam::new(0.1)).with_clipping(1.0),
        || Sdlm::new(0.01).into(),
    ];
    for optimizer in optimizers {
        let train = |flaws: &[bool]| -> Result<_> {
            let (parameters, mut trainer) = (&mut Parameters::new(1), Trainer::new(optimizer()));
            let (layer, norm) =
                (Linear::new(parameters, "layer", 2, 3)?, BatchNorm::for_vectors(parameters, "norm", 3)?);
            for &is_flawed in flaws {
                let before = state(&trainer, parameters)?;
                let outcome = trainer.step_batch(&[(); 4], |g, _| {
                    let loss =
                        norm.apply(layer.apply(g.constant(&sinusoids(4, 2)))).cross_entropy([0, 1, 2, 0]);
                    // The root of 0 is 0, and its slope is infinite.
                    let weight = g.parameter(&norm.weight);
                    if is_flawed { loss + (weight - weight.detach()).sqrt().sum(..) } else { loss }
                });
                let fault = outcome.err().map(|error| error.fault().clone());
                assert_eq!(fault, is_flawed.then(|| Fault::NonFiniteGradient("norm.weight".into())));
                assert_eq!(state(&trainer, parameters)? == before, is_flawed);
            }
            state(&trainer, parameters)
        };
        assert!(train(&[true, false, true, false])? == train(&[false, false])?);
    }
    Ok(())
}

#[test]
fn a_gradient_whose_square_overflows_spoils_no_weight() -> Result<()> {
    use lockgrad::nn::{Adadelta, Adagrad, RmsProp};
    let optimizers: [Optimizer; 5] = [
        Adam::new(0.1).into(),
        AdamW::new(0.1).into(),
        Adagrad::new(0.1).into(),
        Adadelta::new(0.1).into(),
        RmsProp::new(0.1).into(),
    ];
    for optimizer in optimizers {
        let (weight, mut trainer) = (Parameter::new("weight", &array![1.0f32])?, Trainer::new(optimizer));
        let mut take_step = |factor| trainer.step(&[factor], |g, &factor| g.parameter(&weight) * factor);
        let error = take_step(1e30).unwrap_err();
        assert!(error.to_string().contains("the update would overflow"), "{error}");
        assert_eq!(weight.value()[0], 1.0);
        take_step(1.0)?;
        assert!((0.0..1.0).contains(&weight.value()[0]), "{trainer:?}");
    }
    Ok(())
}

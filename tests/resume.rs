//! `Fit` resumes only the run that wrote the checkpoint, and keeps the best weights when a run fails.

use std::fmt::Debug;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use lockgrad::nn::{Adadelta, Adagrad, OneCycle, RmsProp};
use lockgrad::prelude::*;
use tempfile::tempdir;

/// A run that fits a line, with dropout.
#[derive(Clone, Copy)]
struct Trial {
    slope: f32,
    model_seed: u64,
    dropout_seed: u64,
    make_optimizer: fn(&Parameters, u64) -> Optimizer,
    epoch_count: usize,
    thread_count: usize,
    failing_step: u64,
}

const TRIAL: Trial = Trial {
    slope: 2.0,
    model_seed: 1,
    dropout_seed: 1,
    make_optimizer: |_, step_count| make_optimizer(Sgd::new(0.1), step_count),
    epoch_count: 3,
    thread_count: 1,
    failing_step: u64::MAX,
};

fn make_optimizer(method: Sgd, step_count: u64) -> Optimizer {
    Optimizer::new(method).with_schedule(Schedule::decay(step_count))
}

impl Trial {
    fn run(self, path: &Path) -> Result<f32> {
        self.run_fit(Fit::new(self.epoch_count, 4).checkpoint(path, Checkpoint::default()).save_every(1))
    }

    /// Returns the trained slope.
    fn run_fit(self, fit: Fit) -> Result<f32> {
        let mut parameters = Parameters::new(self.model_seed);
        let layer = Linear::new(&mut parameters, "layer", 1, 1)?;
        let examples = Vec::from_iter((1..=8u8).map(|index| f32::from(index) / 8.0));
        let optimizer = (self.make_optimizer)(&parameters, fit.steps(examples.len()));
        let mut trainer =
            Trainer::new(optimizer).with_seed(self.dropout_seed).with_threads(self.thread_count);
        fit.quiet().run_steps(&mut trainer, &parameters, &examples, |trainer, batch| {
            ensure!(trainer.steps() < self.failing_step, "interrupted");
            Ok(trainer.step(batch, |g, &&x| {
                layer
                    .apply(g.constant(&[x]).dropout(0.2))
                    .mse_loss(g.constant(&[self.slope * x]), Reduction::Sum)
            })?)
        })?;
        Ok(layer.weight.value()[[0, 0]])
    }
}

#[test]
fn resume_rejects_another_run() -> Result<()> {
    let with_optimizer = |make_optimizer| Trial { make_optimizer, ..TRIAL };
    let cases = [
        (Trial { slope: -5.0, ..TRIAL }, "other examples"),
        (Trial { slope: 2.001, ..TRIAL }, "other examples"),
        (Trial { slope: f32::NAN, ..TRIAL }, "other examples"),
        (Trial { model_seed: 2, ..TRIAL }, "other initial weights"),
        (Trial { dropout_seed: 2, ..TRIAL }, "Train { seed: 2 }"),
        (with_optimizer(|_, steps| make_optimizer(Sgd::new(0.2), steps)), "rate: 0.2"),
        (
            with_optimizer(|_, steps| make_optimizer(Sgd { weight_decay: 0.5, ..Sgd::new(0.1) }, steps)),
            "weight_decay: 0.5",
        ),
        (with_optimizer(|_, steps| make_optimizer(Sgd::new(0.1), steps).with_clipping(1.0)), "clipping"),
        (
            with_optimizer(|all, steps| {
                make_optimizer(Sgd::new(0.1), steps).with_group(all.iter(), Sgd::new(0.3))
            }),
            "group 1",
        ),
        (with_optimizer(|_, _| Sgd::new(0.1).into()), "schedule"),
    ];
    for failing_step in [3, u64::MAX] {
        let directory = tempdir()?;
        let path = directory.path().join("run");
        assert_eq!(Trial { failing_step, ..TRIAL }.run(&path).ok().is_some(), failing_step == u64::MAX);
        let saved = fs::read(&path)?;
        for (trial, expected) in cases {
            let message = trial.run(&path).expect_err(expected).to_string();
            assert!(message.contains(expected) && message.contains("ignore_fingerprint"), "{message}");
            assert!(message.contains(file!()) && fs::read(&path)? == saved, "{message}");
        }
    }
    Ok(())
}

#[test]
fn resume_accepts_the_same_run() -> Result<()> {
    let directory = tempdir()?;
    let (path, expected) = (directory.path().join("run"), TRIAL.run_fit(Fit::new(3, 4))?);
    for failing_step in 0..6 {
        assert_eq!(Trial { failing_step, ..TRIAL }.run(&path).unwrap_err().to_string(), "interrupted");
    }
    assert_eq!(TRIAL.run(&path)?, expected);
    assert_eq!(Trial { thread_count: 3, ..TRIAL }.run(&path)?, expected);
    // A longer run has a longer schedule.
    let longer = Trial { epoch_count: 6, ..TRIAL }.run(&path)?;
    assert_ne!(longer, expected);
    let fit = Fit::new(6, 4).checkpoint(&path, Checkpoint::default()).ignore_fingerprint();
    assert_eq!(Trial { slope: -5.0, ..TRIAL }.run_fit(fit)?, longer);
    Ok(())
}

#[test]
fn resume_accepts_a_step_with_random_augmentation() -> Result<()> {
    let (directory, mut noise) = (tempdir()?, 0.0);
    for epoch_count in [1, 2] {
        let (mut parameters, mut trainer) = (Parameters::new(1), Trainer::new(Sgd::new(1.0)));
        let weight = parameters.add("weight", &[1], Init::Constant(0.0))?;
        let fit =
            Fit::new(epoch_count, 1).quiet().checkpoint(directory.path().join("run"), Checkpoint::default());
        fit.run_steps(&mut trainer, &parameters, &[()], |trainer, batch| {
            noise += 1.0;
            trainer.step(batch, |g, _| g.parameter(&weight) + noise)
        })?;
        assert_eq!(weight.value()[0], -(epoch_count as f32));
    }
    Ok(())
}

/// Fingerprints in existing files contain these strings, so a change would keep those files from resuming.
#[test]
fn settings_in_fingerprints_keep_their_text() {
    let cases: [(&dyn Debug, &str); 11] = [
        (
            &Sgd::new(1.0),
            "Sgd { rate: 1.0, momentum: 0.0, nesterov: false, weight_decay: 0.0, reach: AllRows }",
        ),
        (&Adagrad::new(1.0), "Adagrad { rate: 1.0, eps: 1e-10, weight_decay: 0.0, reach: AllRows }"),
        (
            &Adadelta::new(1.0),
            "Adadelta { rate: 1.0, rho: 0.9, eps: 1e-6, weight_decay: 0.0, reach: AllRows }",
        ),
        (
            &RmsProp::new(1.0),
            "RmsProp { rate: 1.0, alpha: 0.99, eps: 1e-8, momentum: 0.0, weight_decay: 0.0, reach: AllRows }",
        ),
        (
            &Adam::new(1.0),
            "Adam { rate: 1.0, betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.0, reach: AllRows }",
        ),
        (
            &AdamW::new(1.0),
            "AdamW { rate: 1.0, betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.01, reach: AllRows }",
        ),
        (&Sdlm::new(1.0), "Sdlm { rate: 1.0, damping: 0.02, sampling: Sampling { size: 100, every: 4000 } }"),
        (&Schedule::Step { every: 1, gamma: 0.5 }, "Step { every: 1, gamma: 0.5 }"),
        (&Schedule::Cosine { steps: 1, least: 0.0 }, "Cosine { steps: 1, least: 0.0 }"),
        (
            &Schedule::decay(1).then(1, Schedule::Exponential(0.5)),
            "Then(Linear { start: 1.0, end: 0.0, steps: 1 }, 1, Exponential(0.5))",
        ),
        (
            &OneCycle::new(1),
            "OneCycle { steps: 1, rise: 0.3, is_linear: false, first_divisor: 25.0, last_divisor: 10000.0, \
             momentum: Some((0.85, 0.95)) }",
        ),
    ];
    cases.iter().for_each(|(settings, expected)| assert_eq!(format!("{settings:?}"), *expected));
}

#[test]
fn failed_run_keeps_the_best_weights() -> Result<()> {
    let (directory, mut parameters) = (tempdir()?, Parameters::new(1));
    let (path, weight) = (directory.path().join("run"), parameters.add("weight", &[1], Init::Constant(0.0))?);
    // Each epoch adds 1 to the weight, and 2 is the best.
    let train = |failing_step: u64| {
        let fit = Fit::new(6, 1).quiet().stop_early(Best::Lowest, 9).checkpoint(&path, Checkpoint::default());
        let fit = fit.validate(|_| Ok([("error", f64::from(weight.value()[0] - 2.0).abs())]));
        fit.run_steps(&mut Trainer::new(Sgd::new(1.0)), &parameters, &[()], |trainer, batch| {
            let offset = if trainer.steps() == failing_step { f64::NAN } else { 0.0 };
            trainer.step(batch, |g, _| offset - g.parameter(&weight))
        })
    };
    std::assert_matches!(train(4).unwrap_err().fault(), lockgrad::Fault::NonFiniteLoss(_));
    assert_eq!(weight.value()[0], 2.0);
    let saved = Checkpoint::open(&path)?;
    saved.resume(&mut Trainer::new(Sgd::new(1.0)), &parameters)?;
    assert_eq!(weight.value()[0], 4.0);
    saved.load(&parameters)?;
    assert_eq!(weight.value()[0], 2.0);

    let history = train(u64::MAX)?;
    assert!(history.epochs.iter().map(|epoch| epoch.scores[0].1).eq([1.0, 0.0, 1.0, 2.0, 3.0, 4.0]));
    assert_eq!((history.best, weight.value()[0]), (Some(1), 2.0));
    Ok(())
}

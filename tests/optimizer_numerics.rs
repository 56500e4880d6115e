//! The optimizers' arithmetic on huge and tiny gradients, and on every instruction set.

use approx::assert_relative_eq;
use lockgrad::ndarray::ArrayD;
use lockgrad::nn::{Adadelta, Adagrad, Method, RmsProp};
use lockgrad::prelude::*;
use lockgrad::{Isa, Mode, Precision, Reach, Result, Settings, Threads};

fn list_optimizers() -> [Optimizer; 7] {
    [
        Sgd { momentum: 0.9, nesterov: true, ..Sgd::new(0.1) }.into(),
        Sgd::new(0.1).into(),
        Adagrad::new(0.1).into(),
        Adadelta::new(0.1).into(),
        RmsProp { momentum: 0.5, ..RmsProp::new(0.1) }.into(),
        Adam { weight_decay: 0.1, ..Adam::new(0.1) }.into(),
        AdamW::new(0.1).into(),
    ]
}

fn take_step(trainer: &mut Trainer, weight: &Parameter, gradient: f32) -> Result<f64> {
    trainer.step(&[gradient], |g, &gradient| g.parameter(weight) * g.constant(&[gradient]))
}

#[test]
fn an_overflowing_update_is_an_error_and_changes_nothing() -> Result<()> {
    for (optimizer, reference) in list_optimizers().into_iter().zip(list_optimizers()).skip(2) {
        let [weight, expected] = [(); 2].map(|()| Parameter::new("weight", &[1e-3f32]).unwrap());
        let (mut trainer, mut reference) = (Trainer::new(optimizer), Trainer::new(reference));
        let error = take_step(&mut trainer, &weight, 1e22).unwrap_err();
        assert!(error.to_string().contains("the update would overflow"), "{error}");
        // This one is tried on copies too, and passes.
        for gradient in [1e15, 2.0] {
            take_step(&mut trainer, &weight, gradient)?;
            take_step(&mut reference, &expected, gradient)?;
        }
        assert_eq!((weight.value(), trainer.steps()), (expected.value(), 2));
    }
    let weight = Parameter::new("weight", &[1.0f32])?;
    take_step(&mut Trainer::new(Sgd::new(1.0)), &weight, 1e30)?;
    let error = take_step(&mut Trainer::new(Sgd::new(1e38)), &weight, 10.0).unwrap_err();
    assert!(error.to_string().contains("overflow the value of parameter \"weight\""), "{error}");
    assert_eq!(weight.value()[0], -1e30);
    Ok(())
}

#[test]
fn decaying_states_reach_zero_without_becoming_subnormal() -> Result<()> {
    let methods: [&dyn Method; 2] = [
        &Adam { betas: (0.6, 0.7), ..Adam::new(0.1) },
        &RmsProp { alpha: 0.7, momentum: 0.6, ..RmsProp::new(0.1) },
    ];
    for method in methods {
        let (mut g, weight, rule) = (Graph::new(), Parameter::new("weight", &[1.0f32])?, method.rule());
        let states = rule.new_states(&weight)?;
        let settings =
            if method.name() == "Adam" { vec![0.1, 0.6, 0.7, 1.0, 1e-8, 0.0, 1.0] } else { vec![0.1, 0.6] };
        for step in 0..400 {
            g.clear();
            (g.parameter(&weight) * f64::from(step == 0)).backward()?;
            rule.apply(g.finish(), (&weight, &states), &settings, Reach::AllRows, &Threads::new(1))?;
            assert!(!states.iter().any(|state| state.value()[0].is_subnormal()), "step {step}");
        }
        assert_eq!(Vec::from_iter(states.iter().map(|state| state.value()[0])), [0.0; 2]);
    }
    Ok(())
}

#[test]
fn tiny_gradients_keep_their_norm_and_their_momentum() -> Result<()> {
    let (mut g, weight) = (Graph::new(), Parameter::new("weight", &[0.0f32; 4])?);
    (g.parameter(&weight) * 1e-30).sum(..).backward()?;
    assert_relative_eq!(g.finish().norm()?, 2e-30, epsilon = 0.0, max_relative = 1e-6);

    let (mut g, weight) = (
        Graph::with(Settings { precision: Precision::F64, ..Settings::default() }),
        Parameter::new("weight", &[0.0f64])?,
    );
    (g.parameter(&weight) * 1e-100).backward()?;
    Optimizer::new(Sgd { momentum: 0.9, ..Sgd::new(1.0) }).step(g.finish())?;
    assert_eq!(weight.value_as::<f64>()[0], -1e-100);
    Ok(())
}

/// Trains a dense, a factored and a sparse gradient with clipping, and returns the parameters.
fn train_model(optimizer: Optimizer, isa: Isa, thread_count: usize) -> Result<Vec<ArrayD<f32>>> {
    let mut parameters = Parameters::new(1);
    let (table, layer) =
        (Embedding::new(&mut parameters, "table", 9, 37)?, Linear::new(&mut parameters, "layer", 37, 41)?);
    let settings = Settings { isa, mode: Mode::Train { seed: 0 }, ..Settings::default() };
    let mut trainer =
        Trainer::new(optimizer.with_clipping(2.0)).with_threads(thread_count).with_settings(settings);
    for _ in 0..3 {
        trainer.step(&[1, 4, 4, 7], |g, &word| layer.apply(table.lookup(g, word)).cross_entropy(word))?;
    }
    Ok(parameters.iter().map(Parameter::value).collect())
}

#[test]
fn updates_agree_on_every_instruction_set_and_thread_count() -> Result<()> {
    for (index, optimizer) in list_optimizers().into_iter().enumerate() {
        let expected = train_model(optimizer, Isa::default(), 1)?;
        for isa in Isa::available() {
            let actual = train_model(list_optimizers().into_iter().nth(index).unwrap(), isa, 3)?;
            assert_relative_eq!(actual[..], expected[..], epsilon = 1e-3);
        }
    }
    Ok(())
}

/// The order of a sum depends on the vector width, so the bits of one show which instruction set ran.
#[test]
fn gradient_norms_use_the_instruction_set_of_their_graph() -> Result<()> {
    let gradient = Vec::from_iter((1..=1000).map(|index| (index as f32).sin()));
    for (isa, len) in Isa::available().into_iter().flat_map(|isa| (900..920).map(move |len| (isa, len))) {
        let (mut g, weight) = (
            Graph::with(Settings { isa, ..Settings::default() }),
            Parameter::new("weight", &vec![0.0f32; len])?,
        );
        let expected = g.constant(&gradient[..len]).norm(..).scalar()? as f32;
        g.parameter(&weight).pdot(g.constant(&gradient[..len])).backward()?;
        assert_eq!(g.finish().norm()? as f32, expected, "{isa}");
    }
    Ok(())
}

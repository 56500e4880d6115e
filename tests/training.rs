//! Layers and optimizers against their formulas in plain `f64`, and the trainer's promises.

use approx::assert_relative_eq;
use lockgrad::ndarray::{Array1, Array2, ArrayD, Axis, Ix1, Ix2, array, concatenate, s};
use lockgrad::prelude::*;
use lockgrad::{Fault, Precision, Result, Settings};

fn lstm_by_hand<'a>(lstm: &Lstm, inputs: impl Iterator<Item = &'a Array1<f64>>) -> Vec<Array1<f64>> {
    let [input, recurrent] = [&lstm.weight_ih, &lstm.weight_hh]
        .map(|weight| weight.value_as::<f64>().into_dimensionality::<Ix2>().unwrap());
    let [first, second] = [&lstm.bias_ih, &lstm.bias_hh]
        .map(|bias| bias.as_ref().unwrap().value_as::<f64>().into_dimensionality::<Ix1>().unwrap());
    let n = recurrent.ncols();
    let (mut h, mut c) = (Array1::zeros(n), Array1::<f64>::zeros(n));
    let step = |x: &Array1<f64>| {
        let z = input.dot(x) + recurrent.dot(&h) + &first + &second;
        let gate = |k: usize| {
            z.slice(s![k * n..(k + 1) * n]).mapv(|z| if k == 2 { z.tanh() } else { 1.0 / (1.0 + (-z).exp()) })
        };
        c = gate(1) * &c + gate(0) * gate(2);
        h = gate(3) * c.mapv(f64::tanh);
        h.clone()
    };
    inputs.map(step).collect()
}

#[test]
fn a_bilstm_follows_the_textbook() -> Result<()> {
    let lstm = BiLstm::new(&mut Parameters::new(1), "lstm", 5, 19)?;
    let inputs: Vec<Array1<f64>> = (0..4).map(|t| Array1::linspace(-1.0, f64::from(t), 5)).collect();
    let (forward, backward) =
        (lstm_by_hand(&lstm.forward, inputs.iter()), lstm_by_hand(&lstm.backward, inputs.iter().rev()));
    let joined = |f: usize, b: usize| concatenate![Axis(0), forward[f], backward[b]].into_dyn();

    let g = Graph::with(Settings { precision: Precision::F64, ..Settings::default() });
    let inputs: Vec<Var> = inputs.iter().map(|x| g.constant(x)).collect();
    for (t, output) in lstm.run(&inputs).into_iter().enumerate() {
        assert_relative_eq!(output.value_as::<f64>()?, joined(t, 3 - t), epsilon = 1e-12);
    }
    assert_relative_eq!(lstm.last(&g, &inputs).value_as::<f64>()?, joined(3, 3), epsilon = 1e-12);
    assert!(lstm.run(Vec::<Var>::new()).is_empty());
    assert_eq!(lstm.last(&g, Vec::<Var>::new()).elements()?, [0.0; 38]);
    Ok(())
}

#[test]
fn initialisers_have_the_stated_spread_and_follow_the_seed() -> Result<()> {
    let draw = |seed, init| {
        Parameters::new(seed).add("weight", &[200, 50, 2], init).map(|weight| weight.value_as::<f64>())
    };
    let deviations = [
        (Init::Uniform(0.3), 0.3 / 3f64.sqrt()),
        (Init::Normal(0.3), 0.3),
        (Init::for_width(100), 0.1 / 3f64.sqrt()),
        (Init::XavierUniform, (2.0f64 / 500.0).sqrt()),
        (Init::KaimingNormal, (2.0f64 / 100.0).sqrt()),
    ];
    for (init, deviation) in deviations {
        assert_relative_eq!(draw(1, init)?.pow2().mean().unwrap().sqrt(), deviation, max_relative = 0.02);
        assert!(draw(1, init)?.mean().unwrap().abs() < 0.03 * deviation);
        assert!(draw(1, init)? == draw(1, init)? && draw(1, init)? != draw(2, init)?);
    }
    Ok(())
}

/// Looks up `rows` at each step, with a gradient of `step + 1`, and returns the table's first column.
fn train_table(optimizer: impl Into<Optimizer>, lookups: &[&[usize]]) -> Result<Vec<f64>> {
    let (table, mut g) = (Parameter::new("table", &Array2::<f64>::ones((3, 2)))?, Graph::new());
    let mut optimizer = optimizer.into();
    for (step, &rows) in (1..).zip(lookups) {
        (g.parameter(&table).embedding(rows).sum(..) * step).backward()?;
        optimizer.step(g.finish())?;
    }
    Ok(table.value_as::<f64>().slice(s![.., 0]).to_vec())
}

/// One weight from 1, after a step for each gradient that is present.
fn adam_by_hand(gradients: [Option<f64>; 3]) -> f64 {
    let (mut weight, mut mean, mut square) = (1.0, 0.0, 0.0);
    for (step, gradient) in (1..).zip(gradients).filter_map(|(step, gradient)| Some((step, gradient?))) {
        (mean, square) = (0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient * gradient);
        weight -=
            0.1 * mean / (1.0 - 0.9f64.powi(step)) / ((square / (1.0 - 0.999f64.powi(step))).sqrt() + 1e-8);
    }
    weight
}

#[test]
fn optimizers_follow_their_formulas_on_sparse_gradients() -> Result<()> {
    let lookups: [&[usize]; 3] = [&[0, 0, 1], &[1], &[0]];
    let gradients = [[Some(2.0), None, Some(3.0)], [Some(1.0), Some(2.0), None], [None; 3]];
    assert_relative_eq!(train_table(Sgd::new(0.1), &lookups)?[..], [0.5, 0.7, 1.0], epsilon = 1e-12);
    let dense = gradients.map(|row| adam_by_hand(row.map(|gradient| gradient.or(Some(0.0)))));
    assert_relative_eq!(train_table(Adam::new(0.1), &lookups)?[..], dense, epsilon = 1e-12);
    assert_relative_eq!(
        train_table(Adam::new(0.1).used_rows_only(), &lookups)?[..],
        gradients.map(adam_by_hand),
        epsilon = 1e-12
    );
    std::assert_matches!(train_table(Sgd::new(f64::NAN), &lookups).unwrap_err().fault(), Fault::Argument(_));
    Ok(())
}

#[test]
fn a_graph_keeps_the_values_that_it_recorded() -> Result<()> {
    let (weight, mut g) = (Parameter::new("weight", &[1.0f32])?, Graph::new());
    let doubled = g.parameter(&weight) * 2.0;
    weight.set(&[5.0])?;
    assert_eq!(doubled.scalar()?, 2.0);
    g.clear();
    assert_eq!((g.parameter(&weight) * 2.0).scalar()?, 10.0);
    let message = r#"parameter "weight" of shape [1] cannot take an array of shape [2]"#;
    assert_eq!(*weight.set(&[1.0, 2.0]).unwrap_err().fault(), Fault::Shape(message.into()));
    Ok(())
}

#[test]
fn a_graph_outlives_the_models_that_it_served() -> Result<()> {
    let (lasting, mut g) = (Parameter::new("lasting", &[0.0f32])?, Graph::new());
    for round in 1..=3 {
        let passing = Parameter::new("passing", &[round as f32])?;
        (g.parameter(&passing) * g.parameter(&lasting)).backward()?;
        drop(passing);
        g.finish();
    }
    assert_eq!(g.finish().get(&lasting), Some(array![6.0f32].into_dyn()));
    Ok(())
}

#[test]
fn dropout_keeps_the_mean_and_differs_from_use_to_use() -> Result<()> {
    let mut g = Graph::training(3);
    let mask = |g: &Graph| g.full(&[20_000], 1.0).dropout(0.25).value();
    let (first, second) = (mask(&g)?, mask(&g)?);
    g.clear();
    assert!(first.iter().all(|&x| x == 0.0 || x == 4.0 / 3.0));
    assert_relative_eq!(first.mean().unwrap(), 1.0, epsilon = 0.02);
    for other in [second, mask(&g)?, mask(&Graph::training(4))?] {
        assert_relative_eq!((&first * &other).mean().unwrap(), 1.0, epsilon = 0.03);
    }
    assert_eq!(first, mask(&Graph::training(3))?);
    assert_eq!(mask(&Graph::new())?.sum(), 20_000.0);
    assert_eq!(g.full(&[40], 1.0).dropout(1.0).elements()?, [0.0; 40]);
    Ok(())
}

struct Model {
    parameters: Parameters,
    words: Embedding,
    lstm: Lstm,
    output: Linear,
}

impl Model {
    fn new() -> Result<Self> {
        let mut parameters = Parameters::new(5);
        // The recurrent weight is large enough for threads to share its sum and its update.
        let (words, lstm) =
            (Embedding::new(&mut parameters, "words", 10, 8)?, Lstm::new(&mut parameters, "lstm", 8, 130)?);
        let output = Linear::new(&mut parameters, "output", 130, 3)?;
        Ok(Model { parameters, words, lstm, output })
    }

    fn scores<'g>(&self, g: &'g Graph, len: usize) -> Var<'g> {
        self.output.apply(
            self.lstm.last(g, (0..len).map(|word| self.words.lookup(g, word).dropout(0.3))).dropout(0.3),
        )
    }

    fn values(&self) -> Vec<ArrayD<f32>> {
        self.parameters.iter().map(Parameter::value).collect()
    }
}

fn train(threads: usize, batching: bool) -> Result<(f64, Vec<ArrayD<f32>>)> {
    let (model, mut loss) = (Model::new()?, 0.0);
    let settings = Settings { batching, ..Settings::default() };
    let mut trainer = Trainer::new(Sgd::new(0.5)).with_settings(settings).with_seed(9).with_threads(threads);
    for batch in [&[3, 7, 1, 4, 10][..], &[2], &[5, 5, 9]] {
        loss = trainer.step(batch, |g, &len| model.scores(g, len).cross_entropy(len % 3))?;
    }
    Ok((loss, model.values()))
}

#[test]
fn threads_and_batching_change_only_the_rounding() -> Result<()> {
    let (loss, values) = train(1, false)?;
    for threads in [1, 2, 4] {
        let outcome = train(threads, true)?;
        assert_relative_eq!(outcome.0, loss, max_relative = 1e-5);
        outcome.1.iter().zip(&values).for_each(|(got, want)| assert_relative_eq!(got, want, epsilon = 1e-5));
        assert!(outcome == train(threads, true)?, "the same thread count gives the same bits");
    }
    Ok(())
}

#[test]
fn a_failed_step_changes_nothing() -> Result<()> {
    let [(model, mut trainer), (twin, mut twin_trainer)] =
        [Model::new()?, Model::new()?].map(|model| (model, Trainer::new(Adam::new(0.1)).with_threads(2)));
    let mut fault = |batch: &[usize], loss: for<'g> fn(Var<'g>) -> Var<'g>| {
        trainer.step(batch, |g, &len| loss(model.scores(g, len))).unwrap_err().fault().clone()
    };
    // The first thread's examples are sound, and have left their gradients behind.
    assert_eq!(fault(&[3, 4, 5, 11], |scores| scores.cross_entropy(0)), Fault::Index { index: 10, len: 10 });
    std::assert_matches!(fault(&[3, 4], |scores| scores.sum(..) / 0.0), Fault::NonFiniteLoss(_));
    std::assert_matches!(fault(&[3, 4], |scores| scores), Fault::Shape(_));
    std::assert_matches!(fault(&[], |scores| scores), Fault::Argument(_));
    assert_eq!(model.values(), twin.values());

    trainer.step(&[2, 6], |g, &len| model.scores(g, len).cross_entropy(1))?;
    twin_trainer.step(&[2, 6], |g, &len| twin.scores(g, len).cross_entropy(1))?;
    assert_eq!(model.values(), twin.values());
    Ok(())
}

#[test]
fn predictions_come_in_order_and_without_dropout() -> Result<()> {
    let (model, lengths) = (Model::new()?, (0..150).map(|index| index % 10).collect::<Vec<usize>>());
    let predictions =
        Trainer::new(Sgd::new(0.1)).with_threads(2).predict(&lengths, |g, &len| model.scores(g, len))?;
    assert_eq!(predictions.len(), lengths.len());
    for (prediction, &len) in predictions.iter().zip(&lengths) {
        assert_relative_eq!(*prediction, model.scores(&Graph::new(), len).value()?, epsilon = 1e-5);
    }
    Ok(())
}

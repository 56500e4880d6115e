//! Other ways to run a model, each against the plain one: in lockstep, decoding, inference, recomputed, and in stretches.

use approx::assert_relative_eq;
use lockgrad::ndarray::{Array2, ArrayD, array};
use lockgrad::nn::decode::{Beam, Decoded, Decoder, Sampler};
use lockgrad::nn::{AttentionCache, Carry, LstmState, TransformerEncoderLayer};
use lockgrad::prelude::*;
use lockgrad::{Fault, Mode, Precision, Result, Settings};

fn precise(mode: Mode) -> Settings {
    Settings { mode, precision: Precision::F64, ..Settings::default() }
}

fn values(parameters: &Parameters) -> Vec<f64> {
    parameters.iter().flat_map(Parameter::value_as::<f64>).collect()
}

/// An agent that feeds itself the token that it scores highest.
struct Walker {
    parameters: Parameters,
    tokens: Embedding,
    gru: Gru,
    output: Linear,
}

impl Walker {
    fn new() -> Result<Self> {
        let mut parameters = Parameters::new(3);
        let (tokens, gru) =
            (Embedding::new(&mut parameters, "tokens", 4, 6)?, Gru::new(&mut parameters, "gru", 6, 20)?);
        Ok(Walker { output: Linear::new(&mut parameters, "output", 20, 4)?, parameters, tokens, gru })
    }

    fn step<'g>(&self, g: &'g Graph, state: &mut Option<Var<'g>>, token: usize) -> Var<'g> {
        self.output.apply(*state.insert(self.gru.step(self.tokens.lookup(g, token).dropout(0.3), *state)))
            * 6.0
    }

    async fn loss<'g>(&self, g: &'g Graph, steps: usize, waits: bool) -> Result<Var<'g>> {
        let (mut state, mut token, mut losses) = (None, steps % 4, Vec::new());
        for step in 0..steps {
            let scores = self.step(g, &mut state, token);
            token = metrics::argmax(&if waits { scores.read().await } else { scores.value() }?);
            losses.push(scores.cross_entropy(step % 4));
        }
        Ok(g.padd(losses))
    }
}

#[test]
fn training_in_lockstep_equals_reading_at_once() -> Result<()> {
    let train = |waits, threads| -> Result<_> {
        let model = Walker::new()?;
        let mut trainer = Trainer::new(Sgd::new(0.02))
            .with_settings(precise(Mode::Train { seed: 4 }))
            .with_threads(threads);
        for batch in [[5, 1, 9, 3], [2, 7, 7, 4]] {
            trainer.step_async(&batch, async |g, &steps| model.loss(g, steps, waits).await)?;
        }
        Ok(values(&model.parameters))
    };
    let want = train(false, 1)?;
    assert_ne!(want, values(&Walker::new()?.parameters));
    [1, 3].into_iter().try_for_each(|threads| {
        train(true, threads).map(|got| assert_relative_eq!(got[..], want[..], epsilon = 1e-6))
    })
}

#[test]
fn each_round_of_reads_computes_only_its_own_step_as_one_batch() -> Result<()> {
    let model = &Walker::new()?;
    for g in [&Graph::new(), &Graph::inference()] {
        // No two steps have the same input, so none is a repeat.
        let walk = async |(token, steps): (usize, usize)| -> Result<Vec<Vec<(&str, usize)>>> {
            let (mut state, mut rounds) = (None, Vec::new());
            for _ in 0..steps {
                let input = model.tokens.lookup(g, token) * (rounds.len() + 1) as f64;
                model.output.apply(*state.insert(model.gru.step(input, state))).tanh().read().await?;
                rounds.push(g.batches());
            }
            Ok(rounds)
        };
        let rounds = g.lockstep([(0, 200), (1, 100), (2, 200)].map(walk)).remove(0)?;
        for (round, batches) in rounds.iter().enumerate().skip(1) {
            assert_eq!(batches.len(), 6, "{batches:?}");
            assert!(batches.iter().all(|batch| batch.1 == if round < 100 { 3 } else { 2 }), "{batches:?}");
        }
    }
    Ok(())
}

#[test]
fn a_mistake_in_one_example_reaches_every_read() {
    let g = Graph::new();
    let read =
        async |len: usize| g.zeros(&[len]).pmult(g.zeros(&[2])).read().await.map_err(|error| error.op());
    assert_eq!(g.lockstep([read(2), read(3)]), [Err("PMult"), Err("PMult")]);
}

#[test]
fn a_wide_beam_finds_every_sequence_and_a_narrow_one_is_greedy() -> Result<()> {
    let (model, g, decoder) =
        (Walker::new()?, Graph::inference(), Decoder { first: 1, end: Some(0), most: 3 });
    let step = |state: &mut _, token| model.step(&g, state, token);
    let all = g.alone(decoder.beam(100, None, step))?;
    assert_eq!(all.len(), 1 + 3 + 9 + 27);
    assert!(all.is_sorted_by(|a, b| a.log_probability >= b.log_probability));
    for Decoded { tokens, log_probability, has_ended } in &all {
        let (path, mut state) = ([&[1], &tokens[..], &[0][..usize::from(*has_ended)]].concat(), None);
        let losses = path.windows(2).map(|pair| step(&mut state, pair[0]).cross_entropy(pair[1]));
        assert_relative_eq!(-g.padd(losses).scalar()?, *log_probability, epsilon = 1e-4);
    }
    assert_relative_eq!(
        all.iter().map(|found| found.log_probability.exp()).sum::<f64>(),
        1.0,
        epsilon = 1e-4
    );
    let greedy = g.alone(decoder.greedy(None, step))?;
    assert_eq!(g.alone(decoder.beam(1, None, step))?[0].tokens, greedy.tokens);
    let per_token =
        |found: &Decoded| found.log_probability / (found.tokens.len() + usize::from(found.has_ended)) as f64;
    assert!(
        g.alone(decoder.beam(Beam { width: 100, length_penalty: 1.0 }, None, step))?
            .is_sorted_by(|a, b| per_token(a) >= per_token(b))
    );
    let error = g.alone(decoder.beam(0, None, step)).unwrap_err();
    assert_eq!(*error.fault(), Fault::Argument("a beam needs a positive width".into()));
    let error = g.alone(decoder.greedy((), |(), _| g.constant(&[f32::NAN, 0.0]))).unwrap_err();
    assert_eq!(*error.fault(), Fault::Argument("the scores hold NaN or ∞, or are all −∞".into()));
    Ok(())
}

/// Beam search on a bigram model without early termination. Token 0 starts and ends a sequence.
fn search_reference(logs: &Array2<f64>, beam: Beam, max_length: usize) -> Vec<Vec<usize>> {
    let (mut open, mut finished) = (vec![(0.0, Vec::new())], Vec::new());
    for _ in 0..max_length {
        let mut candidates = Vec::new();
        for (total, tokens) in open {
            let row = logs.row(tokens.last().copied().unwrap_or(0));
            candidates.extend(
                row.indexed_iter().map(|(token, log)| (total + log, [&tokens[..], &[token]].concat())),
            );
        }
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        finished.extend(candidates.iter().take(beam.width).filter(|entry| entry.1.ends_with(&[0])).cloned());
        open = candidates.into_iter().filter(|entry| !entry.1.ends_with(&[0])).take(beam.width).collect();
    }
    finished.extend(open);
    let compute_score =
        |entry: &(f64, Vec<usize>)| entry.0 / (entry.1.len() as f64).powf(beam.length_penalty);
    finished.sort_by(|a, b| compute_score(b).total_cmp(&compute_score(a)));
    finished.into_iter().take(beam.width).map(|entry| entry.1).collect()
}

#[test]
fn beam_keeps_width_unfinished_hypotheses() -> Result<()> {
    for seed in 0..30 {
        let (g, decoder) = (Graph::new(), Decoder { first: 0, end: Some(0), most: 4 });
        let table = g.parameter(&Parameters::new(seed).add("table", &[5, 5], Init::Normal(1.5))?);
        let logs = table.log_softmax(1).value_as::<f64>()?.into_dimensionality().unwrap();
        // Sequences with the same bigrams in another order tie, so scores are compared instead of tokens.
        let sum_logs = |tokens: &[usize]| -> f64 {
            let logs: &Array2<f64> = &logs;
            [&[0], tokens].concat().windows(2).map(|pair| logs[[pair[0], pair[1]]]).sum()
        };
        for (width, length_penalty) in [(1, 0.0), (2, 0.0), (3, 0.0), (2, 1.0), (3, 2.0), (3, -1.0)] {
            let beam = Beam { width, length_penalty };
            let actual = g.alone(decoder.beam(beam, (), |(), token| table.select(0, token)))?;
            let actual = Vec::from_iter(actual.iter().map(|sequence| sequence.log_probability));
            let expected =
                Vec::from_iter(search_reference(&logs, beam, 4).iter().map(|tokens| sum_logs(tokens)));
            assert_relative_eq!(actual[..], expected[..], epsilon = 1e-5);
        }
    }
    Ok(())
}

#[test]
fn beam_stops_when_no_hypothesis_can_improve() -> Result<()> {
    let (g, decoder) = (Graph::new(), Decoder { first: 0, end: Some(0), most: usize::MAX });
    let results = g.alone(decoder.beam(2, (), |(), _| g.constant(&[0.6f64, 0.3, 0.1].map(f64::ln))))?;
    assert!(results.iter().map(|sequence| &sequence.tokens[..]).eq([&[][..], &[1]]));
    Ok(())
}

#[test]
fn samples_follow_the_stated_distribution() -> Result<()> {
    let (g, decoder) = (Graph::inference(), Decoder { first: 0, end: None, most: 4000 });
    let (scores, plain) = (g.constant(&[0.1f64, 0.4, 0.0, 0.3, 0.2].map(f64::ln)), Sampler::new(1));
    let cases = [
        (plain, [1.0, 4.0, 0.0, 3.0, 2.0]),
        (Sampler { temperature: 0.5, ..plain }, [1.0, 16.0, 0.0, 9.0, 4.0]),
        (Sampler { temperature: 0.0, ..plain }, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampler { top_k: 2, ..plain }, [0.0, 4.0, 0.0, 3.0, 0.0]),
        (Sampler { top_p: 0.75, ..plain }, [0.0, 4.0, 0.0, 3.0, 2.0]),
    ];
    for (sampler, odds) in cases {
        let drawn = g.alone(decoder.sample(sampler, (), |(), _| scores))?.tokens;
        for (token, odd) in odds.into_iter().enumerate() {
            let share = drawn.iter().filter(|&&drawn| drawn == token).count() as f64 / 4000.0;
            assert_relative_eq!(
                share,
                odd / odds.iter().sum::<f64>(),
                epsilon = if odd == 0.0 { 0.0 } else { 0.025 }
            );
        }
    }
    Ok(())
}

#[test]
fn a_cached_beam_in_lockstep_equals_reading_each_prefix_anew() -> Result<()> {
    let (parameters, shape) =
        (&mut Parameters::new(1), TransformerSettings { feedforward: 12, ..TransformerSettings::new(8, 2) });
    let (table, model) =
        (Embedding::new(parameters, "table", 8, 8)?, TransformerDecoder::new(parameters, "model", shape, 2)?);
    let (sources, decoder) =
        ([&[1, 2, 3][..], &[4], &[5, 6, 7, 1, 1]], Decoder { first: 0, end: Some(7), most: 5 });
    let cached = Predictor::new().predict_async(&sources, async |g, &source| {
        let memory = table.lookup(g, source);
        decoder
            .beam(3, AttentionCache::default(), |cache, token| {
                model.extend(table.lookup(g, [token]), memory, cache)
            })
            .await
    })?;
    for (source, cached) in sources.into_iter().zip(cached) {
        let g = Graph::new();
        let anew = g.alone(decoder.beam(3, Vec::new(), |prefix, token| {
            prefix.push(token);
            model.apply(table.lookup(&g, &*prefix), table.lookup(&g, source)).select(0, prefix.len() - 1)
        }))?;
        assert_eq!(cached.len(), anew.len());
        for (got, want) in cached.iter().zip(anew) {
            assert_eq!(got.tokens, want.tokens);
            assert_relative_eq!(got.log_probability, want.log_probability, epsilon = 1e-4);
        }
    }
    Ok(())
}

#[test]
fn a_chain_in_inference_holds_a_constant_number_of_values() -> Result<()> {
    let layer = Linear::new(&mut Parameters::new(1), "layer", 64, 64)?;
    let run = |g: Graph, layers| -> Result<_> {
        let end = (0..layers).fold(g.constant(&[0.5; 64]), |x, _| (x + layer.apply(x)).tanh());
        Ok((end.value()?, g.memory()))
    };
    let (short, long, kept) =
        (run(Graph::inference(), 10)?, run(Graph::inference(), 10_000)?, run(Graph::new(), 10_000)?);
    assert_relative_eq!(long.0, kept.0, epsilon = 1e-4);
    assert!(
        long.1 == short.1 && long.1 <= 6 * 64 * 4 && kept.1 >= 30_000 * 64 * 4,
        "{} {} {}",
        short.1,
        long.1,
        kept.1
    );
    Ok(())
}

#[test]
fn a_freed_value_is_computed_again_and_only_once() -> Result<()> {
    let (model, plain, g) = (Walker::new()?, Graph::new(), Graph::inference());
    let (mut states, mut nodes) = ([None, None], 0);
    for step in 0..300 {
        let want = model.step(&plain, &mut states[0], step % 4).value()?;
        assert_relative_eq!(model.step(&g, &mut states[1], step % 4).value()?, want, epsilon = 1e-4);
        nodes += g.batches().iter().map(|batch| batch.1).sum::<usize>();
    }
    // The first step has five nodes, of which the second step needs three again. Every other has six.
    assert_eq!(nodes, 5 + 3 + 299 * 6);
    assert_eq!(g.variable(&[1.0]).backward().unwrap_err().fault(), &Fault::Inference);
    Ok(())
}

#[test]
fn packed_weights_last_until_a_parameter_changes_on_any_thread() -> Result<()> {
    let weight = Parameter::new("weight", &Array2::<f32>::ones((40, 40)))?;
    let total = |g: &mut Graph| {
        g.clear();
        let (x, w) = (g.constant(&[1.0; 40]), g.parameter(&weight));
        (x.linear(w, None) + x.linear(w * 2.0, None)).mean(..).scalar().unwrap()
    };
    let mut graphs: Vec<Graph> = (0..8).map(|_| Graph::inference()).collect();
    for round in 0..4 {
        let want = 120.0 * f64::from(weight.value()[[0, 0]]);
        std::thread::scope(|scope| {
            for g in &mut graphs {
                scope.spawn(move || (0..3).for_each(|_| assert_eq!(total(g), want)));
            }
        });
        let mut g = Graph::new();
        g.parameter(&weight).sum(..).backward()?;
        match round {
            0 => weight.set(&Array2::<f32>::from_elem((40, 40), 3.0))?,
            1 => Optimizer::new(Sgd::new(1.0)).step(g.finish())?,
            _ => weight.assign(&Parameter::new("other", &Array2::<f32>::from_elem((40, 40), 5.0))?)?,
        }
    }
    Ok(())
}

#[test]
fn recomputed_blocks_give_the_same_derivatives_in_less_memory() -> Result<()> {
    let run = |recomputes: bool| -> Result<(Vec<ArrayD<f64>>, usize)> {
        let (mut parameters, shape) =
            (Parameters::new(1), TransformerSettings { feedforward: 64, ..TransformerSettings::new(16, 2) });
        let (table, gain) = (
            Embedding::new(&mut parameters, "table", 9, 16)?,
            parameters.add("gain", &[16], Init::Normal(1.0))?,
        );
        let mut blocks = Vec::new();
        for index in 0..12 {
            let layer = TransformerEncoderLayer::new(&mut parameters, &index.to_string(), shape)?;
            let block =
                Block::new("layer", move |[x, gain]| [layer.apply(x * gain, Mask::Causal), x.t().tanh()]);
            blocks.push(if recomputes { block.recomputed() } else { block });
        }
        parameters.set_frozen("3", true)?;
        let mut g = Graph::with(precise(Mode::Train { seed: 2 }));
        let losses = [&[1, 2, 3, 4, 5][..], &[6, 7], &[8, 0, 8, 0, 1]].map(|words| {
            let last = blocks.iter().fold([table.lookup(&g, words); 2], |[x, _], block| {
                block.call([x.dropout(0.1), g.parameter(&gain)])
            });
            last[0].sin().sum(..) + last[1].select(0, 1).sum(..)
        });
        let loss = g.padd(losses);
        // The backward pass must use the values that the tape saw.
        parameters.get("5.linear1.bias").expect("it was made").set(&[9.0; 64])?;
        loss.backward()?;
        let (memory, second) = (
            g.memory(),
            loss.gradient(g.parameter(&gain)).powf(2.0).sum(..).gradient(g.parameter(&gain)).value_as()?,
        );
        let gradients = g.finish();
        assert!(parameters.without_gradient(gradients).is_empty());
        Ok((
            parameters.iter().filter_map(|parameter| gradients.get(parameter)).chain([second]).collect(),
            memory,
        ))
    };
    let (kept, recomputed) = (run(false)?, run(true)?);
    assert_eq!(kept.0.len(), recomputed.0.len());
    kept.0
        .iter()
        .zip(&recomputed.0)
        .for_each(|(want, got)| assert_relative_eq!(got, want, epsilon = 1e-9, max_relative = 1e-9));
    assert!(3 * recomputed.1 < kept.1, "{} bytes against {}", recomputed.1, kept.1);

    let (g, square) = (Graph::new(), Block::new("square", |[x]| [x * x]).recomputed());
    let refusal =
        g.backward_curvature_from(&[(square.call([g.variable(&[1.0])])[0], array![1.0].view())]).unwrap_err();
    assert!(matches!(refusal.fault(), Fault::MissingPass(_)), "{refusal}");
    Ok(())
}

#[test]
fn carried_state_equals_one_tape_that_detaches() -> Result<()> {
    fn stretch<'g>(lstm: &StackedLstm, g: &'g Graph, inputs: &[f64], state: &mut Vec<Var<'g>>) -> Var<'g> {
        let mut states = LstmState::unflatten(state);
        let outputs =
            lstm.run_from(&inputs.iter().map(|&x| g.constant(&[x])).collect::<Vec<_>>(), &mut states);
        *state = LstmState::flatten(states);
        g.padd(outputs).sum(..)
    }
    let streams = [[&[0.5, -1.0][..], &[2.0, 0.25, 1.0]], [&[1.5], &[-0.5, -2.0]], [&[1.0, 1.0], &[0.0]]];
    let mut parameters = Parameters::new(1);
    let lstm = StackedLstm::new(&mut parameters, "lstm", 1, 3, 2)?;

    let mut g = Graph::with(precise(Mode::Evaluate));
    let second_losses = streams.map(|[first, second]| {
        let mut state = Vec::new();
        stretch(&lstm, &g, first, &mut state);
        stretch(&lstm, &g, second, &mut state.iter().map(|var| var.detach()).collect())
    });
    (g.padd(second_losses) / 3.0).backward()?;
    let gradients = g.finish();
    let want: Vec<f64> = parameters
        .iter()
        .flat_map(|weight| weight.value_as::<f64>() - gradients.get::<f64>(weight).unwrap())
        .collect();

    let (mut trainer, mut carries) = (Trainer::new(Sgd::new(1.0)).with_threads(2), vec![Carry::default(); 3]);
    for index in 0..2 {
        trainer.optimizer.rate_factor = index as f64;
        let before = carries.clone();
        let outcome = trainer.step_carrying(&streams, &mut carries, |g, stream, state| {
            stretch(&lstm, g, stream[index], state) / 0.0
        });
        std::assert_matches!(outcome.unwrap_err().fault(), Fault::NonFiniteLoss(_));
        assert_eq!(carries, before);
        trainer.step_carrying(&streams, &mut carries, |g, stream, state| {
            stretch(&lstm, g, stream[index], state)
        })?;
        carries = Checkpoint::default().with("carries", &carries)?.get("carries")?;
    }
    assert_relative_eq!(values(&parameters)[..], want[..], epsilon = 1e-5);
    Ok(())
}

#[test]
fn predictions_keep_their_order_when_long_examples_end_a_tape_early() -> Result<()> {
    let starts: Vec<f32> = (0..150).map(|start| start as f32).collect();
    let ends = Predictor::new().with_threads(2).predict(&starts, |g, &start| {
        assert!(g.node_count() < 34_000, "the tape went on");
        (0..400).fold(g.constant(&[start]), |x, _| x + 1.0)
    })?;
    assert!(ends.iter().map(|end| end[0] - 400.0).eq(starts));
    Ok(())
}

#[test]
fn a_value_of_parameters_that_inference_computed_can_still_be_taken_back() -> Result<()> {
    let (mut g, image) = (
        Graph::inference(),
        Parameter::new("image", &lockgrad::ndarray::array![[[1.0f32, 2.0], [3.0, 4.0]]])?,
    );
    g.parameter(&image).max_pool2d(2).value()?;
    g.set_mode(Mode::Evaluate);
    g.parameter(&image).max_pool2d(2).backward()?;
    assert_eq!(g.parameter(&image).grad()?.as_slice(), Some(&[0.0, 0.0, 0.0, 1.0][..]));
    Ok(())
}

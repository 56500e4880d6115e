//! Sizes, depths and mishaps far beyond a usual model's. `--ignored` runs longer versions.

#[path = "support/classifier.rs"]
mod classifier;
#[path = "support/ops.rs"]
mod ops;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU8, Ordering};

use allocation_counter::measure;
use classifier::{Classifier, examples};
use lockgrad::data::trees::{self, Under};
use lockgrad::ndarray::{Array3, ArrayD, ArrayViewD, ArrayViewMutD};
use lockgrad::prelude::*;
use lockgrad::{Call, Custom, Fault, Float, Node, Result, Shapes};

fn on_a_small_stack(work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    std::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap()
}

#[test]
fn a_chain_of_ten_million_nodes() -> Result<()> {
    on_a_small_stack(|| {
        let g = Graph::new();
        let one = g.variable(&[1.0f32]);
        let count = (1..10_000_000).fold(one, |count, _| count.padd(one));
        count.backward()?;
        assert_eq!((g.node_count(), count.scalar()?, one.grad()?[0]), (10_000_000, 1e7, 1e7));
        Ok(())
    })
}

#[test]
fn a_deep_chain_in_every_other_pass() -> Result<()> {
    on_a_small_stack(|| {
        let g = Graph::new();
        let x = g.variable(&[3.0]);
        let loss = (0..100_000).fold(x, |x, _| -x).mse_loss(g.zeros(&[1]), Reduction::Sum);
        assert_eq!(loss.gradient(x).gradient(x).scalar()?, 2.0);
        loss.backward_curvature()?;
        assert_eq!(x.curvature()?[0], 2.0);
        loss.check_finite()?;
        assert!(g.tape_to_dot().len() > 100_000);
        let g = Graph::inference();
        assert_eq!((0..100_001).fold(g.constant(&[3.0]), |x, _| -x).scalar()?, -3.0);
        Ok(())
    })
}

#[test]
fn a_million_operands() -> Result<()> {
    on_a_small_stack(|| {
        let g = Graph::new();
        let terms: Vec<Var> = (0..1_000_000).map(|index| g.variable(&[f64::from(index % 7), 0.1])).collect();
        let (sum, joined) = (g.padd(terms.iter().copied()), g.concat(terms.iter().copied()));
        (sum.sum(..) + 2.0 * joined.sum(..)).backward()?;
        let sum = sum.value()?;
        assert!(sum[0] == 2_999_997.0 && (sum[1] - 1e5).abs() < 0.1, "{sum}");
        for term in terms.into_iter().step_by(997) {
            assert_eq!(term.grad()?.as_slice(), Some(&[3.0, 3.0][..]));
        }
        Ok(())
    })
}

/// There are 2²⁰⁰ paths, so any walk that followed each would never end.
#[test]
fn two_hundred_stacked_diamonds() -> Result<()> {
    fn diamonds(x: Var<'_>) -> Var<'_> {
        (0..200).fold(x, |x, _| x * 0.25 + x * 0.75)
    }
    let (g, block) = (Graph::new(), Block::new("diamonds", |[x]| [diamonds(x)]));
    let x = g.variable(&[2.0]);
    let y = diamonds(x) * block.call([x])[0];
    y.backward()?;
    assert_eq!((y.scalar()?, x.grad()?[0], y.gradient(x).gradient(x).scalar()?), (4.0, 4.0, 2.0));
    assert!(x.is_lossed());
    gradcheck([&[2.0]], |_, [x]| diamonds(x))?;
    Ok(())
}

#[test]
fn a_tree_a_hundred_thousand_deep() -> Result<()> {
    on_a_small_stack(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "(1 (0 a) ".repeat(100_000) + "(0 b)" + &")".repeat(100_000)).unwrap();
        let (forest, g) = (trees::read(&file).unwrap(), Graph::new());
        let word = g.variable(&[1.0]);
        let words = forest[0].fold(|_, under: Under<String, Var>| match under {
            Under::Word(_) => word,
            Under::Children(children) => g.padd(children.iter().copied()),
        });
        words.backward()?;
        assert_eq!((words.scalar()?, word.grad()?[0]), (100_001.0, 100_001.0));
        Ok(())
    })
}

#[test]
fn empty_batches_and_sentences() -> Result<()> {
    let (model, mut trainer) = (Classifier::new(1)?, Trainer::new(Sgd::new(0.1)));
    let before = model.values();
    let refusal = trainer.step(&[], |g, example| model.loss(g, example)).unwrap_err();
    assert!(refusal.to_string().contains("the batch is empty"), "{refusal}");
    assert!(trainer.predict(&[], |g, example| model.loss(g, example))?.is_empty());
    assert_eq!(model.values(), before);

    // With no word to read, only the output's bias decides the loss.
    let bias = model.parameters.get("output.bias").unwrap().value_as::<f64>();
    let loss = trainer.step(&[(vec![], 1), (vec![], 1)], |g, example| model.loss(g, example))?;
    assert!((loss - (bias.exp().sum().ln() - bias[1])).abs() < 1e-6);
    Ok(())
}

/// With an extent of 0, each op must run in every pass or give a reason why not.
#[test]
fn empty_axes() -> Result<()> {
    for (number, op) in ops::OPS.iter().enumerate() {
        for (shape, axis) in [[2, 3, 4], [0, 3, 4], [2, 0, 4], [2, 3, 0], [0; 3]]
            .into_iter()
            .flat_map(|shape| [0, 1, 2].map(|axis| (shape, axis)))
        {
            let g = Graph::training(1);
            let x = g.variable(&ArrayD::from_elem(&shape[..], 1.0));
            let total = op(x, axis).sum(..);
            match total.backward().and_then(|()| total.gradient(x).value()) {
                Ok(gradient) => {
                    assert!(gradient.shape() == shape && x.grad()?.shape() == shape, "op {number}")
                }
                Err(error) => assert!(
                    shape.contains(&0)
                        && matches!(
                            error.fault(),
                            Fault::Shape(_) | Fault::Argument(_) | Fault::Label { .. }
                        ),
                    "op {number} on {shape:?}: {error}"
                ),
            }
        }
    }
    let g = Graph::new();
    let x = g.variable(&ArrayD::<f32>::zeros(&[2, 0][..]));
    for (result, want) in
        [(x.sum(1), 0.0), (x.prod(1), 1.0), (x.matmul(x.t()), 0.0), (x.logsumexp(1), f32::NEG_INFINITY)]
    {
        assert!(result.value()?.iter().all(|&got| got == want) && result.shape()?[0] == 2);
    }
    Ok(())
}

/// After a tenth of `count` calls to warm up, the rest must leave no more memory in use than `slack`.
fn assert_flat(count: usize, slack: i64, mut call: impl FnMut(usize)) {
    (0..count / 10).for_each(&mut call);
    let growth = measure(|| (count / 10..count).for_each(&mut call)).bytes_current;
    assert!(growth <= slack, "{growth} more bytes are in use");
}

fn steps_and_passes_keep_memory_flat(count: usize) -> Result<()> {
    let (model, examples) = (Classifier::new(1)?, examples());
    let batch = |call: usize| &examples[call % 10..][..2];
    let mut trainer = Trainer::new(Adam::new(1e-3)).with_threads(1);
    assert_flat(count, 0, |call| {
        trainer.step(batch(call), |g, example| model.loss(g, example)).unwrap();
    });
    let mut predictor = Predictor::new().with_threads(1);
    assert_flat(count, 0, |call| {
        drop(predictor.predict(batch(call), |g, example| model.loss(g, example)).unwrap())
    });
    let mut g = Graph::new();
    assert_flat(count, 0, |call| {
        model.loss(&g, &batch(call)[0]).elements().unwrap();
        g.clear();
    });
    Ok(())
}

#[test]
fn a_hundred_thousand_steps_and_forward_passes_keep_memory_flat() -> Result<()> {
    steps_and_passes_keep_memory_flat(100_000)
}

#[test]
#[ignore = "takes minutes"]
fn five_million_steps_and_forward_passes_keep_memory_flat() -> Result<()> {
    steps_and_passes_keep_memory_flat(5_000_000)
}

/// What a graph remembers is bounded, though it swings between one fresh start and the next.
#[test]
#[ignore = "takes a minute"]
fn ever_new_constants_blocks_parameters_and_mistakes_keep_memory_bounded() {
    let mut g = Graph::new();
    assert_flat(1_000_000, 64 << 20, |call| {
        let x = g.full(&[2], call as f64);
        match call / 250_000 {
            0 => x.tanh().sum(..).backward().unwrap(),
            1 => Block::new("new", |[x]| [x.tanh()]).call([x])[0].sum(..).backward().unwrap(),
            2 => g.parameter(&Parameter::new("new", &[1.0; 64]).unwrap()).sum(..).backward().unwrap(),
            _ => drop(x.sum(3).value().unwrap_err()),
        }
        g.clear();
    });
}

#[test]
fn eight_threads_with_graphs_of_their_own_share_a_model() -> Result<()> {
    let (model, examples) = (Classifier::new(1)?, examples());
    let gradients = |g: &mut Graph, thread: usize| -> Result<Vec<_>> {
        g.clear();
        g.begin_batch(thread as u64);
        g.padd(examples[thread..].iter().map(|example| model.loss(g, example))).backward()?;
        let gradients = g.finish();
        Ok(model.parameters.iter().map(|parameter| gradients.get::<f32>(parameter)).collect())
    };
    let alone =
        (0..8).map(|thread| gradients(&mut Graph::training(1), thread)).collect::<Result<Vec<_>>>()?;
    std::thread::scope(|scope| {
        for (thread, alone) in alone.iter().enumerate() {
            let (gradients, parameters) = (&gradients, &model.parameters);
            scope.spawn(move || {
                let mut g = Graph::training(1);
                for _ in 0..300 {
                    assert_eq!(gradients(&mut g, thread).unwrap(), *alone);
                    // A write, though of the same values, under the feet of the other threads.
                    parameters.iter().for_each(|parameter| parameter.set(&parameter.value()).unwrap());
                }
            });
        }
    });
    Ok(())
}

/// The identity, which panics in the method whose number is in `PANICS_IN`.
struct Fragile;

const FRAGILE_MESSAGE: &str = "this panic is part of the test";

static PANICS_IN: AtomicU8 = AtomicU8::new(0);

fn survive(method: u8) {
    if PANICS_IN.load(Ordering::Relaxed) == method {
        std::panic::panic_any(FRAGILE_MESSAGE);
    }
}

impl Node for Fragile {
    fn shapes(&self, inputs: &[&[usize]]) -> Result<Shapes, Fault> {
        survive(1);
        Ok(Shapes::of([inputs[0]]))
    }

    fn forward<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]) {
        survive(2);
        outputs[0].assign(&inputs[0]);
    }

    fn backward<T: Float>(&self, call: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        survive(3);
        gradients[0].assign(&call.gradients[0]);
    }
}

/// Returns the result of `function`, or the literal message that it panics with.
fn catch_panic<R>(function: impl FnOnce() -> R) -> Result<R, &'static str> {
    catch_unwind(AssertUnwindSafe(function)).map_err(|payload| *payload.downcast::<&str>().unwrap())
}

#[test]
fn a_custom_node_that_panics_leaves_the_model_and_the_trainer_working() -> Result<()> {
    let train = |threads: usize, panics_in: &[u8]| -> Result<_> {
        let (model, examples, node) = (Classifier::new(1)?, examples(), Custom::new("fragile", Fragile));
        let block = Block::new("around", move |[x]| [node.apply([x]) * 2.0]);
        let mut trainer = Trainer::new(Adam::new(0.01)).with_threads(threads);
        for &method in panics_in {
            PANICS_IN.store(method, Ordering::Relaxed);
            let step = || trainer.step(&examples, |g, example| block.call([model.loss(g, example)])[0]);
            assert_eq!(catch_panic(step).map(Result::unwrap).err(), (method != 0).then_some(FRAGILE_MESSAGE));
        }
        Ok(model.values())
    };
    for threads in [1, 3] {
        assert_eq!(train(threads, &[1, 0, 2, 0, 3, 3, 0])?, train(threads, &[0; 3])?);
    }

    // On a graph of one's own, the tape is spoilt, and half a pass leaves no gradient behind.
    let (mut g, weight) = (Graph::new(), Parameter::new("weight", &[1.0f32])?);
    let loss = Custom::new("fragile", Fragile).apply([g.parameter(&weight)]) * g.parameter(&weight);
    PANICS_IN.store(3, Ordering::Relaxed);
    assert_eq!(catch_panic(|| loss.backward()).err(), Some(FRAGILE_MESSAGE));
    assert_eq!(*loss.scalar().unwrap_err().fault(), Fault::Interrupted);
    assert!(g.finish().is_empty());

    // Neither a search for NaN nor the trace of a block leaves the graph changed.
    let loss = Custom::new("fragile", Fragile).apply([g.parameter(&weight)]);
    assert_eq!(catch_panic(|| loss.check_finite()).err(), Some(FRAGILE_MESSAGE));
    g.clear();
    let (pair, block) =
        ([1.0, 2.0].map(|x| g.constant(&[x]).exp()), Block::<1, 1>::new("broken", |_| panic!("so is this")));
    assert_eq!(catch_panic(|| block.call([pair[0]])).err(), Some("so is this"));
    g.evaluate(pair)?;
    assert_eq!(g.batches(), [("exp", 2)]);
    assert!(g.settings().batching);
    assert_eq!((g.parameter(&weight) * 2.0).scalar()?, 2.0);
    Ok(())
}

/// Tells a closure that its result lives as long as its graph.
fn for_any_graph<F: for<'g> Fn(&'g Graph, &usize) -> Var<'g>>(loss: F) -> F {
    loss
}

/// The weights after a few steps of a model that is large enough for kernels and updates to be shared among threads.
fn trained(threads: usize, whole_batch: bool) -> Result<Vec<f32>> {
    let parameters = &mut Parameters::new(3);
    let (conv, reader) =
        (Conv2d::new(parameters, "conv", 3, 16, 3)?, Lstm::new(parameters, "reader", 224, 96)?);
    let (words, output) =
        (Embedding::new(parameters, "words", 9, 96)?, Linear::new(parameters, "output", 96, 9)?);
    let loss = for_any_graph(|g, &example| {
        let image = Array3::from_shape_fn((3, 4 + example % 5, 16), |(c, y, x)| {
            ((c + 3 * y + x * example) as f32).sin()
        });
        let rows = conv.apply(g.constant(&image)).tanh().dropout(0.3).transpose(0, 1);
        let summary = reader.last(g, rows.unbind(0).into_iter().map(Var::flatten));
        output.apply((summary + words.lookup(g, example % 4)).dropout(0.3)).cross_entropy(example % 9)
    });
    let mut trainer = Trainer::new(Sgd { momentum: 0.9, ..Sgd::new(0.1) }).with_threads(threads).with_seed(5);
    for step in 0..4 {
        let batch: Vec<usize> = (step..step + 13).collect();
        match whole_batch {
            true => trainer
                .step_batch(&batch, |g, batch| g.padd(batch.iter().map(|example| loss(g, example))) / 13.0)?,
            false => trainer.step(&batch, loss)?,
        };
    }
    Ok(parameters.iter().flat_map(Parameter::value).collect())
}

#[test]
fn a_seed_and_a_thread_count_give_the_same_bits_and_other_counts_agree() -> Result<()> {
    for whole_batch in [false, true] {
        let one = trained(1, whole_batch)?;
        for threads in [1, 2, 3, 8] {
            let first = trained(threads, whole_batch)?;
            for _ in 0..3 {
                assert!(trained(threads, whole_batch)? == first, "{threads} threads gave other bits");
            }
            let gap = first.iter().zip(&one).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(
                gap < 1e-5 && first.iter().all(|weight| weight.is_finite()),
                "{threads} threads are {gap} off"
            );
        }
    }
    Ok(())
}

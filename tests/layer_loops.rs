//! Layers against plain loops, and against each other.

#[path = "support/arrays.rs"]
mod arrays;
#[path = "support/layers.rs"]
mod layers;

use approx::assert_relative_eq;
use arrays::{Rng, for_each_seed, random};
use layers::{graph, rows, small_transformer, translator, vector};
use lockgrad::ndarray::{Array1, Array2, ArrayD, Axis, Ix1, Ix2, arr1, array, concatenate, s};
use lockgrad::nn::{
    AttentionCache, AttentionPooling, BinaryTreeLstm, ChildSumTreeLstm, LstmState, context_windows, sinusoids,
};
use lockgrad::prelude::*;
use lockgrad::{Fault, Precision, Result, Settings};
use rand::SeedableRng;

fn affine(layer: &Linear, x: &Array1<f64>) -> Array1<f64> {
    let y = layer.weight.value_as::<f64>().into_dimensionality::<Ix2>().unwrap().dot(x);
    layer.bias.iter().fold(y, |y, bias| y + bias.value_as::<f64>().into_dimensionality::<Ix1>().unwrap())
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// Checks a node of three units, from its gates i, o and u, and each child's forget gate and memory.
fn check_node(got: LstmState, gates: &Array1<f64>, children: &[(Array1<f64>, Array1<f64>)]) {
    for unit in 0..3 {
        let kept: f64 = children.iter().map(|(forget, memory)| sigmoid(forget[unit]) * memory[unit]).sum();
        let memory = sigmoid(gates[unit]) * gates[6 + unit].tanh() + kept;
        assert_relative_eq!(vector(got.memory)[unit], memory, epsilon = 1e-12);
        assert_relative_eq!(
            vector(got.hidden)[unit],
            sigmoid(gates[3 + unit]) * memory.tanh(),
            epsilon = 1e-12
        );
    }
}

#[test]
fn tree_lstms_follow_the_paper() -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let (binary, family) = (
        BinaryTreeLstm::new(parameters, "binary", 2, 3)?,
        ChildSumTreeLstm::new(parameters, "family", 2, 3)?,
    );
    for_each_seed(2, |rng, g| {
        let x = rows(g.constant(&random(rng, &[4, 2])));
        let (left, right) = (binary.leaf(x[0]), binary.leaf(x[1]));
        check_node(left, &affine(&binary.leaf, &vector(x[0])), &[]);
        let gates = affine(&binary.branch, &concatenate![Axis(0), vector(left.hidden), vector(right.hidden)]);
        let children = [(9, left), (12, right)]
            .map(|(at, child)| (gates.slice(s![at..at + 3]).to_owned(), vector(child.memory)));
        check_node(binary.branch(left, right), &gates, &children);

        // Each node has all the earlier ones as its children.
        let mut nodes: Vec<LstmState> = Vec::new();
        for x in x {
            let sum = nodes.iter().fold(Array1::zeros(3), |sum, child| sum + vector(child.hidden));
            let gates = affine(&family.input_gates, &vector(x)) + affine(&family.child_gates, &sum);
            let forget = |child: &LstmState| {
                affine(&family.input_forget, &vector(x)) + affine(&family.child_forget, &vector(child.hidden))
            };
            let children: Vec<_> = nodes.iter().map(|child| (forget(child), vector(child.memory))).collect();
            nodes.push(family.node(x, &nodes));
            check_node(nodes[nodes.len() - 1], &gates, &children);
        }
    });
    let checked = gradcheck_model(|g| {
        let x = rows(g.constant(&sinusoids(3, 2)));
        let children = [binary.branch(binary.leaf(x[0]), binary.leaf(x[1])), family.node(x[1], &[])];
        family.node(x[2], &children).hidden.cross_entropy(1)
    })?;
    assert_eq!(checked.elements, parameters.elements());
    Ok(())
}

#[test]
fn windows_and_poolings_follow_plain_loops() -> Result<()> {
    let (g, rng) = (graph(Precision::F64), &mut Rng::seed_from_u64(1));
    let attention = AttentionPooling::new(&mut Parameters::new(1), "pool", 3, 2)?;
    for len in [0, 1, 2, 5] {
        let values = random(rng, &[len, 3]);
        let x = g.constant(&values);
        for (before, after) in [(0, 0), (2, 1), (0, 3)] {
            let want = Array2::from_shape_fn((len, (before + 1 + after) * 3), |(row, column)| {
                let source = (row + column / 3).checked_sub(before).filter(|&source| source < len);
                source.map_or(0.0, |source| values[[source, column % 3]])
            });
            assert_eq!(context_windows(x, before, after).value_as::<f64>()?, want.into_dyn());
        }
        let context = arr1(attention.context.value_as::<f64>().as_slice().unwrap());
        let score = |row| affine(&attention.projection, &vector(row)).mapv(f64::tanh).dot(&context).exp();
        let scores = Array1::from_iter(rows(x).into_iter().map(score));
        for (index, column) in values.columns().into_iter().enumerate() {
            let extreme = |pick| column.iter().copied().reduce(pick).unwrap_or(0.0);
            let wants = [
                (Pooling::Max.apply(x), extreme(f64::max as fn(f64, f64) -> f64)),
                (Pooling::Min.apply(x), extreme(f64::min)),
                (Pooling::Sum.apply(x), column.sum()),
                (Pooling::Mean.apply(x), column.mean().unwrap_or(0.0)),
                (Pooling::Deviation.apply(x), if len == 0 { 0.0 } else { column.std(0.0) }),
                (attention.apply(x), column.dot(&(&scores / scores.sum()))),
            ];
            wants
                .iter()
                .for_each(|&(got, want)| assert_relative_eq!(vector(got)[index], want, epsilon = 1e-12));
        }
    }
    gradcheck_model(|g| {
        let x = g.variable(&sinusoids(4, 3));
        attention.apply(x).pdot(Pooling::Deviation.apply(x)) + context_windows(x, 1, 2).sin().sum(..)
    })?;
    assert_relative_eq!(
        sinusoids(3, 4).row(2),
        arr1(&[2f32.sin(), 2f32.cos(), 0.02f32.sin(), 0.02f32.cos()])
    );
    Ok(())
}

#[test]
fn a_crf_agrees_with_an_enumeration_of_its_paths() -> Result<()> {
    let allowed = |from, to| !matches!((from, to), (None | Some(0), Some(2)) | (Some(1), Some(1) | None));
    let crf = Crf::new(&mut Parameters::new(1), "crf", 3)?.allowing(allowed)?;
    let tables = [&crf.transitions, &crf.start_transitions, &crf.end_transitions];
    let mut lengths = (1..=5).cycle();
    for_each_seed(25, |rng, g| {
        let len = lengths.next().unwrap();
        tables.iter().for_each(|table| table.set(&random(rng, table.shape())).unwrap());
        let [moves, start, end] = tables.map(Parameter::value_as::<f64>);
        let emissions = random(rng, &[len, 3]).mapv(|x| 2.0 * x as f32);
        let score = |path: &[usize]| {
            let tags: Vec<_> =
                [None].into_iter().chain(path.iter().copied().map(Some)).chain([None]).collect();
            let emitted: f64 = (0..len).map(|at| f64::from(emissions[[at, path[at]]])).sum();
            let moved: f64 = path.windows(2).map(|pair| moves[pair]).sum();
            let is_allowed = tags.windows(2).all(|pair| allowed(pair[0], pair[1]));
            if is_allowed { start[path[0]] + emitted + moved + end[path[len - 1]] } else { f64::NEG_INFINITY }
        };
        let paths: Vec<Vec<usize>> = (0..3usize.pow(len as u32))
            .map(|n| (0..len as u32).map(|at| n / 3usize.pow(at) % 3).collect())
            .collect();
        let best = paths.iter().max_by(|a, b| score(a).total_cmp(&score(b))).unwrap();
        assert_eq!(&crf.decode(&emissions).unwrap(), best);
        let log_total = paths.iter().map(|path| score(path).exp()).sum::<f64>().ln();
        for path in paths.iter().step_by(7).chain([best]) {
            let loss = crf.loss(g.constant(&emissions), path).scalar().unwrap();
            assert_relative_eq!(loss, log_total - score(path), epsilon = 1e-12);
        }
    });
    gradcheck_model(|g| crf.loss(g.variable(&sinusoids(4, 3)), &[1, 2, 2, 0]))?;

    assert!(crf.decode(&Array2::zeros((0, 3)))?.is_empty());
    for wrong in [Array2::zeros((2, 4)), array![[0.0, f32::NAN, 0.0]], array![[0.0, 0.0, f32::INFINITY]]] {
        assert_eq!(crf.decode(&wrong).unwrap_err().location().file(), file!());
    }
    let error = crf.clone().allowing(|_, to| to.is_some())?.decode(&Array2::zeros((2, 3))).unwrap_err();
    assert_eq!(*error.fault(), Fault::Argument("every sequence of tags makes a forbidden move".into()));
    let mut odd = crf.clone();
    odd.end_transitions = Parameter::new("short", &[0.0f32; 2])?;
    std::assert_matches!(odd.decode(&Array2::zeros((2, 3))).unwrap_err().fault(), Fault::Shape(_));
    Ok(())
}

#[test]
fn decoding_with_a_cache_equals_the_causal_pass() -> Result<()> {
    let (g, rng) = (graph(Precision::F64), &mut Rng::seed_from_u64(1));
    for (batch, norm_first) in [(&[][..], false), (&[2], true)] {
        let (encoder, decoder) =
            translator(&mut Parameters::new(1), TransformerSettings { norm_first, ..small_transformer() })?;
        let [x, memory] = [7, 3].map(|len| g.constant(&random(rng, &[batch, &[len, 4]].concat())));
        let wants =
            [encoder.apply(x, Mask::Causal), decoder.apply_masked(x, memory, [Mask::Causal, Mask::None])];
        let [mut own, mut other] = [AttentionCache::default(), AttentionCache::default()];
        for len in [3, 1, 1, 2] {
            let start = own.positions();
            let next = x.narrow(batch.len(), start, len);
            let gots = [encoder.extend(next, &mut own), decoder.extend(next, memory, &mut other)];
            for (got, want) in gots.into_iter().zip(wants) {
                let want = want.narrow(batch.len(), start, len);
                assert_relative_eq!(got.value_as::<f64>()?, want.value_as::<f64>()?, epsilon = 1e-12);
            }
        }
        assert_eq!((own.positions(), other.positions()), (7, 7));
    }
    Ok(())
}

/// Runs sequences of five lengths, and checks how many batches some ops take, and that batching changes no result.
fn check_batching(
    parameters: &Parameters,
    counts: &[(&str, usize)],
    run: impl for<'g> Fn(Var<'g>) -> Var<'g>,
) -> Result<()> {
    let [batched, alone] = [true, false].map(|batching| -> Result<Vec<ArrayD<f64>>> {
        let g = Graph::with(Settings { batching, precision: Precision::F64, ..Settings::default() });
        let rng = &mut Rng::seed_from_u64(1);
        let inputs = [3, 7, 1, 12, 3, 2].map(|len| g.variable(&random(rng, &[len, 4])));
        let outputs = inputs.map(&run);
        g.evaluate(outputs)?;
        for &(op, count) in counts.iter().filter(|_| batching) {
            let batches = g.batches();
            assert_eq!(batches.iter().filter(|batch| batch.0 == op).count(), count, "{op} in {batches:?}");
        }
        g.padd(outputs.map(|y| y.sin().sum(..))).backward()?;
        let leaves = parameters.iter().map(|parameter| g.parameter(parameter)).chain(inputs);
        leaves.map(Var::grad_as).chain(outputs.map(Var::value_as)).collect()
    });
    batched?.iter().zip(&alone?).for_each(|(got, want)| assert_relative_eq!(got, want, epsilon = 1e-12));
    Ok(())
}

#[test]
fn each_weight_product_is_one_batch_over_sequences_of_any_length() -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let layer = Linear::new(parameters, "windows", 12, 5)?;
    check_batching(parameters, &[("linear", 1)], |x| layer.apply(context_windows(x, 1, 1)))?;
    for norm_first in [false, true] {
        let (parameters, shape) =
            (&mut Parameters::new(1), TransformerSettings { norm_first, ..small_transformer() });
        let encoder = TransformerEncoder::new(parameters, "encoder", shape, 2)?;
        check_batching(parameters, &[("linear", 8), ("layer_norm", 4)], |x| encoder.apply(x, Mask::None))?;
        // The attention to the memory has a product each for the queries, the keys and the values.
        let decoder = TransformerDecoder::new(parameters, "decoder", shape, 1)?;
        check_batching(parameters, &[("linear", 16), ("layer_norm", 7)], |x| {
            decoder.apply(x, encoder.apply(x, Mask::None))
        })?;
    }
    Ok(())
}

#[test]
fn the_last_output_of_a_stack_is_at_the_end_of_each_direction() -> Result<()> {
    let (g, parameters) = (Graph::new(), &mut Parameters::new(1));
    let inputs = rows(g.constant(&sinusoids(4, 2)));
    let one_way = StackedLstm::new(parameters, "one", 2, 3, 2)?;
    assert_eq!(one_way.last(&g, &inputs).value()?, one_way.run(&inputs)[3].value()?);
    let both_ways = StackedGru::bidirectional(parameters, "both", 2, 3, 2)?;
    let outputs = both_ways.run(&inputs);
    let ends = g.concat([outputs[3].selection(0, 3), outputs[0].selection(3, 3)]);
    assert_eq!(both_ways.last(&g, inputs).value()?, ends.value()?);
    Ok(())
}

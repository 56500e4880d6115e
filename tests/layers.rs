//! Layers against PyTorch's fixtures in tests/pytorch.

#[path = "support/layers.rs"]
mod layers;

use std::path::Path;

use layers::{compare, graph, rows, small_transformer, translator};
use lockgrad::ndarray::{ArrayD, array};
use lockgrad::nn::{
    Cell, EmbeddingBag, GruCell, LstmCell, LstmState, OneCycle, Recurrent, RmsNorm, RnnCell, Stacked,
};
use lockgrad::prelude::*;
use lockgrad::{Precision, Result};

/// A module's state dict, and the tensors of its case.
fn fixture(name: &str) -> Result<[Checkpoint; 2]> {
    let file = Checkpoint::open(format!("tests/pytorch/{name}.safetensors"))?;
    let weights = file.clone().renamed(|name| (!name.starts_with("case.")).then(|| name.to_owned()))?;
    Ok([weights, file.renamed(|name| name.strip_prefix("case.").map(str::to_owned))?])
}

fn tensor(checkpoint: &Checkpoint, name: &str) -> Option<ArrayD<f64>> {
    checkpoint.weights().find(|weight| weight.0 == name).map(|weight| weight.1.value_as())
}

/// Loads a fixture, and checks every output and gradient in both precisions. It leaves our own checkpoint and outputs
/// for `reference.py --check`.
fn matches_pytorch(
    name: &str,
    parameters: &Parameters,
    run: impl for<'g> Fn(&'g Graph, &[Var<'g>]) -> Vec<Var<'g>>,
) -> Result<()> {
    let ([weights, case], mut results) = (fixture(name)?, Checkpoint::default());
    weights.load(parameters)?;
    for precision in [Precision::F64, Precision::F32] {
        let g = graph(precision);
        let inputs: Vec<Var> =
            (0..).map_while(|i| tensor(&case, &format!("in.{i}"))).map(|x| g.variable(&x)).collect();
        let outputs = run(&g, &inputs);
        g.padd(outputs.iter().map(|y| y.sin().sum(..))).backward()?;
        let mut got = Vec::new();
        for (i, x) in inputs.iter().enumerate() {
            got.extend([(format!("in.{i}"), x.value_as()?), (format!("grad.in.{i}"), x.grad_as()?)]);
        }
        for (i, y) in outputs.iter().enumerate() {
            got.push((format!("out.{i}"), y.value_as()?));
        }
        for parameter in parameters.trained() {
            got.push((format!("grad.{}", parameter.name()), g.parameter(parameter).grad_as()?));
        }
        assert_eq!(got.len(), case.weights().count());
        let mut worst = 0.0;
        for (key, got) in &got {
            worst =
                compare(&format!("{name} {key}"), got, &tensor(&case, key).expect(key), precision).max(worst);
            results = results.with_array(key, &got.mapv(|x| x as f32))?;
        }
        println!("{name:14} {precision:?} {worst:.1e}");
        gradcheck_model(|g| {
            let inputs: Vec<Var> = inputs.iter().map(|x| g.variable(&x.value().unwrap())).collect();
            g.padd(run(g, &inputs).iter().map(|y| y.sin().sum(..)))
        })?;
    }
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pytorch");
    std::fs::create_dir_all(&folder).unwrap();
    Checkpoint::of(parameters)?.save(folder.join(format!("{name}.safetensors")))?;
    results.save(folder.join(format!("{name}.results.safetensors")))
}

/// A cell whose states are made from PyTorch's tensors, which have a row for each layer and direction.
trait Tensors: Cell {
    fn states<'g>(tensors: &[Var<'g>]) -> Vec<Self::State<'g>>;

    fn tensors<'g>(g: &'g Graph, states: &[Self::State<'g>]) -> Vec<Var<'g>> {
        vec![g.stack(states.iter().map(|&state| Self::output(state)), 0)]
    }
}

impl Tensors for RnnCell {
    fn states<'g>(tensors: &[Var<'g>]) -> Vec<Var<'g>> {
        rows(tensors[0])
    }
}

impl Tensors for GruCell {
    fn states<'g>(tensors: &[Var<'g>]) -> Vec<Var<'g>> {
        rows(tensors[0])
    }
}

impl Tensors for LstmCell {
    fn states<'g>(tensors: &[Var<'g>]) -> Vec<LstmState<'g>> {
        let pairs = rows(tensors[0]).into_iter().zip(rows(tensors[1]));
        pairs.map(|(hidden, memory)| LstmState { hidden, memory }).collect()
    }

    fn tensors<'g>(g: &'g Graph, states: &[LstmState<'g>]) -> Vec<Var<'g>> {
        vec![g.stack(states.iter().map(|s| s.hidden), 0), g.stack(states.iter().map(|s| s.memory), 0)]
    }
}

/// Two layers in both directions, and two without biases that go a step at a time.
fn check_recurrent<C: Tensors>(names: [&str; 2], plain_cell: C) -> Result<()> {
    let (mut both, mut plain) = (Parameters::new(1), Parameters::new(1));
    let mut layer = |index, inputs| -> Result<_> {
        let mut add =
            |name, width| plain.add(&format!("{name}_l{index}"), &[3 * C::GATES, width], Init::Normal(1.0));
        let (weight_ih, weight_hh) = (add("weight_ih", inputs)?, add("weight_hh", 3)?);
        Ok((Recurrent { weight_ih, weight_hh, bias_ih: None, bias_hh: None, cell: plain_cell }, None))
    };
    let stepwise = Stacked { layers: vec![layer(0, 2)?, layer(1, 3)?], dropout: 0.0 };
    let whole = Stacked::<C>::bidirectional(&mut both, "", 2, 3, 2)?.with_dropout(0.5);
    for (name, parameters, stack) in [(names[0], both, whole), (names[1], plain, stepwise)] {
        matches_pytorch(name, &parameters, |g, x| {
            let mut results = Vec::new();
            for mut states in [Vec::new(), C::states(&x[1..])] {
                let outputs = match stack.layers[0].1 {
                    Some(_) => stack.run_from(&rows(x[0]), &mut states),
                    None => rows(x[0]).into_iter().map(|x| stack.step(x, &mut states)).collect(),
                };
                results.push(g.stack(outputs, 0));
                results.extend(C::tensors(g, &states));
            }
            results
        })?;
    }
    Ok(())
}

#[test]
fn recurrent_layers_match_pytorch() -> Result<()> {
    check_recurrent(["rnn", "rnn_relu"], RnnCell::Relu)?;
    check_recurrent(["gru", "gru_no_bias"], GruCell)?;
    check_recurrent(["lstm", "lstm_no_bias"], LstmCell)
}

#[test]
fn multihead_attention_matches_pytorch() -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let layer = MultiheadAttention::new(parameters, "", 6, 2)?;
    matches_pytorch("attention", parameters, |g, inputs| {
        let &[x, keys, values, added, batch] = inputs else { panic!("there are five inputs") };
        let memory = layer.keys_values(keys, values);
        let real = g.constant(&array![[1.0, 1.0, 1.0], [1.0, 1.0, 0.0]]).reshape(&[2, 1, 1, 3]);
        vec![
            layer.apply(x, Mask::None),
            layer.apply(x, Mask::Causal),
            layer.attend(x, memory, Mask::None),
            layer.attend(x, memory, Mask::Added(added)),
            layer.apply(batch, Mask::None),
            layer.apply(batch, Mask::Allowed(real)),
        ]
    })
}

#[test]
fn transformers_match_pytorch() -> Result<()> {
    let pre_norm =
        TransformerSettings { norm_first: true, activation: |x| x.gelu(), eps: 1e-3, ..small_transformer() };
    for (name, shape) in [("post_norm", small_transformer()), ("pre_norm", pre_norm)] {
        let parameters = &mut Parameters::new(1);
        let (encoder, decoder) = translator(parameters, shape)?;
        matches_pytorch(name, parameters, |_, x| {
            let memory = encoder.apply(x[0], Mask::None);
            vec![
                encoder.apply(x[0], Mask::Causal),
                decoder.apply(x[1], memory),
                decoder.apply_masked(x[1], memory, [Mask::None; 2]),
            ]
        })?;
    }
    Ok(())
}

#[test]
fn norms_bags_and_tied_weights_match_pytorch() -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let norm = LayerNorm::new(parameters, "", 5)?;
    matches_pytorch("layer_norm", parameters, |_, x| vec![norm.apply(x[0])])?;

    let parameters = &mut Parameters::new(1);
    let norm = RmsNorm::new(parameters, "", 5)?;
    matches_pytorch("rms_norm", parameters, |_, x| vec![norm.apply(x[0])])?;

    let parameters = &mut Parameters::new(1);
    let norm = BatchNorm::for_sequences(parameters, "", 3)?;
    matches_pytorch("batch_norm", parameters, |_, x| vec![norm.apply(x[0])])?;

    let parameters = &mut Parameters::new(1);
    let layers = [("sum", Pooling::Sum), ("mean", Pooling::Mean), ("max", Pooling::Max)]
        .map(|(name, pooling)| EmbeddingBag::new(parameters, name, 5, 3, pooling).unwrap());
    matches_pytorch("bags", parameters, |g, x| {
        let (features, bags) = ([1, 4, 1, 0, 2], [0..4, 4..4, 4..5]);
        let weighted = bags.clone().map(|bag| {
            layers[0].lookup_weighted(&features[bag.clone()], x[0].narrow(0, bag.start, bag.len()))
        });
        let pooled = layers.iter().map(|layer| bags.clone().map(|bag| layer.lookup(g, &features[bag])));
        pooled.chain([weighted]).map(|vectors| g.stack(vectors, 0)).collect()
    })?;

    let parameters = &mut Parameters::new(1);
    let words = Embedding::new(parameters, "words", 5, 3)?;
    let weight = parameters.tie("output.weight", &words.weight)?;
    let output = Linear { weight, bias: Some(parameters.add("output.bias", &[5], Init::Constant(0.0))?) };
    matches_pytorch("tied", parameters, |g, _| vec![output.apply(words.lookup(g, [3, 0, 3]))])
}

#[test]
fn half_precision_loads_exactly_under_new_names() -> Result<()> {
    for name in ["f16", "bf16"] {
        let ([weights, case], parameters) = (fixture(name)?, &mut Parameters::new(1));
        Linear::new(parameters, "layer", 3, 2)?;
        weights.renamed(|name| Some(name.replace("net.0", "layer")))?.load(parameters)?;
        for (name, parameter) in parameters.named() {
            assert_eq!(Some(parameter.value_as()), tensor(&case, &name.replace("layer", "net.0")));
        }
    }
    Ok(())
}

#[test]
fn groups_clipping_one_cycle_and_running_statistics_follow_pytorch() -> Result<()> {
    for name in ["sgd", "adamw"] {
        let ([weights, case], parameters) = (fixture(name)?, &mut Parameters::new(1));
        let (body, norm) =
            (Linear::without_bias(parameters, "0", 3, 4)?, BatchNorm::for_vectors(parameters, "1", 4)?);
        let head = Linear::new(parameters, "2", 4, 2)?;
        weights.load(parameters)?;
        let sgd = |rate, weight_decay| Sgd { momentum: 0.5, weight_decay, ..Sgd::new(rate) };
        let adamw = |rate, weight_decay| AdamW { weight_decay, ..AdamW::new(rate) };
        let optimizer = match name {
            "sgd" => Optimizer::new(sgd(0.1, 0.1)).with_group(parameters.under("2"), sgd(0.3, 0.0)),
            _ => Optimizer::new(adamw(0.1, 0.1)).with_group(parameters.under("2"), adamw(0.3, 0.0)),
        };
        let mut trainer = Trainer::new(optimizer.with_schedule(OneCycle::new(8).into()).with_clipping(0.7));
        for batch in tensor(&case, "in.0").unwrap().outer_iter() {
            trainer.step_batch(&[(); 5], |g, _| {
                head.apply(norm.apply(body.apply(g.constant(&batch)))).cross_entropy([0, 1, 1, 0, 1])
            })?;
        }
        let errors = parameters.named().map(|(name, parameter)| {
            compare(name, &parameter.value_as(), &tensor(&case, name).unwrap(), Precision::F32)
        });
        println!("{name:14} F32 {:.1e}", errors.fold(0.0, f64::max));
    }
    Ok(())
}

//! Looking inside: printing, pictures, profiles, and the first NaN. Nothing here depends on how long anything takes.

use std::time::Duration;

use lockgrad::ndarray::array;
use lockgrad::prelude::*;
use lockgrad::{Fault, Mode, Result, Settings};

#[test]
fn values_and_models_print_readably() -> Result<()> {
    let g = Graph::new();
    assert_eq!(
        format!("{:.1}", g.constant(&array![[1.0, 2.0], [3.0, 4.0]]) * 2.0),
        "%2 = mul(%0, %1): [2, 2]\n[[2.0, 4.0],\n [6.0, 8.0]]"
    );
    assert!(g.zeros(&[3]).half_merge().to_string().contains("no value: HalfMerge at"));

    let parameters = &mut Parameters::new(1);
    let (used, norm) =
        (Linear::new(parameters, "used", 2, 2)?, BatchNorm::for_vectors(parameters, "norm", 2)?);
    let summary = parameters.to_string();
    assert!(summary.starts_with("used.weight        [2, 2]          4   40.0%\n"), "{summary}");
    assert!(summary.ends_with("2  buffer\n10 trained numbers in 4 tensors"), "{summary}");
    let mut g = Graph::new();
    (used.apply(g.zeros(&[2])) + g.parameter(&norm.bias) + g.parameter(&norm.weight).detach())
        .sum(..)
        .backward()?;
    assert_eq!(
        parameters.without_gradient(g.finish()).iter().map(|parameter| parameter.name()).collect::<Vec<_>>(),
        ["norm.weight"]
    );
    Ok(())
}

#[test]
fn pictures_show_nodes_and_batches_and_keep_names_as_text() -> Result<()> {
    let (mut g, weight) = (Graph::new(), Parameter::new("a\"];b [x=\\N &amp;\n", &array![[1.0f32]])?);
    g.padd([1.0, 2.0, 3.0].map(|x| g.constant(&[x]).linear(g.parameter(&weight), None).tanh())).backward()?;
    let (tape, plan) = (g.tape_to_dot(), g.plan_to_dot());
    let count = |text: &str, part| text.matches(part).count();
    assert_eq!(
        [
            count(&tape, "Tanh"),
            count(&tape, "->"),
            count(&plan, "Tanh × 3"),
            count(&plan, "constant × 3"),
            count(&plan, "->")
        ],
        [3, 12, 1, 1, 4]
    );
    for picture in [tape, plan] {
        assert!(picture.contains(r#"[label="a\"];b [x=\\N &amp;amp;\\n\n[1, 1]""#), "{picture}");
    }
    g.clear();
    g.scalar(1.0);
    assert!(!g.plan_to_dot().contains("->"), "the last tape's plan is gone");
    Ok(())
}

#[test]
fn a_profile_counts_the_work_and_says_why_nodes_did_not_batch() -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let layers = [Linear::new(parameters, "a", 8, 8)?, Linear::new(parameters, "b", 8, 8)?];
    let (odd, before) = (Block::new("say \"hi\"", |[x]| [x.exp()]), layers[0].weight.value());
    let mut benchmark = Benchmark::new(|g| {
        let chains = (0..4).map(|_| (0..3).fold(g.variable(&[0.5; 8]), |h, _| h.tanh()));
        let outputs = chains.enumerate().map(|(index, h)| layers[index / 3].apply(h));
        let sizes = [2, 3].map(|len| g.variable(&vec![1.0; len]).sigmoid());
        odd.call([g.concat(outputs.chain(sizes))])[0]
    });
    let profile = benchmark.profile()?;
    let kinds = |op| profile.kinds.iter().filter(move |kind| kind.op == op);
    let reasons = |op| kinds(op).flat_map(|kind| &kind.reasons).cloned().collect::<String>();
    assert_eq!(
        kinds("Tanh").map(|kind| (&kind.batches[..], kind.flops)).collect::<Vec<_>>(),
        [(&[4; 3][..], 2 * 12 * 8)]
    );
    assert_eq!(kinds("linear").map(|kind| kind.flops).sum::<u64>(), 3 * 4 * 2 * 8 * 8);
    assert_eq!(kinds("Concat").map(|kind| kind.bytes_copied).sum::<u64>(), 2 * 37 * 4);
    assert_eq!(reasons("Tanh"), "3 of its nodes each need the one before");
    assert!(
        reasons("linear").ends_with(r#"operand 1 is parameter "b.weight", not parameter "a.weight""#),
        "{profile}"
    );
    assert!(reasons("Sigmoid").ends_with("operand 0 is [3], not [2]"), "{profile}");
    assert_eq!(profile.to_string().contains("debug build"), cfg!(debug_assertions));

    let trace: serde_json::Value = serde_json::from_str(&profile.chrome_trace()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events.iter().filter(|event| event["name"] == "say \"hi\"").count(), 2);
    assert_eq!(events.len(), 2 * profile.kinds.iter().map(|kind| kind.batches.len()).sum::<usize>());

    assert_eq!((benchmark.steps(3)?.update, layers[0].weight.value()), (Duration::ZERO, before.clone()));
    let mut optimizer = Optimizer::new(Sgd::new(0.01));
    benchmark.with_update(|gradients| optimizer.step(gradients)).steps(1)?;
    assert_ne!(layers[0].weight.value(), before);

    let read = Benchmark::new(|g| {
        g.padd([1.0, 2.0].map(|x| g.variable(&[x]).tanh()).map(|y| y * y.scalar().unwrap()))
    })
    .profile()?;
    assert!(read.to_string().contains("values were read 2 times"), "{read}");
    Ok(())
}

#[test]
fn the_first_nan_or_infinity_is_laid_to_its_node_and_line() -> Result<()> {
    let g = Graph::new();
    let (x, mask) = (g.variable(&[1.0, 0.0, -1.0]), g.constant(&[0.0, f64::NEG_INFINITY, 0.0]));
    let found = |loss: Var| {
        let error = loss.check_finite().unwrap_err();
        std::assert_matches!(error.fault(), Fault::NonFinite { .. });
        (error.op(), error.location().line(), error.fault().to_string())
    };
    let at = |op, line: u32, text: &str| (op, line, text.to_owned());
    assert_eq!(found(x.log().tanh().sum(..)), at("log", line!(), "its value has NaN at [2]"));
    assert_eq!(found((1.0 / x).sigmoid()), at("div", line!(), "its value has inf at [1]"));
    assert_eq!(found((x * x).sqrt().exp()), at("sqrt", line!(), "its gradient for operand 0 has inf at [1]"));
    assert_eq!(found((x + mask) * x), at("mul", line!(), "its value has NaN at [1]"));
    assert_eq!(found(x + mask).0, "constant");
    let broken = Parameter::new("broken", &[f32::NAN])?;
    assert!((g.parameter(&broken) * x).check_finite().unwrap_err().to_string().contains("\"broken\""));

    (x + mask).softmax(0).check_finite()?;
    assert_eq!(x.grad()?, array![0.0, 0.0, 0.0].into_dyn(), "no gradient is changed");

    let block = Block::new("cell", |[x]| [x.exp() * x.sqrt()]);
    assert_eq!(found(block.call([x])[0]).0, "cell");
    let unfused = Graph::with(Settings { fusion: false, ..Settings::default() });
    assert_eq!(found(block.call([unfused.constant(&[-1.0])])[0]).0, "sqrt");
    Ok(())
}

#[test]
fn benchmark_computes_each_of_equal_examples() -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let (table, layer) =
        (Embedding::new(parameters, "table", 2, 4)?, Linear::new(parameters, "layer", 4, 4)?);
    let inputs: [&dyn for<'g> Fn(&'g Graph) -> Var<'g>; 3] =
        [&|g| g.zeros(&[4]), &|g| g.full(&[4], 0.5), &|g| table.lookup(g, 0)];
    for input in inputs {
        let profile = Benchmark::new(|g| g.padd((0..8).map(|_| layer.apply(input(g)).tanh()))).profile()?;
        let kinds = profile.kinds.iter().filter(|kind| ["linear", "Tanh"].contains(&kind.op));
        assert_eq!(Vec::from_iter(kinds.map(|kind| &kind.batches[..])), [[8], [8]], "{profile}");
    }
    Ok(())
}

#[test]
fn benchmark_settings_keep_training_mode() -> Result<()> {
    let mut modes = Vec::new();
    let benchmark = Benchmark::new(|g| {
        modes.push(g.settings().mode);
        g.variable(&[1.0])
    });
    let mut benchmark = benchmark.with_settings(Settings { fusion: false, ..Settings::default() });
    benchmark.steps(1)?;
    benchmark.with_mode(Mode::Evaluate).steps(1)?;
    assert_eq!(modes, [Mode::Train { seed: 0 }, Mode::Evaluate]);
    Ok(())
}

#[test]
fn running_statistics_do_not_replace_the_plan() -> Result<()> {
    let norm = BatchNorm::for_vectors(&mut Parameters::new(1), "norm", 1)?;
    let describe_plan = |has_statistics: bool| -> Result<_> {
        let g = Graph::training(1);
        let (weight, bias, x) =
            (g.parameter(&norm.weight), g.parameter(&norm.bias), g.constant(&array![[1.0], [3.0]]));
        let output = if has_statistics { norm.apply(x) } else { x.batch_norm(weight, bias, norm.eps).output };
        output.tanh().sum(..).backward()?;
        assert!(g.plan_to_dot().contains("Tanh"));
        Ok(g.batches())
    };
    assert_eq!(describe_plan(true)?, describe_plan(false)?);
    Ok(())
}

//! Checkpoint files: what they keep, what they refuse, and that version 1 stays readable.

#[path = "support/classifier.rs"]
mod classifier;
#[path = "../crates/data/tests/common/mutation.rs"]
mod mutation;
#[path = "../crates/data/tests/common/scarcity.rs"]
mod scarcity;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::Result;
use approx::assert_relative_eq;
use classifier::{Classifier, examples};
use lockgrad::data::npz;
use lockgrad::ndarray::{Array1, Array2, ArrayD, arr0, array};
use lockgrad::nn::{Differences, Method};
use lockgrad::prelude::*;
use lockgrad::{Mode, Precision, UpdateRule};
use rand::SeedableRng;
use tempfile::tempdir;

const VERSION_1: &str = "tests/checkpoints/version-1.safetensors";

fn contents(checkpoint: &Checkpoint) -> Vec<(String, Precision, ArrayD<u64>)> {
    let entry = |(name, tensor): (&str, &Parameter)| {
        (name.to_owned(), tensor.precision(), tensor.value_as::<f64>().mapv(f64::to_bits))
    };
    let mut entries: Vec<_> = checkpoint.weights().map(entry).collect();
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    entries
}

/// The text of an error, which must point at this file.
#[track_caller]
fn refusal<T>(outcome: lockgrad::Result<T>) -> String {
    let error = outcome.err().expect("it should be refused");
    assert_eq!(error.location().file(), file!(), "{error}");
    error.to_string()
}

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn a_file_keeps_every_bit_and_equal_checkpoints_are_equal_files() -> Result<()> {
    let folder = tempdir()?;
    let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
    let checkpoint = Checkpoint::default()
        .with_array("odd \"name\"\n名", &[f32::NAN, -0.0, 1e-45])?
        .with_array("wide", array![[0.1f64, 0.2], [0.3, f64::INFINITY]].t())?
        .with_array("scalar", &arr0(2.0f32))?
        .with_array("empty", &Array2::<f32>::zeros((0, 3)))?
        .with("optimizer", &(u64::MAX, 0.1 + 0.2, "a\0b".to_owned()))?;
    checkpoint.save(&first)?;
    let opened = Checkpoint::open(&first)?;
    assert_eq!(contents(&opened), contents(&checkpoint));
    assert_eq!(opened.get::<(u64, f64, String)>("optimizer")?, (u64::MAX, 0.1 + 0.2, "a\0b".into()));
    opened.save(&second)?;
    assert_eq!(fs::read(first)?, fs::read(second)?);

    assert!(refusal(opened.get::<u8>("optimizer")).contains("not as expected"));
    assert!(refusal(opened.get::<u8>("width")).contains("no value \"width\""));
    assert!(refusal(opened.clone().with("rate", &f64::NAN)).contains("could not be read back"));
    assert!(refusal(opened.save(folder.path().join("no/such/folder"))).contains("no/such/folder"));
    Ok(())
}

#[test]
fn a_failed_load_lists_every_difference_and_changes_nothing() -> Result<()> {
    let (model, other) = (Classifier::new(1)?, Classifier::new(2)?);
    let (before, whole) = (model.values(), Checkpoint::of(&other.parameters)?);
    let partial = whole.renamed(|name| Some(name.replace("output.bias", "head.bias")))?;
    let wrong = partial.clone().with_array("output.weight", &Array2::<f32>::zeros((4, 3)))?;
    let message = refusal(wrong.load(&model.parameters));
    let lines = [
        "  missing    \"output.bias\"",
        "  extra      \"head.bias\"",
        "  misshapen  \"output.weight\" is [4, 3], and the model's is [3, 4]",
    ];
    assert!(message.lines().skip(1).eq(lines), "{message}");
    refusal(wrong.load_some(&model.parameters));
    refusal(partial.load(&model.parameters));
    refusal(Checkpoint::default().load_some(&model.parameters));
    assert_eq!(model.values(), before);

    let want = Differences {
        missing: vec!["output.bias".into()],
        extra: vec!["head.bias".into()],
        misshapen: vec![],
    };
    assert_eq!(partial.load_some(&model.parameters)?, want);
    assert_eq!(model.values(), [&other.values()[..6], &before[6..]].concat());
    Ok(())
}

#[test]
fn a_tied_weight_needs_one_name_and_refuses_two_values() -> Result<()> {
    let mut parameters = Parameters::new(1);
    let weight = parameters.add("first", &[2], Init::Constant(0.0))?;
    parameters.tie("second", &weight)?;
    let one = Checkpoint::default().with_array("second", &[1.0f32, 2.0])?;
    assert!(refusal(one.clone().with_array("first", &[1.0f32, 3.0])?.load(&parameters)).contains("tied"));
    assert_eq!(weight.value().sum(), 0.0);
    one.load(&parameters)?;
    assert_eq!(weight.value().sum(), 3.0);
    Ok(())
}

/// Two states of this method have one name.
#[derive(Debug)]
struct Repeats;

impl Method for Repeats {
    fn name(&self) -> &'static str {
        "Repeats"
    }

    fn rate(&self) -> f64 {
        0.1
    }

    fn rule(&self) -> UpdateRule {
        UpdateRule::new(["sum", "sum"], |weight, gradient, [a, b], [rate]| {
            (weight - rate * gradient, [a + gradient, b])
        })
    }
}

#[test]
fn names_cannot_collide() -> Result<()> {
    let model = Classifier::new(1)?;
    let checkpoint = Checkpoint::of(&model.parameters)?;
    for name in ["lockgrad.best.words.weight", "__metadata__"] {
        assert!(refusal(checkpoint.clone().with_array(name, &[0.0f32])).contains("reserved"));
        let rule = |old: &str| (old == "words.weight").then(|| name.to_owned());
        assert!(refusal(checkpoint.clone().renamed(rule)).contains("reserved"));
    }
    assert!(refusal(checkpoint.clone().renamed(|_| Some("same".into()))).contains("both"));
    let mut trainer = Trainer::new(Repeats);
    trainer.step(&examples(), |g, example| model.loss(g, example))?;
    assert!(refusal(checkpoint.with_trainer(&trainer, &model.parameters)).contains("two states"));
    Ok(())
}

#[test]
fn second_optimizer_is_an_error() -> Result<()> {
    let (model, other, directory) = (Classifier::new(1)?, Classifier::new(2)?, tempdir()?);
    let (first, second) = (trainer(), trainer());
    let checkpoint = Checkpoint::default().with_trainer(&first, &model.parameters)?.with("epoch", &1)?;
    let copy = || checkpoint.clone();
    assert!(refusal(copy().with_trainer(&second, &model.parameters)).contains("another optimizer"));
    assert!(
        refusal(copy().with_optimizer(&second.optimizer, &model.parameters)).contains("another optimizer")
    );

    // The same optimizer may be added again, and one that was read from a file may be replaced.
    copy()
        .with_trainer(&first, &model.parameters)?
        .with("epoch", &1)?
        .save(directory.path().join("model"))?;
    let opened = Checkpoint::open(directory.path().join("model"))?;
    let updated = opened.with("epoch", &3)?.with_trainer(&second, &other.parameters)?;
    assert_eq!(updated.get::<u8>("epoch")?, 3);
    assert_eq!(contents(&updated), contents(&Checkpoint::of(&other.parameters)?));
    Ok(())
}

#[test]
fn values_that_json_would_change_are_errors_at_any_depth() -> Result<()> {
    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    enum Nested {
        Newtype(Option<f32>),
        Tuple(u8, Vec<Option<f64>>),
        Struct { map: BTreeMap<String, (u128, Option<f64>)> },
    }
    let make_values = |x: f64| {
        let map = BTreeMap::from([("key".to_owned(), (1, Some(x)))]);
        [Nested::Newtype(Some(x as f32)), Nested::Tuple(1, vec![None, Some(x)]), Nested::Struct { map }]
    };
    for number in [f64::INFINITY, f64::NEG_INFINITY, f64::NAN] {
        for value in make_values(number) {
            let message = refusal(Checkpoint::default().with("value", &value));
            assert!(message.contains(&format!("JSON cannot represent {number}")), "{message}");
        }
    }
    assert!(refusal(Checkpoint::default().with("value", &vec![Some(None::<u8>)])).contains("Some(None)"));
    let value = (make_values(0.5), Some(Some(1)), Some(vec![None::<u8>]));
    assert_eq!(value, Checkpoint::default().with("value", &value)?.get("value")?);
    Ok(())
}

/// Returns two weights whose product is 1 before and after loading any of the checkpoints.
fn make_reciprocal_weights() -> Result<(Parameters, [Parameter; 2], [Checkpoint; 2])> {
    let mut parameters = Parameters::new(1);
    let weights = ["first", "second"].map(|name| parameters.add(name, &[1], Init::Constant(1.0)).unwrap());
    let make_checkpoint =
        |x: f32| Checkpoint::default().with_array("first", &[x])?.with_array("second", &[1.0 / x]);
    Ok((parameters, weights, [make_checkpoint(2.0)?, make_checkpoint(8.0)?]))
}

#[test]
fn tape_that_overlaps_loads_keeps_the_old_weights() -> Result<()> {
    let (parameters, [first, second], checkpoints) = make_reciprocal_weights()?;
    let (mut g, unrelated) = (Graph::inference(), Graph::new());
    unrelated.parameter(&Parameter::new("unrelated", &[0.0f32])?);
    let hidden = g.parameter(&first);
    checkpoints.iter().try_for_each(|checkpoint| checkpoint.load(&parameters))?;
    assert_eq!([hidden.scalar()?, g.parameter(&second).scalar()?], [1.0, 1.0]);
    assert_eq!(unrelated.parameter(&second).scalar()?, 0.125);
    g.clear();
    assert_eq!([g.parameter(&first).scalar()?, g.parameter(&second).scalar()?], [8.0, 0.125]);
    Ok(())
}

#[test]
fn concurrent_loads_and_steps_are_atomic() -> Result<()> {
    let (parameters, [first, second], checkpoints) = make_reciprocal_weights()?;
    // Each step moves the weights from (2, 1/2) to (1, 1).
    let mut trainer = Trainer::new(Sgd::new(1.0));
    let change_weights = || {
        for _ in 0..3000 {
            checkpoints.iter().rev().try_for_each(|checkpoint| checkpoint.load(&parameters))?;
            trainer.step(&[()], |g, ()| g.parameter(&first) - g.parameter(&second) * 0.5)?;
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let writer = scope.spawn(change_weights);
        let mut g = Graph::inference();
        while !writer.is_finished() {
            assert_eq!((g.parameter(&first) * g.parameter(&second)).scalar()?, 1.0);
            g.clear();
            let copy = Checkpoint::of(&parameters)?;
            assert_eq!(copy.weights().map(|(_, weight)| weight.value()[0]).product::<f32>(), 1.0);
        }
        writer.join().unwrap()
    })
}

#[test]
fn a_state_of_training_never_outlives_what_it_belongs_to() -> Result<()> {
    let (model, saved, folder) = (Classifier::new(1)?, Checkpoint::open(VERSION_1)?, tempdir()?);
    // The shapes still fit, but each bias would get the other's states.
    let swap = |name: &str| match name {
        "reader.bias_ih_l0" => Some("reader.bias_hh_l0".to_owned()),
        "reader.bias_hh_l0" => Some("reader.bias_ih_l0".to_owned()),
        _ => Some(name.to_owned()),
    };
    let (swapped, before) = (saved.clone().renamed(swap)?, model.values());
    assert_eq!(swapped.get::<Vocabulary>("words")?, vocabulary());
    assert!(refusal(swapped.resume(&mut trainer(), &model.parameters)).contains("no trainer"));
    let mut other = Trainer::new(Sgd::new(0.1));
    assert!(refusal(saved.resume(&mut other, &model.parameters)).contains("trained by Adam"));
    assert_eq!((model.values(), other.steps()), (before, 0));

    let files = [("reused", saved), ("new", Checkpoint::default().with("words", &vocabulary())?)].map(
        |(name, base)| {
            base.with_trainer(&other, &model.parameters).unwrap().save(folder.path().join(name)).unwrap();
            fs::read(folder.path().join(name)).unwrap()
        },
    );
    assert!(files[0] == files[1]);
    Ok(())
}

#[test]
fn damaged_cut_and_foreign_files_are_refused() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("model.safetensors");
    let open = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        Checkpoint::open(&path)
    };
    assert!(refusal(Checkpoint::open(&path)).contains("model.safetensors"));
    let checkpoint = Checkpoint::default().with_array("weight", &[1.0f32, 2.0, 3.0])?.with("width", &35)?;
    checkpoint.save(&path)?;
    let whole = fs::read(&path)?;
    for len in 0..whole.len() {
        assert!(refusal(open(&whole[..len])).contains("model.safetensors: it is cut short"));
    }
    // A flipped bit may pass only where it changes nothing that is read.
    for bit in 0..8 * whole.len() {
        let mut bytes = whole.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        if let Ok(opened) = open(&bytes) {
            assert_eq!(
                (contents(&opened), opened.get("width").ok()),
                (contents(&checkpoint), Some(35)),
                "bit {bit}"
            );
        }
    }
    assert!(refusal(open(&[&whole[..whole.len() - 1], &[0]].concat())).contains("checksum"));
    assert!(refusal(open(b"word\ttag\nThe\tDET\n")).contains("not safetensors"));
    let long = [&100_000_001u64.to_le_bytes()[..], b"{}"].concat();
    assert!(refusal(open(&long)).contains("a header of 100000001 bytes is past the limit"));
    assert!(
        refusal(open(&file(&format!("{{\"a\":{}", "[".repeat(100_000)), &[]))).contains("recursion limit")
    );
    assert!(
        refusal(Checkpoint::find(path.join("below"), &mut trainer())).contains("model.safetensors/below")
    );
    assert!(refusal(open(&file(r#"{"__metadata__":{"lockgrad.version":"2"}}"#, &[]))).contains("version 2"));
    // Tensors that end just short of 2⁶⁴ bytes, so that adding the header's length overflows.
    let size = u64::MAX / 8;
    let tensor = |at: u64| {
        format!(
            r#""{at}":{{"dtype":"U8","shape":[{size}],"data_offsets":[{},{}]}}"#,
            at * size,
            (at + 1) * size
        )
    };
    let vast = file(&format!("{{{}}}", Vec::from_iter((0..8).map(tensor)).join(",")), &[0; 3]);
    assert!(refusal(open(&vast)).contains(&format!("tensors take {} bytes, and there are 3", 8 * size)));
    let complex = file(r#"{"z":{"dtype":"C64","shape":[1],"data_offsets":[0,8]}}"#, &[0; 8]);
    assert!(refusal(open(&complex)).contains("\"z\": elements of the type C64"));
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90868376\n";
    assert!(refusal(open(pointer)).contains("Git LFS pointer"));
    let index =
        serde_json::json!({"metadata": {"total_size": 8}, "weight_map": {"w": "model-1.safetensors"}});
    for text in [format!("{index}"), format!("{index:#}")] {
        assert!(refusal(open(text.as_bytes())).contains("shard index"));
    }
    npz::write(&path, [("weight", array![1.0f32])])?;
    assert!(refusal(Checkpoint::open(&path)).contains("zip archive"));
    Ok(())
}

#[test]
fn integers_of_every_type_are_read() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("integers.safetensors");
    for bits in [8, 16, 32, 64] {
        let (size, range) = (bits / 8, (1u128 << bits) as f64);
        let data = [&3u64.to_le_bytes()[..size], &(-2i64).to_le_bytes()[..size]].concat();
        for (kind, second) in [("I", -2.0), ("U", range - 2.0)] {
            let header =
                format!(r#"{{"x":{{"dtype":"{kind}{bits}","shape":[2],"data_offsets":[0,{}]}}}}"#, 2 * size);
            fs::write(&path, file(&header, &data))?;
            let want = Checkpoint::default().with_array("x", &[3.0, second])?;
            assert_eq!(contents(&Checkpoint::open(&path)?), contents(&want), "{kind}{bits}");
        }
    }
    Ok(())
}

#[test]
fn no_fault_in_a_file_makes_resuming_panic() -> Result<()> {
    let (model, folder, mut whole) = (Classifier::new(1)?, tempdir()?, fs::read(VERSION_1)?);
    // Without its checksum, so that the faults get further.
    let key = whole.windows(17).position(|key| key == b"lockgrad.checksum").unwrap();
    whole[key] = b'x';
    let (len, rest) = whole.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    let (path, random) = (folder.path().join("model"), &mut rand::rngs::Xoshiro256PlusPlus::seed_from_u64(1));
    let mut outcomes = [0; 2];
    for _ in 0..2000 {
        fs::write(&path, file(&String::from_utf8_lossy(&mutation::mutated(header, random)), data))?;
        let outcome =
            Checkpoint::open(&path).and_then(|saved| saved.resume(&mut trainer(), &model.parameters));
        outcomes[usize::from(outcome.is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 20), "{outcomes:?} are refused and resumed");
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn too_little_memory_is_an_error() {
    #[track_caller]
    fn runs_out<T>(work: impl FnMut() -> lockgrad::Result<T>) {
        let errors = scarcity::errors_until_it_fits(work);
        assert!(errors.len() > 4, "the checkpoint is too small to show much");
        assert!(
            errors.iter().all(|error| matches!(error.fault(), lockgrad::Fault::OutOfMemory(_))),
            "{errors:?}"
        );
    }
    scarcity::with_little_memory(|| {
        let (mut parameters, folder) = (Parameters::new(1), tempdir().unwrap());
        let path = folder.path().join("model.safetensors");
        let weight = parameters.add("first", &[500_000], Init::Constant(1.0)).unwrap();
        parameters.tie("second", &weight).unwrap();
        let words: Vocabulary = (0..30_000).map(|number| format!("word {number}")).collect();
        runs_out(|| Checkpoint::of(&parameters)?.save(&path));
        runs_out(|| Checkpoint::open(&path)?.load(&parameters));
        runs_out(|| Checkpoint::default().with("words", &words)?.save(&path));
        runs_out(|| Checkpoint::open(&path)?.get::<Vocabulary>("words"));

        let lie = r#"{"x":{"dtype":"U8","shape":[99999999999],"data_offsets":[0,99999999999]}}"#;
        for bytes in [file(lie, &[0]), [&100_000_000u64.to_le_bytes()[..], b"{}"].concat()] {
            fs::write(&path, bytes).unwrap();
            assert!(refusal(Checkpoint::open(&path)).contains("cut short"));
        }
    });
}

#[test]
fn weights_go_out_to_npz_and_come_back() -> Result<()> {
    let (model, twin, folder) = (Classifier::new(1)?, Classifier::new(2)?, tempdir()?);
    let path = folder.path().join("weights.npz");
    npz::write(
        &path,
        Checkpoint::of(&model.parameters)?.weights().map(|(name, weight)| (name, weight.value())),
    )?;
    let arrays = npz::read::<f32>(&path)?;
    arrays
        .iter()
        .try_fold(Checkpoint::default(), |all, (name, array)| all.with_array(name, array))?
        .load(&twin.parameters)?;
    assert_eq!(twin.values(), model.values());
    Ok(())
}

#[test]
fn a_process_that_is_killed_while_saving_leaves_a_whole_file() -> Result<()> {
    const LEN: usize = 1 << 20;
    let version =
        |number: u8| Checkpoint::default().with_array("weight", &Array1::from_elem(LEN, f32::from(number)));
    if let Some(path) = env::var_os("LOCKGRAD_TEST_SAVES_AT") {
        // The child does nothing but save. Its rounds are limited in case the parent dies first.
        let versions = [version(1)?, version(2)?];
        println!("saving");
        return Ok(versions.iter().cycle().take(2000).try_for_each(|checkpoint| checkpoint.save(&path))?);
    }
    let folder = tempdir()?;
    let path = folder.path().join("model.safetensors");
    version(0)?.save(&path)?;
    for round in 0..12 {
        let mut child = Command::new(env::current_exe()?)
            .args(["--nocapture", "a_process_that_is_killed_while_saving"])
            .env("LOCKGRAD_TEST_SAVES_AT", &path)
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        assert!(lines.any(|line| line.ends_with("saving")));
        // This only spreads the kills over the stages of a save.
        thread::sleep(Duration::from_millis(4 * round));
        child.kill()?;
        assert!(!child.wait()?.success());
        let weight = Checkpoint::open(&path)?.weights().next().unwrap().1.value();
        assert!(weight.len() == LEN && weight.iter().all(|&x| x == weight[0]));
    }
    Ok(())
}

fn vocabulary() -> Vocabulary {
    ["the", "cat", "sat", "on", "a", "naïve", "\"mat\""].into_iter().collect()
}

fn trainer() -> Trainer {
    Trainer::new(
        Optimizer::new(Adam::new(0.05)).with_schedule(Schedule::warm_up(4).then(4, Schedule::decay(12))),
    )
}

/// The file was saved in the third epoch, and must never be written again. The figures are those of the same run
/// without a stop.
#[test]
fn version_1_loads_whole_and_trains_on() -> Result<()> {
    let (model, examples, saved, mut resumed) =
        (Classifier::new(2)?, examples(), Checkpoint::open(VERSION_1)?, trainer());
    assert_eq!(saved.get::<Vocabulary>("words")?, vocabulary());
    saved.resume(&mut resumed, &model.parameters)?;
    assert_eq!((resumed.steps(), resumed.settings().mode), (7, Mode::Train { seed: 9 }));
    assert_relative_eq!(resumed.optimizer.rate(), 0.05 * 9.0 / 12.0);

    let (model, folder) = (Classifier::new(3)?, tempdir()?);
    let path = folder.path().join("run.safetensors");
    fs::write(&path, fs::read(VERSION_1)?)?;
    let history = Fit::new(4, 4)
        .seed(5)
        .quiet()
        .validate(|trainer| Ok([("dev loss", trainer.mean(&examples, |g, example| model.loss(g, example))?)]))
        .stop_early(Best::Lowest, 3)
        .checkpoint(&path, Checkpoint::default())
        .run(&mut trainer(), &model.parameters, &examples, |g, example| model.loss(g, example))?;
    let figures: Vec<[f64; 2]> = history.epochs.iter().map(|epoch| [epoch.loss, epoch.scores[0].1]).collect();
    let want = array![[1.113695, 1.083787], [1.099616, 1.031415], [1.033689, 0.996917], [1.054114, 0.971552]];
    assert_relative_eq!(Array2::from(figures), want, epsilon = 1e-5);
    assert_eq!(Checkpoint::open(&path)?.get::<Vocabulary>("words")?, vocabulary());
    Ok(())
}

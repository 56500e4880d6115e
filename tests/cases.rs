//! Checks lockgrad against reference values from other implementations, through its public API.
//!
//! Each case runs in `f32` and `f64`, on every instruction set, with its inputs as variables and as
//! parameters: alone, with batching off, and on one tape with a copy of itself and with other cases.
//!
//! `LOCKGRAD_CASES=DIR cargo test --release --test cases` runs every `.jsonl` file of `DIR` instead of the
//! bundled ones.

#[path = "support/optim.rs"]
mod optim;
#[path = "support/steps.rs"]
mod steps;

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use lockgrad::ndarray::ArrayD;
use lockgrad::{Graph, Isa, Parameter, Precision, Settings, Var};
use serde_json::Value;
use steps::Uncallable;

/// The fields of inputs and outputs that are read here. Any other is a failure, not a silent pass.
const KNOWN_FIELDS: &[&str] = &[
    "name",
    "shape",
    "data",
    "requires_grad",
    "grad",
    "seed",
    "direction",
    "curvature_seed",
    "curvature",
    "hvp",
];

/// How many cases share a tape.
const CROWD: usize = 24;

struct Case {
    name: String,
    json: Value,
}

#[derive(Clone, Copy, Debug)]
struct Way {
    settings: Settings,
    inputs_are_parameters: bool,
}

/// A case on a tape.
struct Recorded<'g> {
    vars: HashMap<String, Var<'g>>,
    /// Kept alive, as a model would keep them.
    _parameters: Vec<Parameter>,
}

fn list<'a>(json: &'a Value, field: &str) -> &'a [Value] {
    json[field].as_array().map_or(&[], Vec::as_slice)
}

fn text(json: &Value) -> &str {
    json.as_str().unwrap_or_default()
}

/// One field of an input or output, in that tensor's shape.
fn array(tensor: &Value, field: &str) -> Result<Option<ArrayD<f64>>> {
    let Some(data) = tensor.get(field) else { return Ok(None) };
    let (shape, data) =
        steps::indices(&tensor["shape"]).zip(steps::numbers(data)).context("a malformed tensor")?;
    Ok(Some(ArrayD::from_shape_vec(shape, data)?))
}

impl Case {
    fn is_refusal(&self) -> bool {
        self.json["error"] == true
    }

    fn tensors(&self) -> impl Iterator<Item = &Value> {
        list(&self.json, "inputs").iter().chain(list(&self.json, "outputs"))
    }

    /// Records the steps. `None` means that the last one was refused, as it had to be.
    fn record<'g>(&self, g: &'g Graph, way: Way) -> Result<Option<Recorded<'g>>> {
        let (mut vars, mut parameters) = (HashMap::new(), Vec::new());
        for input in list(&self.json, "inputs") {
            let (name, data) = (text(&input["name"]), array(input, "data")?.context("an input has no data")?);
            let var = if input["requires_grad"] != true {
                g.constant(&data)
            } else if way.inputs_are_parameters {
                parameters.push(Parameter::new(name, &data)?);
                g.parameter(&parameters[parameters.len() - 1])
            } else {
                g.variable(&data)
            };
            vars.insert(name.to_owned(), var);
        }
        let steps = list(&self.json, "steps");
        for (number, step) in (1..).zip(steps) {
            let args = list(step, "args").iter().map(|name| vars.get(text(name)).copied());
            let args = args.collect::<Option<Vec<_>>>().context("a step names an unknown value")?;
            let must_be_refused = self.is_refusal() && number == steps.len();
            let results = match steps::record(g, text(&step["op"]), &args, &step["attrs"]) {
                Ok(results) => results,
                Err(Uncallable::Attribute(_)) if must_be_refused => return Ok(None),
                Err(error) => return Err(error.into()),
            };
            match g.evaluate([]) {
                Err(error) if must_be_refused => {
                    ensure!(
                        error.location().file().ends_with("steps.rs"),
                        "the error is not at the caller: {error}"
                    );
                    return Ok(None);
                }
                outcome => outcome?,
            }
            ensure!(results.len() == list(step, "out").len() || must_be_refused, "{} results", results.len());
            vars.extend(list(step, "out").iter().map(|name| text(name).to_owned()).zip(results));
        }
        ensure!(!self.is_refusal(), "the last step was not refused");
        Ok(Some(Recorded { vars, _parameters: parameters }))
    }

    fn compare(
        &self,
        tensor: &Value,
        field: &str,
        precision: Precision,
        got: impl FnOnce() -> lockgrad::Result<ArrayD<f64>>,
    ) -> Result<()> {
        let Some(want) = array(tensor, field)? else { return Ok(()) };
        let (got, name) = (got()?, text(&tensor["name"]));
        ensure!(got.shape() == want.shape(), "{field} of {name} has the shape {:?}", got.shape());
        self.agree(got.iter().zip(&want), precision).with_context(|| format!("{field} of {name}"))
    }

    fn agree<'a>(&self, pairs: impl Iterator<Item = (&'a f64, &'a f64)>, precision: Precision) -> Result<()> {
        let tolerance =
            self.json["tol"].as_f64().unwrap_or(if precision == Precision::F32 { 1e-4 } else { 1e-9 });
        for (index, (&got, &want)) in pairs.enumerate() {
            let close = want.is_finite() && (got - want).abs() <= tolerance * (1.0 + want.abs());
            ensure!(
                close || got == want || (got.is_nan() && want.is_nan()),
                "element {index} is {got}, not {want}"
            );
        }
        Ok(())
    }

    /// Whether it is of an optimizer, clipping or a schedule.
    fn is_update(&self) -> bool {
        self.json["op"].is_string()
    }

    fn verify_update(&self, settings: Settings) -> Result<()> {
        optim::check(&self.json, settings, &|got, want| {
            let want =
                steps::numbers(want).filter(|want| want.len() == got.len()).context("the lengths differ")?;
            self.agree(got.iter().zip(&want), settings.precision)
        })
    }

    fn verify(&self, recorded: &Recorded, precision: Precision) -> Result<()> {
        for output in list(&self.json, "outputs") {
            let var = recorded.var(output)?;
            ensure!(
                Some(var.shape()?) == steps::indices(&output["shape"]).as_deref(),
                "the shape is {:?}",
                var.shape()?
            );
            self.compare(output, "data", precision, || var.value_as())?;
        }
        for input in list(&self.json, "inputs") {
            let var = recorded.var(input)?;
            self.compare(input, "grad", precision, || var.grad_as())?;
            self.compare(input, "curvature", precision, || var.curvature_as())?;
        }
        ensure!(recorded.vars.values().all(|var| var.locks() == 0), "a lock was not released");
        Ok(())
    }

    /// Records the gradients as nodes, and their own gradients along the directions.
    fn verify_as_nodes(&self, g: &Graph, recorded: &Recorded, precision: Precision) -> Result<()> {
        let given = |tensors: &str, field: &str| -> Result<Vec<_>> {
            let pairs = list(&self.json, tensors)
                .iter()
                .map(|tensor| Ok(Some(recorded.var(tensor)?).zip(array(tensor, field)?)));
            Ok(pairs
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .flatten()
                .map(|(var, array)| (var, g.constant(&array)))
                .collect())
        };
        let inputs = list(&self.json, "inputs");
        let vars = inputs.iter().map(|input| recorded.var(input)).collect::<Result<Vec<_>>>()?;
        let seeds = given("outputs", "seed")?;
        let (gradients, directions) = (g.gradients(&seeds, &vars), given("inputs", "direction")?);
        let loss = g.padd(seeds.iter().map(|&(output, seed)| output.pdot(seed)).chain([g.zeros(&[1])]));
        let mut products = loss.hvp(&directions).into_iter();
        for (input, gradient) in inputs.iter().zip(gradients) {
            self.compare(input, "grad", precision, || gradient.value_as()).context("as a node")?;
            let product = input.get("direction").and_then(|_| products.next());
            ensure!(product.is_some() || input.get("hvp").is_none(), "an hvp has no direction");
            self.compare(input, "hvp", precision, || product.expect("it was checked").value_as())?;
        }
        Ok(())
    }
}

impl<'g> Recorded<'g> {
    fn var(&self, tensor: &Value) -> Result<Var<'g>> {
        self.vars.get(text(&tensor["name"])).copied().context("an output that no step makes")
    }
}

/// Runs `cases` on one tape, with one backward and one curvature pass, and gives the verdict on each.
fn run_together(cases: &[&Case], way: Way) -> Result<Vec<Result<()>>> {
    if let [case] = cases
        && case.is_update()
    {
        return Ok(vec![case.verify_update(way.settings)]);
    }
    let g = Graph::with(way.settings);
    let Some(recorded) = cases.iter().map(|case| case.record(&g, way)).collect::<Result<Option<Vec<_>>>>()?
    else {
        return Ok(vec![Ok(())]);
    };
    for field in ["seed", "curvature_seed"] {
        let mut seeds = Vec::new();
        for (case, recorded) in cases.iter().zip(&recorded) {
            for output in list(&case.json, "outputs") {
                seeds.extend(Some(recorded.var(output)?).zip(array(output, field)?));
            }
        }
        let seeds: Vec<_> = seeds.iter().map(|(var, seed)| (*var, seed.view())).collect();
        if field == "seed" { g.backward_from(&seeds) } else { g.backward_curvature_from(&seeds) }?;
    }
    // The locks are looked at before more is recorded.
    let (pairs, precision) = (|| cases.iter().zip(&recorded), way.settings.precision);
    let verdicts: Vec<_> = pairs().map(|(case, recorded)| case.verify(recorded, precision)).collect();
    Ok(pairs()
        .zip(verdicts)
        .map(|((case, recorded), verdict)| {
            verdict.and_then(|()| case.verify_as_nodes(&g, recorded, precision))
        })
        .collect())
}

/// The first failure of each case that has one.
#[derive(Default)]
struct Failures(BTreeMap<String, String>);

impl Failures {
    fn run(&mut self, cases: &[&Case], way: Way, company: &str) {
        let outcome = catch_unwind(AssertUnwindSafe(|| run_together(cases, way)))
            .unwrap_or_else(|_| Err(anyhow!("panicked")));
        let verdicts =
            outcome.unwrap_or_else(|error| cases.iter().map(|_| Err(anyhow!("{error}"))).collect());
        for (case, verdict) in cases.iter().zip(verdicts) {
            if let Err(error) = verdict {
                let Way { settings: Settings { precision, isa, batching, .. }, inputs_are_parameters } = way;
                let how = format!(
                    "{company}, {precision:?}, {isa}, batching: {batching}, parameters: {inputs_are_parameters}"
                );
                self.0.entry(case.name.clone()).or_insert(format!("{error:#} ({how})"));
            }
        }
    }
}

fn read_cases(folder: &Path) -> Result<Vec<Case>> {
    let entries = std::fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<PathBuf>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
    paths.sort();
    let mut cases = Vec::new();
    for path in paths {
        let file = path.file_name().unwrap_or_default().display().to_string();
        for (number, line) in
            (1..).zip(std::fs::read_to_string(&path)?.lines()).filter(|(_, line)| !line.trim().is_empty())
        {
            let json: Value = serde_json::from_str(line).with_context(|| format!("{file}:{number}"))?;
            cases.push(Case { name: format!("{} ({file}:{number})", text(&json["name"])), json });
        }
    }
    ensure!(!cases.is_empty(), "there are no cases in {}", folder.display());
    Ok(cases)
}

fn main() -> Result<ExitCode> {
    let bundled = || Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases");
    let cases = read_cases(&std::env::var_os("LOCKGRAD_CASES").map_or_else(bundled, PathBuf::from))?;

    let mut failures = Failures::default();
    for isa in Isa::available() {
        for precision in [Precision::F32, Precision::F64] {
            for inputs_are_parameters in [false, true] {
                let way = |batching| Way {
                    settings: Settings { precision, batching, isa, ..Settings::default() },
                    inputs_are_parameters,
                };
                for case in &cases {
                    failures.run(&[case], way(true), "alone");
                    failures.run(&[case], way(false), "alone");
                }
                // A mistake spoils its whole tape, so only sound cases are given company.
                let sound = |case: &&Case| {
                    !case.is_refusal() && !case.is_update() && !failures.0.contains_key(&case.name)
                };
                for crowd in cases.iter().filter(sound).collect::<Vec<_>>().chunks(CROWD) {
                    failures.run(&crowd.repeat(2), way(true), "with others");
                }
            }
        }
    }
    for case in &cases {
        let fields = case.tensors().filter_map(Value::as_object).flat_map(|tensor| tensor.keys());
        if let Some(field) = fields.map(String::as_str).find(|field| !KNOWN_FIELDS.contains(field)) {
            failures.0.entry(case.name.clone()).or_insert(format!("cannot check the field {field}"));
        }
    }

    failures.0.iter().for_each(|(name, reason)| println!("FAILED {name}: {reason}"));
    println!("{} passed, {} failed", cases.len() - failures.0.len(), failures.0.len());
    Ok(if failures.0.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

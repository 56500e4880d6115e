//! Every op and layer through the public API, on one thread and a reused graph. README.md in this folder has the method.
//!
//! `cargo bench --bench ops -- FILTER` runs criterion. `cargo bench --bench ops -- --json MILLISECONDS FILTER` times
//! each case for about that long instead, and prints it as a line of JSON for compare.py.

mod calls;
mod files;
mod passes;
#[path = "../../tests/support/steps.rs"]
mod steps;
mod table;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use criterion::Criterion;
use serde_json::json;

/// Does the work once, and says how long its timed part took.
type Timer<'a> = Box<dyn FnMut() -> Result<Duration> + 'a>;

/// In seconds, over three runs or more, after one to warm up.
fn median(mut timer: Timer, budget: Duration) -> Result<f64> {
    timer()?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed() < budget {
        times.push(timer()?);
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64())
}

fn quickly(budget: Duration, filter: &str, file: &Path) -> Result<()> {
    for case in table::cases().iter().filter(|case| case.name.contains(filter)) {
        let (timer, squares) = passes::prepare(case).context(case.name.clone())?;
        let mut line = json!(case);
        line["seconds"] = json!(median(timer, budget).context(case.name.clone())?);
        line["squares"] = json!(squares);
        println!("{line}");
    }
    for (name, prepare) in files::CASES.iter().filter(|(name, _)| name.contains(filter)) {
        println!("{}", json!({"name": name, "seconds": median(prepare(file)?, budget).context(name)?}));
    }
    Ok(())
}

/// A case that criterion's filter leaves out is never prepared.
fn measure<'a>(criterion: &mut Criterion, name: &str, prepare: impl Fn() -> Result<Timer<'a>>) {
    let mut timer = None;
    criterion.bench_function(name, |bencher| {
        let timer = timer.get_or_insert_with(|| prepare().unwrap());
        bencher.iter_custom(|count| (0..count).map(|_| timer().unwrap()).sum());
    });
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("file");
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    if let [flag, milliseconds, filter @ ..] = &args[..]
        && flag == "--json"
    {
        return quickly(Duration::from_millis(milliseconds.parse()?), &filter.join(" "), &file);
    }
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .sample_size(10)
        .configure_from_args();
    for case in &table::cases() {
        measure(&mut criterion, &case.name, || Ok(passes::prepare(case)?.0));
    }
    for (name, prepare) in files::CASES {
        measure(&mut criterion, name, || prepare(&file));
    }
    criterion.final_summary();
    Ok(())
}

//! Where the time of one step went.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::time::{Duration, Instant};

use serde_json::json;

use super::reasons::BatchingReport;
use crate::Timings;
use crate::engine::Engine;

/// The nodes of one kind in a [`Profile`]: one op, with the same attributes, weights and shapes.
#[derive(Clone, Debug)]
pub struct KindProfile {
    /// The name of the op or the block.
    pub op: &'static str,
    /// The line of its first node.
    pub location: &'static Location<'static>,
    /// The shape of each operand of its first node.
    pub operands: Vec<Vec<usize>>,
    /// The nodes in each forward batch.
    pub batches: Vec<usize>,
    /// The time of its forward kernels.
    pub forward: Duration,
    /// The time of its backward kernels.
    pub backward: Duration,
    /// Nominal floating-point operations: two for a multiply-add, and one for a pointwise op on an element. A backward
    /// pass counts as a forward one for each operand that has a gradient, up to two. It is 0 for ops without a count.
    pub flops: u64,
    /// What it moved without arithmetic, both ways.
    pub bytes_copied: u64,
    /// Why these nodes are not one batch, and why they are apart from others of the same line.
    pub reasons: Vec<String>,
}

impl KindProfile {
    /// How many nodes ran.
    pub fn nodes(&self) -> usize {
        self.batches.iter().sum()
    }

    /// The rate of its [`flops`](Self::flops), in billions a second.
    pub fn gflops(&self) -> f64 {
        self.flops as f64 / (self.forward + self.backward).as_nanos().max(1) as f64
    }
}

/// One step, kernel call by kernel call, from [`Benchmark::profile`](crate::Benchmark::profile). It prints as a table.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// The stages of the step.
    pub timings: Timings,
    /// The slowest first.
    pub kinds: Vec<KindProfile>,
    calls: Vec<Call>,
}

#[derive(Clone, Debug)]
struct Call {
    op: &'static str,
    location: &'static Location<'static>,
    pass: &'static str,
    nodes: usize,
    start: Duration,
    time: Duration,
}

impl Profile {
    pub(super) fn of(engine: &Engine, start: Instant) -> Self {
        let (signatures, report) = (&engine.recorder.signatures, BatchingReport::of(engine));
        let (mut kinds, mut calls) = (BTreeMap::new(), Vec::new());
        for event in engine.hooks.events.iter().flatten() {
            let (signature, time) = (signatures.get(event.signature), event.end - event.start);
            let (op, location) = (signature.name, report.site(event.signature));
            let row = kinds.entry(event.signature).or_insert_with(|| KindProfile {
                op,
                location,
                operands: report
                    .operands(event.signature)
                    .iter()
                    .map(|&operand| engine.recorder.get_type(operand).shape().to_vec())
                    .collect(),
                batches: Vec::new(),
                forward: Duration::ZERO,
                backward: Duration::ZERO,
                flops: 0,
                bytes_copied: 0,
                reasons: Vec::new(),
            });
            let passes = if event.is_forward {
                1
            } else {
                signature.slots.iter().filter(|slot| slot.access.is_some()).count().min(2)
            };
            row.flops += (event.row_count * passes) as u64 * signature.flops as u64;
            row.bytes_copied += (event.row_count
                * (signature.copied + event.staged_count)
                * engine.get_element_size()) as u64;
            *(if event.is_forward { &mut row.forward } else { &mut row.backward }) += time;
            row.batches.extend(event.is_forward.then_some(event.node_count));
            let pass = if event.is_forward { "forward" } else { "backward" };
            calls.push(Call {
                op,
                location,
                pass,
                nodes: event.node_count,
                start: event.start - start,
                time,
            });
        }
        let explained = |(signature, row): (_, KindProfile)| KindProfile {
            reasons: report.reasons(signature, row.batches.len()),
            ..row
        };
        let mut kinds: Vec<_> = kinds.into_iter().map(explained).collect();
        kinds.sort_by_key(|row| std::cmp::Reverse(row.forward + row.backward));
        Profile { timings: Timings::default(), kinds, calls }
    }

    /// Every kernel call, as JSON for Perfetto or `chrome://tracing`.
    pub fn chrome_trace(&self) -> String {
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let event = |call: &Call| {
            json!({
                "name": call.op, "cat": call.pass, "ph": "X", "pid": 1, "tid": 1,
                "ts": micros(call.start), "dur": micros(call.time),
                "args": {"nodes": call.nodes, "at": call.location.to_string()},
            })
        };
        let build = if cfg!(debug_assertions) { "debug" } else { "release" };
        json!({"traceEvents": self.calls.iter().map(event).collect::<Vec<_>>(), "otherData": {"build": build}}).to_string()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.kinds.iter().map(|row| row.op.chars().count()).max().unwrap_or(0).max(2);
        writeln!(
            f,
            "{:width$}  nodes  batches     sizes    forward   backward  GFLOP/s  kB copied  operands, line",
            "op"
        )?;
        for row @ KindProfile { op, batches, forward, backward, operands, location, .. } in &self.kinds {
            let (min_size, max_size) = batches.iter().fold((usize::MAX, 0), |(min_size, max_size), &size| {
                (min_size.min(size), max_size.max(size))
            });
            let sizes =
                if min_size >= max_size { max_size.to_string() } else { format!("{min_size}–{max_size}") };
            let rate = if row.flops > 0 { format!("{:.1}", row.gflops()) } else { "-".into() };
            let shapes: Vec<_> = operands.iter().take(3).map(|shape| format!("{shape:?} ")).collect();
            write!(
                f,
                "{op:width$} {:6} {:8} {sizes:>9} {forward:>10.1?} {backward:>10.1?} ",
                row.nodes(),
                batches.len()
            )?;
            let more = if operands.len() > 3 { "… " } else { "" };
            writeln!(f, "{rate:>8} {:10}  {}{more}{location}", row.bytes_copied / 1000, shapes.concat())?;
            row.reasons.iter().try_for_each(|reason| writeln!(f, "{:width$}    ↳ {reason}", ""))?;
        }
        write!(f, "{}", self.timings)
    }
}

//! Optional work between commands: timing, the search for a NaN, and poisoning of freed memory.

use std::time::Instant;

use lockgrad_kernels::{Layout, Real, Sink, Source};
use ndarray::{Dimension, indices};

use super::Program;
use crate::Fault;
use crate::backend::{Event, ExecutionHooks};
use crate::plan::Plan;
use crate::schedule::Batch;

pub(super) struct HookRunner<'a> {
    pub is_enabled: bool,
    pub checks_finite: bool,
    /// With the end of the previous command.
    events: Option<(&'a mut Vec<Event>, Instant)>,
}

impl<'a> HookRunner<'a> {
    pub fn new(ExecutionHooks { events, checks_finite }: &'a mut ExecutionHooks) -> Self {
        let events = events.as_mut().map(|events| (events, Instant::now()));
        HookRunner { is_enabled: events.is_some() || *checks_finite, checks_finite: *checks_finite, events }
    }

    #[cold]
    pub fn record_event(&mut self, program: Program, batch: Batch, is_forward: bool) {
        let Some((events, previous_end)) = &mut self.events else { return };
        let (end, tables) = (Instant::now(), &program.plan.tables);
        events.push(Event {
            signature: tables.get_signature(batch.group),
            node_count: batch.range().len(),
            row_count: tables.get(batch).row_count(),
            staged_count: program.get_kernel(batch).as_dyn().get_staged_count(),
            is_forward,
            start: std::mem::replace(previous_end, end),
            end,
        });
    }
}

/// In a debug build, fills the memory that is free after `command_count` commands with NaN.
#[inline(always)]
pub(super) fn poison_released<T: Real>(plan: &Plan, command_count: usize, arena: Sink<T>) {
    if cfg!(debug_assertions) {
        let releases = &plan.releases[plan.releases.partition_point(|release| release.0 < command_count)..];
        for (_, range) in releases.iter().take_while(|release| release.0 == command_count) {
            arena.range(range.start, range.len()).fill(T::of(f64::NAN));
        }
    }
}

/// Returns a fault for the first element of a tensor that is NaN or, unless `only_nan`, infinite.
pub(crate) fn find_non_finite<T: Real>(
    data: Source<T>,
    start: usize,
    layout: &Layout,
    only_nan: bool,
    tensor_name: &str,
) -> Option<Fault> {
    let values = layout.offsets().map(|offset| data.get(start + offset).wide());
    let (index, value) =
        values.enumerate().find(|(_, value)| value.is_nan() || (value.is_infinite() && !only_nan))?;
    let element = indices(layout.shape()).into_iter().nth(index)?.slice().to_vec();
    Some(Fault::NonFinite { place: tensor_name.to_owned(), element, value })
}

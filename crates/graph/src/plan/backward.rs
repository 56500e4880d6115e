//! Planning a backward pass: the addresses of the gradients, and the write mode of each.
//!
//! Gradients are not zeroed in advance, because their first writer overwrites them. A gradient is zeroed only if that
//! writer covers a part of it, or is in a batch with tasks that must add.

use std::ops::Range;

use foldhash::HashMap;
use lockgrad_kernels::{Room, Write, room};

use super::gradient_layout::{GradientLayout, UNASSIGNED, UNWRITTEN, WRITTEN};
use super::value_layout::{BatchLayout, ValueLayout};
use super::{Command, Plan, PlannerInput, Seed, SeedCopy};
use crate::ir::{ARENA, GradientAccess, Signature};
use crate::record::{TaskId, ValueLocation};
use crate::schedule::{Batch, Schedule};

/// Gives each batch's gradients memory from their first writer until their own backward command.
#[derive(Default)]
pub(super) struct GradientLifetimes {
    batch_by_task: HashMap<TaskId, Batch>,
    /// By the first task of a batch.
    ranges: HashMap<TaskId, Range<usize>>,
}

pub(super) struct BackwardPlanner<'a> {
    pub input: &'a PlannerInput<'a>,
    pub schedule: &'a Schedule,
    /// The index of the schedule's first group in the tables of the plan.
    pub first_group: u32,
    pub values: &'a mut ValueLayout,
    pub gradients: &'a mut GradientLayout,
    /// `None` if all gradients are allocated for the whole pass.
    pub lifetimes: Option<&'a mut GradientLifetimes>,
    pub frees_values: bool,
    pub plan: &'a mut Plan,
}

impl<'a> BackwardPlanner<'a> {
    /// Appends `seeds` and the commands of `batches` to the plan. Returns the memory at the end of the arena that only
    /// this pass needs.
    pub fn plan_commands(mut self, seeds: &[Seed], batches: &[Batch]) -> Range<usize> {
        let temporary = self.begin_pass();
        seeds.iter().for_each(|seed| self.plan_seed(seed));
        self.plan.backward.make_room(batches.len());
        for &batch in batches {
            let signature = self.get_signature(batch);
            if !signature.needs_gradient {
                continue;
            }
            self.plan_command(signature, batch, false);
            // The deferred command reads the operands and the gradients of all tasks of the group. Nothing can have
            // read the weight's gradient before, because those tasks held locks on the weight.
            let whole_group = self.schedule.get_whole_group(batch.group);
            let finished = if signature.has_weight && self.input.batching { whole_group } else { batch };
            if finished.end == batch.end {
                if signature.slots.iter().any(|slot| slot.access == Some(GradientAccess::Deferred)) {
                    self.plan_command(signature, finished, true);
                }
                if self.lifetimes.is_some() {
                    self.free_dead_memory(signature, finished);
                }
            }
        }
        temporary
    }

    #[inline(always)]
    fn get_signature(&self, batch: Batch) -> &'a Signature {
        self.input.signatures.get(self.schedule.get_group(batch).signature)
    }

    fn begin_pass(&mut self) -> Range<usize> {
        self.gradients.register_new_tasks(&self.input.tape.task_graph);
        if let Some(GradientLifetimes { batch_by_task, ranges }) = &mut self.lifetimes {
            room::need::<[(TaskId, Batch); 8]>(self.schedule.get_all_tasks().len());
            batch_by_task.clear();
            ranges.clear();
        }
        let start = self.values.allocator.len;
        for &batch in self.schedule.batches.iter().rev() {
            let signature = self.get_signature(batch);
            if !signature.needs_gradient {
                continue;
            }
            let Some(lifetimes) = &mut self.lifetimes else {
                let layout =
                    BatchLayout::new(self.input.get_graph(), self.schedule, batch, |s| s.gradient_size);
                layout.assign_addresses(
                    self.values.allocator.append(layout.compute_len()),
                    |task, address| {
                        let entry = &mut self.gradients.entries[task as usize];
                        (entry.address, entry.writer) = (address, UNWRITTEN);
                    },
                );
                continue;
            };
            for &task in self.schedule.get_tasks(batch) {
                let entry = &mut self.gradients.entries[task as usize];
                (entry.address, entry.writer) = (UNASSIGNED, UNWRITTEN);
                lifetimes.batch_by_task.insert(task, batch);
            }
            if self.frees_values {
                iter_read_tasks(self.schedule, signature, batch)
                    .for_each(|task| self.values.liveness.add_backward_use(task));
            }
        }
        start..self.values.allocator.len
    }

    fn plan_seed(&mut self, &Seed { output, source }: &Seed) {
        let node = self.input.tape.node(output);
        let tensor = self.input.signatures.get_type(node.type_id);
        if !tensor.needs_gradient {
            return;
        }
        let first_fill = self.begin_command();
        let write = self.resolve_single_writer(tensor.buffer, node.location);
        let address = if tensor.buffer == ARENA {
            self.gradients.entries[node.location.task as usize].address
        } else {
            0
        };
        let (target, zero_fill_count) =
            (address.wrapping_add(node.location.offset), self.count_fills(first_fill));
        self.plan.seeds.make_room(1);
        self.plan.seeds.push(SeedCopy { source, type_id: node.type_id, target, write, zero_fill_count });
    }

    /// Returns the index of the command's first zero fill.
    #[inline(always)]
    fn begin_command(&mut self) -> usize {
        self.gradients.command_count += 1;
        self.plan.zero_fills.len()
    }

    #[inline(always)]
    fn count_fills(&self, first_fill: usize) -> u32 {
        (self.plan.zero_fills.len() - first_fill) as u32
    }

    #[inline(always)]
    fn plan_command(&mut self, signature: &Signature, batch: Batch, is_deferred: bool) {
        let (first_fill, first_mode, mut has_overlap) =
            (self.begin_command(), self.plan.write_modes.len(), false);
        self.plan.write_modes.make_room(signature.slots.len());
        for (column, slot) in signature.slots.iter().enumerate() {
            let operands = self.schedule.get_operands(batch, column);
            let access = slot.access.filter(|&access| (access == GradientAccess::Deferred) == is_deferred);
            let write = match (access, slot.buffer) {
                (None, _) => None,
                // All tasks have the same weight, which is written once.
                (Some(GradientAccess::Deferred), buffer) => {
                    Some(self.resolve_single_writer(buffer, operands[0]))
                }
                (Some(_), ARENA) => Some(self.resolve_write_mode(operands, &mut has_overlap)),
                (Some(GradientAccess::Dense), buffer) => {
                    let is_only_writer = matches!(operands, [operand] if operand.whole)
                        && signature.slots.iter().filter(|other| other.buffer == buffer).count() == 1;
                    Some(if is_only_writer { Write::Overwrite } else { Write::Add })
                }
                (Some(GradientAccess::Sparse), _) => Some(Write::Add),
            };
            self.plan.write_modes.push(write);
        }
        // A kernel may write two operands that are one gradient in either order. An empty result runs no kernel.
        if has_overlap || signature.size == 0 {
            self.replace_overwrites(signature, batch, first_mode);
        }
        let (batch, zero_fill_count) =
            (Batch { group: self.first_group + batch.group, ..batch }, self.count_fills(first_fill));
        self.plan.backward.make_room(1);
        self.plan.backward.push(Command {
            batch,
            arity: signature.slots.len() as u32,
            zero_fill_count,
            is_deferred,
        });
    }

    /// Replaces each overwrite of the current command by a zero fill and an addition.
    #[cold]
    fn replace_overwrites(&mut self, signature: &Signature, batch: Batch, first_mode: usize) {
        for (column, slot) in signature.slots.iter().enumerate() {
            let write = &mut self.plan.write_modes[first_mode + column];
            if *write == Some(Write::Overwrite) {
                *write = Some(Write::Add);
                if slot.buffer == ARENA {
                    self.schedule
                        .get_operands(batch, column)
                        .iter()
                        .for_each(|operand| self.add_zero_fill(operand));
                }
            }
        }
    }

    fn resolve_single_writer(&mut self, buffer: usize, location: ValueLocation) -> Write {
        match buffer {
            ARENA => self.resolve_write_mode(&[location], &mut false),
            _ if location.whole => Write::Overwrite,
            _ => Write::Add,
        }
    }

    /// Returns the write mode for the gradients of `operands`, and sets `has_overlap` if the current command overwrites
    /// one of them through another operand.
    #[inline(always)]
    fn resolve_write_mode(&mut self, operands: &[ValueLocation], has_overlap: &mut bool) -> Write {
        let command = WRITTEN + self.gradients.command_count;
        let mut overwritten_count = 0;
        for operand in operands {
            let entry = &mut self.gradients.entries[operand.task as usize];
            if entry.writer != UNWRITTEN || !operand.whole {
                break;
            }
            entry.writer = command;
            overwritten_count += 1;
            if entry.address == UNASSIGNED {
                self.allocate_gradient(operand);
            }
        }
        if overwritten_count == operands.len() {
            return Write::Overwrite;
        }
        for (row, operand) in operands.iter().enumerate() {
            let writer = self.gradients.entries[operand.task as usize].writer;
            if row < overwritten_count || writer == UNWRITTEN {
                self.add_zero_fill(operand);
            } else {
                *has_overlap |= writer == command;
            }
        }
        Write::Add
    }

    /// Zeroes the whole gradient of the task of `location`.
    #[inline]
    fn add_zero_fill(&mut self, location: &ValueLocation) {
        if self.gradients.entries[location.task as usize].address == UNASSIGNED {
            self.allocate_gradient(location);
        }
        let base_offset = if location.is_leaf { self.get_leaf_offset(location.task) } else { 0 };
        let entry = &mut self.gradients.entries[location.task as usize];
        let (start, len) = (
            entry.address.wrapping_add(base_offset),
            self.input.signatures.get(entry.signature).gradient_size,
        );
        entry.writer = WRITTEN;
        self.plan.zero_fills.make_room(1);
        self.plan.zero_fills.push(start..start.saturating_add(len));
    }

    fn get_leaf_offset(&self, task: TaskId) -> usize {
        self.input.tape.node(self.input.tape.task_graph.task(task).node).location.offset
    }

    /// Allocates the gradient of a leaf, or those of all tasks in the batch of `location`.
    #[inline(never)]
    fn allocate_gradient(&mut self, &ValueLocation { task, is_leaf, .. }: &ValueLocation) {
        if is_leaf {
            let len =
                self.input.signatures.get(self.gradients.entries[task as usize].signature).gradient_size;
            let address = self.values.allocator.append(len).wrapping_sub(self.get_leaf_offset(task));
            self.gradients.entries[task as usize].address = address;
            self.gradients.leaves.make_room(1);
            return self.gradients.leaves.push(task);
        }
        let lifetimes =
            self.lifetimes.as_mut().expect("without lifetimes, all gradients are allocated in advance");
        let batch = lifetimes.batch_by_task[&task];
        let layout = BatchLayout::new(self.input.get_graph(), self.schedule, batch, |s| s.gradient_size);
        let range = self.values.allocator.allocate(layout.compute_len());
        layout.assign_addresses(range.start, |task, address| {
            self.gradients.entries[task as usize].address = address
        });
        lifetimes.ranges.insert(self.schedule.get_tasks(batch)[0], range);
    }

    /// Frees the gradients of `finished`, which consists of whole batches, and the values that it was the last to read.
    fn free_dead_memory(&mut self, signature: &Signature, finished: Batch) {
        for task in self.schedule.get_tasks(finished) {
            let range = self.lifetimes.as_mut().and_then(|lifetimes| lifetimes.ranges.remove(task));
            self.values.free(range, self.plan);
        }
        if self.frees_values {
            for task in iter_read_tasks(self.schedule, signature, finished) {
                let range = self.values.liveness.end_backward_use(task);
                self.values.free(range, self.plan);
            }
            for &task in self.schedule.get_tasks(finished) {
                let range = self.values.liveness.end_saved_use(task);
                self.values.free(range, self.plan);
            }
        }
    }
}

/// Returns the tasks whose values or saved data the gradients of `batch` depend on, once for each read.
fn iter_read_tasks(schedule: &Schedule, signature: &Signature, batch: Batch) -> impl Iterator<Item = TaskId> {
    let reads = signature.get_backward_reads();
    let columns = (0..signature.slots.len()).filter(|&column| reads.operands[column]);
    let own_tasks = if reads.result || reads.saved { schedule.get_tasks(batch) } else { &[] };
    let operands =
        columns.flat_map(move |column| schedule.get_operands(batch, column)).map(|operand| operand.task);
    operands.chain(own_tasks.iter().copied())
}

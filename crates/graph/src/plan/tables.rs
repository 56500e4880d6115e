//! The tables from which kernels get the offsets and the immediates of their rows.

use lockgrad_kernels::Room;

use super::GradientLayout;
use crate::ir::{ARENA, SignatureId, SignatureTable};
use crate::record::{Tape, TaskGraph};
use crate::schedule::{Batch, Schedule};

/// The location of one group's entries in the [`OffsetTables`].
#[derive(Clone, Copy)]
struct GroupEntry {
    signature: SignatureId,
    node_count: u32,
    row_count: usize,
    value_offsets: usize,
    gradient_offsets: usize,
    immediates: usize,
    /// `None` if each node is one row.
    first_rows: Option<usize>,
}

#[derive(Default)]
pub(crate) struct OffsetTables {
    groups: Vec<GroupEntry>,
    /// For the values of each group, and again for the gradients: a column for each operand and one for the output,
    /// with an entry for each row.
    offsets: Vec<usize>,
    /// For each group with multi-row nodes: the first row of each node, and then the number of rows.
    first_rows: Vec<usize>,
    immediates: Vec<usize>,
}

impl OffsetTables {
    pub(super) fn clear(&mut self) {
        self.groups.clear();
        self.offsets.clear();
        self.first_rows.clear();
        self.immediates.clear();
    }

    pub fn count_groups(&self) -> u32 {
        self.groups.len() as u32
    }

    #[inline(always)]
    pub fn get_signature(&self, group: u32) -> SignatureId {
        self.groups[group as usize].signature
    }

    #[inline(always)]
    pub fn get_whole_group(&self, group: u32) -> Batch {
        Batch { group, start: 0, end: self.groups[group as usize].node_count }
    }

    #[inline(always)]
    pub fn get(&self, batch: Batch) -> Table<'_> {
        let group = &self.groups[batch.group as usize];
        let [first_row, end_row] = [batch.start, batch.end].map(|node| {
            group.first_rows.map_or(node as usize, |first| self.first_rows[first + node as usize])
        });
        Table { tables: self, group, batch, first_row, row_count: end_row - first_row }
    }

    /// Appends the groups of `schedule`, with the offsets of their values.
    pub(super) fn add_groups(
        &mut self,
        tape: &Tape,
        signatures: &SignatureTable,
        schedule: &Schedule,
        addresses: &[usize],
    ) {
        let first_group = self.count_groups();
        self.groups.make_room(schedule.groups.len());
        for (index, group) in (0..).zip(&schedule.groups) {
            let (whole_group, first_rows) = (schedule.get_whole_group(index), self.first_rows.len());
            let mut row_count = group.len as usize;
            if group.is_multi_row {
                row_count = 0;
                self.first_rows.make_room(group.len as usize + 1);
                for &task in schedule.get_tasks(whole_group) {
                    self.first_rows.push(row_count);
                    row_count += signatures.get(tape.task_graph.task(task).signature).rows.size();
                }
                self.first_rows.push(row_count);
            }
            let entry = GroupEntry {
                signature: group.signature,
                node_count: group.len,
                row_count,
                value_offsets: self.offsets.len(),
                gradient_offsets: 0,
                immediates: 0,
                first_rows: group.is_multi_row.then_some(first_rows),
            };
            self.groups.push(entry);
            let (arity, graph) =
                (signatures.get(group.signature).slots.len(), (&tape.task_graph, signatures));
            self.offsets.make_room((arity + 1).saturating_mul(row_count));
            for column in 0..arity {
                let operands = schedule.get_operands(whole_group, column).iter();
                let offsets =
                    operands.map(|operand| addresses[operand.task as usize].wrapping_add(operand.offset));
                self.add_column(graph, (schedule, whole_group), column, offsets);
            }
            let offsets = schedule.get_tasks(whole_group).iter().map(|&task| addresses[task as usize]);
            self.add_column(graph, (schedule, whole_group), arity, offsets);
        }
        self.add_immediates(tape, signatures, schedule, first_group);
    }

    /// Adds the offsets of the gradients to the groups of `schedule`, which start at `first_group`. The upstream
    /// gradients of losses come from `loss_gradients`, if that is given.
    pub(super) fn add_gradient_offsets(
        &mut self,
        graph @ (_, signatures): (&TaskGraph, &SignatureTable),
        (schedule, first_group): (&Schedule, u32),
        gradients: &GradientLayout,
        loss_gradients: Option<&GradientLayout>,
    ) {
        for (index, group) in (0..).zip(&schedule.groups) {
            let (signature, whole_group) = (signatures.get(group.signature), schedule.get_whole_group(index));
            if !signature.needs_gradient {
                continue;
            }
            let entry = &mut self.groups[(first_group + index) as usize];
            entry.gradient_offsets = self.offsets.len();
            let GroupEntry { row_count, value_offsets, .. } = *entry;
            self.offsets.make_room((signature.slots.len() + 1).saturating_mul(row_count));
            for (column, slot) in signature.slots.iter().enumerate() {
                if slot.buffer == ARENA && slot.access.is_some() {
                    let operands = schedule.get_operands(whole_group, column).iter();
                    let offsets = operands.map(|operand| {
                        gradients.entries[operand.task as usize].address.wrapping_add(operand.offset)
                    });
                    self.add_column(graph, (schedule, whole_group), column, offsets);
                } else {
                    // The gradient of a parameter is laid out like the parameter.
                    let first = value_offsets + column * row_count;
                    self.offsets.extend_from_within(first..first + row_count);
                }
            }
            let upstream = loss_gradients.filter(|_| signature.is_loss).unwrap_or(gradients);
            let offsets =
                schedule.get_tasks(whole_group).iter().map(|&task| upstream.entries[task as usize].address);
            self.add_column(graph, (schedule, whole_group), signature.slots.len(), offsets);
        }
    }

    /// Appends the offset of each row, given that of each node.
    #[inline(always)]
    fn add_column(
        &mut self,
        (task_graph, signatures): (&TaskGraph, &SignatureTable),
        (schedule, whole_group): (&Schedule, Batch),
        column: usize,
        node_offsets: impl Iterator<Item = usize>,
    ) {
        let group = schedule.get_group(whole_group);
        if !group.is_multi_row {
            return self.offsets.extend(node_offsets);
        }
        // The rows of a node share all operands but the first.
        let row_signature = signatures.get(group.signature);
        let step = if column == row_signature.slots.len() { row_signature.size } else { 0 };
        for (&task, start) in schedule.get_tasks(whole_group).iter().zip(node_offsets) {
            let rows = &signatures.get(task_graph.task(task).signature).rows;
            match column {
                0 => self.offsets.extend(rows.offsets().map(|offset| start.wrapping_add(offset))),
                _ => self.offsets.extend((0..rows.size()).map(|row| start.wrapping_add(row * step))),
            }
        }
    }

    /// Replaces the immediates, which are the only entries that differ between tapes with equal task graphs.
    pub(super) fn replace_immediates(
        &mut self,
        tape: &Tape,
        signatures: &SignatureTable,
        schedule: &Schedule,
    ) {
        self.immediates.clear();
        self.add_immediates(tape, signatures, schedule, 0);
    }

    fn add_immediates(
        &mut self,
        tape: &Tape,
        signatures: &SignatureTable,
        schedule: &Schedule,
        first_group: u32,
    ) {
        for (index, group) in (0..).zip(&schedule.groups) {
            let count @ 1.. = signatures.get(group.signature).immediates else { continue };
            self.groups[(first_group + index) as usize].immediates = self.immediates.len();
            self.immediates.make_room(count * group.len as usize);
            for &task in schedule.get_tasks(schedule.get_whole_group(index)) {
                let immediates =
                    &tape.immediates[tape.task_graph.task(task).first_immediate as usize..][..count];
                immediates.iter().for_each(|&immediate| self.immediates.push(immediate));
            }
        }
    }
}

/// The entries of one batch. The column after the last operand is that of the output.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
    tables: &'a OffsetTables,
    group: &'a GroupEntry,
    batch: Batch,
    first_row: usize,
    row_count: usize,
}

impl<'a> Table<'a> {
    #[inline(always)]
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    /// The number of rows in all batches of the group.
    #[inline(always)]
    pub fn group_row_count(&self) -> usize {
        self.group.row_count
    }

    #[inline(always)]
    pub fn get_value_offsets(&self, column: usize) -> &'a [usize] {
        self.get_column(self.group.value_offsets, column)
    }

    #[inline(always)]
    pub fn get_gradient_offsets(&self, column: usize) -> &'a [usize] {
        self.get_column(self.group.gradient_offsets, column)
    }

    #[inline(always)]
    fn get_column(&self, first: usize, column: usize) -> &'a [usize] {
        &self.tables.offsets[first + column * self.group.row_count + self.first_row..][..self.row_count]
    }

    /// Returns `count` immediates for each node.
    #[inline(always)]
    pub fn get_immediates(&self, count: usize) -> &'a [usize] {
        let nodes = self.batch.range();
        &self.tables.immediates[self.group.immediates..][nodes.start * count..nodes.end * count]
    }
}

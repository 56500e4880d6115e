//! A plan as text.

use std::fmt::{self, Display};

use lockgrad_kernels::Write;

use super::{Plan, Table};
use crate::ir::{ARENA, Signature, SignatureTable};
use crate::schedule::Batch;

impl Plan {
    /// Returns a listing with a line for each command. It shows the offset of the first row of each tensor.
    pub fn display<'a>(&'a self, signatures: &'a SignatureTable) -> impl Display + 'a {
        let describe_batch = move |batch: Batch| -> (&Signature, Table, String) {
            let (signature, table) =
                (signatures.get(self.tables.get_signature(batch.group)), self.tables.get(batch));
            let shape = signatures.get_type(signature.type_id).shape();
            (signature, table, format!("{} {shape:?} × {}", signature.name.escape_debug(), table.row_count()))
        };
        fmt::from_fn(move |f| {
            writeln!(f, "arena: {} elements", self.arena_len)?;
            for (signature, table, op) in self.forward.iter().copied().map(describe_batch) {
                let slots = signature.slots.iter().enumerate();
                let operands =
                    Vec::from_iter(slots.map(|(column, slot)| {
                        format_location(slot.buffer, table.get_value_offsets(column)[0])
                    }));
                writeln!(
                    f,
                    "forward   {op}: @{} = ({})",
                    table.get_value_offsets(operands.len())[0],
                    operands.join(", ")
                )?;
            }
            for seed in &self.seeds {
                let target = format_location(signatures.get_type(seed.type_id).buffer, seed.target);
                writeln!(f, "seed      {target} {} @{}", format_write(seed.write), seed.source)?;
            }
            let mut write_modes = self.write_modes.iter();
            for command in &self.backward {
                let (signature, table, op) = describe_batch(command.batch);
                let targets = signature.slots.iter().enumerate().zip(&mut write_modes).filter_map(
                    |((column, slot), write)| {
                        let target = format_location(slot.buffer, table.get_gradient_offsets(column)[0]);
                        Some(format!("{target} {}", format_write((*write)?)))
                    },
                );
                let (stage, targets) =
                    (if command.is_deferred { "weight" } else { "backward" }, Vec::from_iter(targets));
                let upstream = table.get_gradient_offsets(signature.slots.len())[0];
                write!(f, "{stage:9} {op}: ({}) from @{upstream}", targets.join(", "))?;
                match command.zero_fill_count {
                    0 => writeln!(f)?,
                    count => writeln!(f, ", zero fills: {count}")?,
                }
            }
            Ok(())
        })
    }
}

fn format_location(buffer: usize, offset: usize) -> String {
    if buffer == ARENA { format!("@{offset}") } else { format!("p{}@{offset}", buffer - 1) }
}

fn format_write(write: Write) -> &'static str {
    if write == Write::Overwrite { "=" } else { "+=" }
}

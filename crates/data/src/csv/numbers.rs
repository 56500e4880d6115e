//! Parsing of cells as numbers, with a decimal point or a decimal comma.

use crate::error::quoted;
use crate::table::Row;
use crate::{Error, Result, memory};

/// The values so far, and the evidence for their decimal mark.
#[derive(Default)]
pub(super) struct Numbers {
    values: Vec<f64>,
    has_point: bool,
    /// The error for the first cell with a comma, in case commas turn out to be ambiguous.
    comma_error: Option<Error>,
    /// Whether some comma cannot be a thousands separator.
    has_decimal_comma: bool,
}

impl Numbers {
    pub fn push_row(&mut self, row: &Row, column_count: usize) -> Result<()> {
        for column in 0..column_count {
            let cell = row.cell(column);
            self.has_point = self.has_point || cell.contains('.');
            let value = match cell.parse() {
                Ok(value) => Some(value),
                Err(_) => self.parse_localized(row, column)?,
            };
            let value =
                value.filter(|value| value.is_finite()).ok_or_else(|| make_cell_error(row, column))?;
            memory::push(&mut self.values, value)?;
        }
        Ok(())
    }

    /// Parses a cell that has a decimal comma, or is padded with non-ASCII spaces.
    fn parse_localized(&mut self, row: &Row, column: usize) -> Result<Option<f64>> {
        let cell = row.cell(column).trim();
        let Some((integer, fraction)) = cell.split_once(',') else { return Ok(cell.parse().ok()) };
        let digits = integer.trim_start_matches(['-', '+']);
        self.has_decimal_comma |= fraction.len() != 3 || digits == "0" || digits.len() > 3;
        self.comma_error.get_or_insert_with(|| {
            let cell = describe_cell(row, column);
            row.make_error(format!("{cell} has a comma that may group thousands; write numbers as 1234.5"))
        });
        Ok(memory::join([integer, fraction].into_iter(), ".", cell.len())?.parse().ok())
    }

    pub fn into_values(self) -> Result<Vec<f64>> {
        self.comma_error.filter(|_| self.has_point || !self.has_decimal_comma).map_or(Ok(self.values), Err)
    }
}

/// Whether `cell` is a number, with either decimal mark.
pub(super) fn is_number(cell: &str) -> bool {
    cell.trim().splitn(2, ',').all(|part| part.parse::<f64>().is_ok())
}

/// The error for a cell that is not a finite number.
pub(super) fn make_cell_error(row: &Row, column: usize) -> Error {
    row.make_error(match row.cell(column) {
        "" => format!("cell {} is empty; write a number, or remove the row", column + 1),
        _ => format!("{} is not a number such as 1234.5", describe_cell(row, column)),
    })
}

pub(super) fn describe_cell(row: &Row, column: usize) -> String {
    format!("cell {}, {},", column + 1, quoted(row.cell(column)))
}

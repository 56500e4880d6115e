//! Tables of numbers, delimited by commas, semicolons, tabs or spaces.
//!
//! A title and a header may come first. Lines that start with `# ` are comments, and the last one above the numbers
//! may be the header, as `numpy.savetxt` writes it. Every cell of the other rows must be a finite number.

mod header;
mod numbers;

use std::path::Path;

use ndarray::Array2;

use self::numbers::Numbers;
use crate::table::{self, Header, Options, Row, Schema, Source};
use crate::{Fault, Result, memory};

const SCHEMA: Schema = Schema {
    delimiters: b"\t;, ",
    is_data: |row| row.cells.iter().all(|cell| cell.is_empty() || numbers::is_number(cell)),
};

/// The content of a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    /// The names of the columns, if the file has a header.
    pub header: Option<Vec<String>>,
    /// A row for each line.
    pub rows: Array2<f64>,
}

/// Reads the table in a file, with the default [`Options`].
pub fn read(path: impl AsRef<Path>) -> Result<Table> {
    read_with(path, Options::default())
}

/// Reads the table in a file, with the header, delimiter and encoding of `options`.
pub fn read_with(path: impl AsRef<Path>, options: Options) -> Result<Table> {
    table::read(path.as_ref(), options, |text| parse_with(text, options))
}

/// As [`read`], for some text.
///
/// ```
/// let table = lockgrad_data::csv::parse("height;label\n1,5;0\n2,25;1\n")?;
/// assert_eq!(table.rows, ndarray::array![[1.5, 0.0], [2.25, 1.0]]);
/// assert_eq!(table.header.unwrap(), ["height", "label"]);
/// # Ok::<(), lockgrad_data::Error>(())
/// ```
pub fn parse(text: &str) -> Result<Table> {
    parse_with(text, Options::default())
}

/// As [`read_with`], for some text.
pub fn parse_with(text: &str, options: Options) -> Result<Table> {
    let source = Source::new(text, options, &SCHEMA)?;
    let delimiter = source.delimiter();
    // These are all the rows that the header depends on: those up to the second one that has a number.
    let (mut rows, mut leading_rows, mut numeric_row_count) = (source.rows(), Vec::new(), 0);
    while numeric_row_count < 2
        && let Some(row) = rows.next().transpose()?
    {
        numeric_row_count += usize::from(header::has_number(&row, delimiter));
        memory::push(&mut leading_rows, row)?;
    }
    let (header_index, data_index) = match options.header {
        Header::Infer => header::infer(&leading_rows, delimiter, options.delimiter.is_none())?,
        Header::Absent => (None, 0),
        Header::Line(_) => (Some(0), 1),
    };
    let header_row = header_index.and_then(|index| leading_rows.get(index));
    let header = header_row.map(|row| header::copy_names(row, delimiter)).transpose()?;
    let header_shape = header.as_ref().zip(header_row).map(|(names, row)| (names.len(), row.line));
    let data_rows = leading_rows.into_iter().skip(data_index).map(Ok).chain(rows);
    let is_comment = |row: &Result<Row>| row.as_ref().is_ok_and(|row| header::is_comment(row, delimiter));
    Ok(Table { header, rows: parse_rows(data_rows.filter(|row| !is_comment(row)), header_shape)? })
}

/// `header_shape` is the header's number of names and its line. Without a header, the first row sets the length.
fn parse_rows<'a>(
    mut rows: impl Iterator<Item = Result<Row<'a>>>,
    header_shape: Option<(usize, usize)>,
) -> Result<Array2<f64>> {
    let first = rows.next().ok_or_else(|| Fault::format("there are no numbers").at(1))??;
    let (column_count, reference_line) = header_shape.unwrap_or((first.cells.len().max(1), first.line));
    let mut numbers = Numbers::default();
    first.check_length(column_count, reference_line)?;
    numbers.push_row(&first, column_count)?;
    for row in rows {
        let row = row?;
        // pandas writes a row of missing values in this way. Skipping it would shift the following rows.
        if let Some(line) = row.skipped_line {
            return Err(
                Fault::format("every cell of this row is empty; fill in its numbers or remove it").at(line)
            );
        }
        // A longer row shows that an empty cell at the end of the first row is a missing value, not padding.
        if header_shape.is_none() && (column_count + 1..=first.padded_length).contains(&row.cells.len()) {
            return Err(numbers::make_cell_error(&first, column_count));
        }
        row.check_length(column_count, reference_line)?;
        numbers.push_row(&row, column_count)?;
    }
    let values = numbers.into_values()?;
    let shape = (values.len() / column_count, column_count);
    Ok(Array2::from_shape_vec(shape, values).expect("each row has column_count values"))
}

//! Texts with a label each, in a table delimited by commas, semicolons or tabs.
//!
//! A header is optional, and the columns may come in either order. An ambiguous file is an error that names the
//! option to set.

mod columns;
mod header;

use std::path::Path;

pub use columns::Column;

use crate::table::{self, Header, Options, Row, Schema, Source};
use crate::{Fault, Result, memory};

const SCHEMA: Schema = Schema { delimiters: b"\t,;", is_data: |_| true };

/// One row of a file, without the spaces around its cells.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Example {
    /// What is to be classified. It may be empty.
    pub text: String,
    /// Its class, as it is written.
    pub label: String,
}

/// Reads the examples of a file. The columns are found by usual names such as `text` and `label`. Of two columns
/// without such names, the labels are the one that has clearly fewer words or fewer distinct values; they must repeat.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<Example>> {
    read_with(path, Options::default())
}

/// As [`read`], with the header, delimiter and encoding of `options`.
pub fn read_with(path: impl AsRef<Path>, options: Options) -> Result<Vec<Example>> {
    table::read(path.as_ref(), options, |text| parse_with(text, options))
}

/// Reads the examples in two columns of a file, each given by its name or by its number from 0.
pub fn read_columns(
    path: impl AsRef<Path>,
    text_column: impl Into<Column>,
    label_column: impl Into<Column>,
) -> Result<Vec<Example>> {
    read_columns_with(path, text_column, label_column, Options::default())
}

/// As [`read_columns`], with the header, delimiter and encoding of `options`.
pub fn read_columns_with(
    path: impl AsRef<Path>,
    text_column: impl Into<Column>,
    label_column: impl Into<Column>,
    options: Options,
) -> Result<Vec<Example>> {
    table::read(path.as_ref(), options, |text| parse_columns_with(text, text_column, label_column, options))
}

/// As [`read`], for some text.
///
/// ```
/// let examples = lockgrad_data::labelled::parse("label,text\ngood,\"Warm, funny\"\nbad,Too long\n")?;
/// assert_eq!((&*examples[0].text, &*examples[0].label), ("Warm, funny", "good"));
/// # Ok::<(), lockgrad_data::Error>(())
/// ```
pub fn parse(text: &str) -> Result<Vec<Example>> {
    parse_with(text, Options::default())
}

/// As [`read_with`], for some text.
pub fn parse_with(text: &str, options: Options) -> Result<Vec<Example>> {
    parse_examples(text, None, options)
}

/// As [`read_columns`], for some text.
pub fn parse_columns(
    text: &str,
    text_column: impl Into<Column>,
    label_column: impl Into<Column>,
) -> Result<Vec<Example>> {
    parse_columns_with(text, text_column, label_column, Options::default())
}

/// As [`read_columns_with`], for some text.
pub fn parse_columns_with(
    text: &str,
    text_column: impl Into<Column>,
    label_column: impl Into<Column>,
    options: Options,
) -> Result<Vec<Example>> {
    parse_examples(text, Some(&[text_column.into(), label_column.into()]), options)
}

fn parse_examples(text: &str, selection: Option<&[Column; 2]>, options: Options) -> Result<Vec<Example>> {
    let source = Source::new(text, options, &SCHEMA)?;
    let rows = memory::collect(source.rows())?;
    let header_index = match options.header {
        Header::Infer => header::find_by_names(&rows, selection),
        Header::Absent => None,
        Header::Line(_) => Some(0),
    };
    let rows = &rows[header_index.unwrap_or(0)..];
    let first = check_lengths(rows)?;
    let named_columns = match selection {
        Some(selection) => Some(columns::resolve(first, selection, options.header)?),
        None => header_index.and_then(|_| columns::find_by_names(first)),
    };
    let columns @ [text_column, label_column] = named_columns.map_or_else(|| columns::infer(rows), Ok)?;
    let has_header =
        header_index.is_some() || options.header == Header::Infer && header::infer(rows, columns)?;
    // A concatenation of files has the header more than once.
    let data_rows = rows.iter().filter(|row| !has_header || row.cells != first.cells);
    if data_rows.clone().all(|row| row.cell(text_column).is_empty()) {
        return Err(first.make_error("there are no texts"));
    }
    if named_columns.is_none() {
        columns::check_inferred(first, has_header, data_rows.clone(), columns)?;
    }
    memory::collect(data_rows.map(|row| match row.cell(label_column) {
        "" => Err(row.make_error("the label is missing")),
        label => Ok(Example { text: memory::string(row.cell(text_column))?, label: memory::string(label)? }),
    }))
}

/// Checks that every row has as many cells as the first, with or without its empty ones at the end, and returns that.
fn check_lengths<'a>(rows: &'a [Row]) -> Result<&'a Row<'a>> {
    let Some(first) = rows.first().filter(|first| first.cells.len() > 1) else {
        let cause = "expected a text and a label, separated by a comma, a semicolon or a tab; set `delimiter` in \
                     `table::Options` for another delimiter, or `header` to skip a title";
        return Err(Fault::format(cause).at(rows.first().map_or(1, |first| first.line)));
    };
    rows.iter()
        .filter(|row| row.padded_length != first.padded_length)
        .try_for_each(|row| row.check_length(first.cells.len(), first.line))?;
    Ok(first)
}

//! The default rule for the header of a table of labelled texts.

use super::columns::{Column, LABEL_NAMES, TEXT_NAMES, count_words, find_columns, is_among, is_number};
use crate::Result;
use crate::error::quoted;
use crate::table::Row;

/// How many rows are searched for a header.
const MAX_LEADING_ROW_COUNT: usize = 10;

/// Returns the index of the row that has a name from `selection`, or usual names for both a text and a label. Only
/// titles, which have fewer cells, may precede it.
pub(super) fn find_by_names(rows: &[Row], selection: Option<&[Column; 2]>) -> Option<usize> {
    let has_any = |row: &Row, names: &[&str]| !find_columns(row, names).is_empty();
    let is_header = |row: &Row| {
        selection
            .into_iter()
            .flatten()
            .any(|column| matches!(column, Column::Name(name) if has_any(row, &[name])))
            || has_any(row, TEXT_NAMES) && has_any(row, LABEL_NAMES)
    };
    let index =
        rows.iter().take(MAX_LEADING_ROW_COUNT).position(|row| row.cells.len() > 1 && is_header(row))?;
    rows[..index].iter().all(|title| title.cells.len() < rows[index].cells.len()).then_some(index)
}

/// Whether the first of `rows` is a header. It is data if its label is like the others, and a header if it has one
/// usual name or pandas' column indices. Otherwise it is ambiguous.
pub(super) fn infer(rows: &[Row], [text, label]: [usize; 2]) -> Result<bool> {
    let first = &rows[0];
    let is_index = |column| first.cell(column).parse().is_ok_and(|index: usize| index < first.cells.len());
    if is_index(text) && is_index(label) && first.cell(text) != first.cell(label) {
        return Ok(true);
    }
    let has_repeated_label =
        rows.iter().any(|row| row.cell(label) == first.cell(label) && row.cells != first.cells);
    if has_repeated_label || rows.iter().all(|row| row.cell(label).is_empty() || is_number(row.cell(label))) {
        return Ok(false);
    }
    if is_among(first.cell(text), TEXT_NAMES) || is_among(first.cell(label), LABEL_NAMES) {
        return Ok(true);
    }
    // Two examples of two classes cannot repeat a label.
    let is_example = |row: &Row| {
        count_words(row.cell(text)) > 1 && count_words(row.cell(label)) == 1 && !is_number(row.cell(label))
    };
    if rows.len() <= 2 && rows.iter().all(is_example) {
        return Ok(false);
    }
    Err(first.make_header_error(&format!("no other row has the label {}", quoted(first.cell(label)))))
}

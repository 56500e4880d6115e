//! The default delimiter and quoting of a table.

use super::rows::{Dialect, Quotes, Row, Rows};
use crate::{Fault, Result, memory};

/// How many rows decide the delimiter.
const SAMPLE_ROW_COUNT: usize = 100;

/// What a reader accepts.
pub(crate) struct Schema {
    /// The candidates for the default delimiter, with the tab first.
    pub delimiters: &'static [u8],
    /// Whether a row is valid data.
    pub is_data: fn(&Row) -> bool,
}

/// Validates `delimiter`, and infers it and `quoting` from `text` where they are `None`.
pub(super) fn resolve(
    text: &str,
    delimiter: Option<char>,
    quoting: Option<bool>,
    schema: &Schema,
) -> Result<Dialect> {
    let delimiter = match delimiter {
        None => infer_delimiter(text, quoting, schema)?,
        Some(delimiter) if delimiter.is_ascii() && !"\"\r\n".contains(delimiter) => delimiter as u8,
        Some(delimiter) => {
            let cause =
                format!("`delimiter` must be ASCII, and not a quote or a line break, got {delimiter:?}");
            return Err(Fault::Argument(cause).into());
        }
    };
    let quoting = match quoting {
        None if delimiter == b'\t' => infer_tab_quoting(text)?,
        quoting => quoting.unwrap_or(true),
    };
    Ok(Dialect { delimiter, quoting })
}

/// Returns the delimiter that gives the largest fraction of data rows of equal length. A tab wins a tie, since cells
/// seldom contain one. Any other tie is an error.
fn infer_delimiter(text: &str, quoting: Option<bool>, schema: &Schema) -> Result<u8> {
    let mut candidates = Vec::new();
    for &delimiter in schema.delimiters.iter().filter(|delimiter| text.as_bytes().contains(delimiter)) {
        let score_with = |quoting| score_rows(Rows::new(text, Dialect { delimiter, quoting }), schema);
        let score = match quoting {
            None if delimiter == b'\t' => score_with(true)?.max(score_with(false)?),
            quoting => score_with(quoting.unwrap_or(true))?,
        };
        // Names and titles contain spaces, so only a data row is evidence for that delimiter.
        if score > 0.0 || delimiter != b' ' {
            candidates.push((delimiter, score));
        }
    }
    candidates.sort_by(|left, right| right.1.total_cmp(&left.1));
    match candidates[..] {
        [(first, score), (second, other_score), ..]
            if score == other_score && score > 0.0 && first != b'\t' =>
        {
            let [first, second] = [first, second].map(char::from);
            let cause =
                format!("the delimiter may be {first:?} or {second:?}; set `delimiter` in `table::Options`");
            Err(Fault::Format(cause).at(1))
        }
        [(delimiter, _), ..] => Ok(delimiter),
        [] => Ok(b','),
    }
}

/// Returns the fraction of the sampled rows that are data and have the most common number of cells, of two or more.
fn score_rows(rows: Rows, schema: &Schema) -> Result<f64> {
    let get_data_length = |row: Row| {
        let is_data = row.cells.len() > 1 && row.quotes != Quotes::Malformed && (schema.is_data)(&row);
        is_data.then_some(row.padded_length)
    };
    let mut lengths = memory::collect(rows.take(SAMPLE_ROW_COUNT).map(|row| row.map(get_data_length)))?;
    lengths.sort_unstable();
    let row_count = lengths.chunk_by(Option::eq).filter(|run| run[0].is_some()).map(<[_]>::len).max();
    Ok(row_count.map_or(0.0, |row_count| row_count as f64 / lengths.len() as f64))
}

/// Spreadsheets quote cells between tabs, but in files such as GLUE's a quote is an ordinary character.
fn infer_tab_quoting(text: &str) -> Result<bool> {
    if !text.contains('"') {
        return Ok(false);
    }
    let split = |quoting| memory::collect(Rows::new(text, Dialect { delimiter: b'\t', quoting }));
    let is_rectangular = |rows: &[Row]| rows.iter().all(|row| row.padded_length == rows[0].padded_length);
    let quoted_rows = split(true)?;
    if quoted_rows.iter().any(|row| row.quotes != Quotes::Valid) {
        return Ok(false);
    }
    match quoted_rows.iter().find(|row| row.cells.iter().any(|cell| cell.contains('\n'))) {
        Some(row) if is_rectangular(&quoted_rows) && is_rectangular(&split(false)?) => Err(row.make_error(
            "the quote here may start a cell of several lines, or be part of the text; set `quoting` in \
             `table::Options`",
        )),
        _ => Ok(true),
    }
}

//! Splitting of delimited text into rows of cells.

use std::borrow::Cow;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use crate::error::quoted;
use crate::{Error, Fault, Result, memory};

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub delimiter: u8,
    pub quoting: bool,
}

/// A row that has more than delimiters and whitespace.
pub(crate) struct Row<'a> {
    /// The line on which it starts.
    pub line: usize,
    /// Unquoted and trimmed, without the empty cells at the end.
    pub cells: Vec<Cow<'a, str>>,
    /// The number of cells, including the empty ones at the end.
    pub padded_length: usize,
    /// The line of a skipped row between the previous row and this one that has delimiters but no content.
    pub skipped_line: Option<usize>,
    pub(super) quotes: Quotes,
}

/// How well the quotes of a row conform to RFC 4180, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Quotes {
    Valid,
    /// An unquoted cell contains a quote.
    Unescaped,
    /// A quote starts a cell but does not enclose it.
    Malformed,
}

impl Row<'_> {
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", AsRef::as_ref)
    }

    /// Checks that the row has the `expected` number of cells, as the row at `reference_line` does. Extra empty cells
    /// are allowed.
    pub fn check_length(&self, expected: usize, reference_line: usize) -> Result<()> {
        let actual = if self.cells.len() > expected {
            format!("{}; quote a cell that contains the delimiter", self.cells.len())
        } else if self.padded_length < expected {
            format!("{}: {}", self.padded_length, self.format_cells())
        } else {
            return Ok(());
        };
        Err(self.make_error(format!(
            "expected {expected} cells, as in line {reference_line}, but found {actual}"
        )))
    }

    pub fn make_error(&self, cause: impl Into<String>) -> Error {
        Fault::format(cause).at(self.line)
    }

    /// The error for a row that may be either a header or data, for this `reason`.
    pub fn make_header_error(&self, reason: &str) -> Error {
        self.make_error(format!(
            "this row may be a header or data: {reason}; set `header` in `table::Options` to `Header::Line({})` or \
             `Header::Absent`",
            self.line
        ))
    }

    /// Formats the first cells for an error message.
    pub fn format_cells(&self) -> String {
        const MAX_CELL_COUNT: usize = 20;
        let cells: Vec<String> = self.cells.iter().take(MAX_CELL_COUNT).map(|cell| quoted(cell)).collect();
        format!("[{}{}]", cells.join(", "), if self.cells.len() > MAX_CELL_COUNT { ", …" } else { "" })
    }
}

pub(super) struct Rows<'a> {
    reader: Reader,
    rest: &'a str,
    dialect: Dialect,
    /// The length of the previous row, as the initial capacity of the next.
    previous_length: usize,
    /// The reader's output, which is discarded. The reader accepts any quote, so an unclosed one would consume the
    /// following rows without an error. Cells are therefore sliced from the input, at the boundaries that it finds.
    scratch: [u8; 256],
}

impl<'a> Rows<'a> {
    /// Every line of `text` must end with `\n`.
    pub fn new(text: &'a str, dialect: Dialect) -> Self {
        let reader = ReaderBuilder::new().delimiter(dialect.delimiter).quoting(dialect.quoting).build();
        Rows { reader, rest: text, dialect, previous_length: 0, scratch: [0; 256] }
    }

    /// Returns the next cell, trimmed but with its quotes, and whether it ends its row.
    fn read_cell(&mut self) -> Option<(&'a str, bool)> {
        let mut length = 0;
        loop {
            let (result, consumed, _) =
                self.reader.read_field(&self.rest.as_bytes()[length..], &mut self.scratch);
            length += consumed;
            match result {
                ReadFieldResult::Field { record_end } => {
                    let cell = &self.rest[..length - 1];
                    self.rest = &self.rest[length..];
                    return Some((cell.trim_ascii(), record_end));
                }
                ReadFieldResult::End => return None,
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
            }
        }
    }

    fn read_row(&mut self) -> Result<Option<Row<'a>>, Fault> {
        let mut skipped_line = None;
        loop {
            let empty_line_count = self.rest.len() - self.rest.trim_start_matches('\n').len();
            let line = self.reader.line() as usize + empty_line_count;
            let (mut cells, mut quotes) = (memory::with_capacity(self.previous_length)?, Quotes::Valid);
            let (mut is_blank, mut is_complete) = (true, false);
            while !is_complete {
                let Some((raw, is_last)) = self.read_cell() else { return Ok(None) };
                (is_blank, is_complete) = (is_blank && raw.is_empty(), is_last);
                if raw.is_empty() && self.dialect.delimiter == b' ' {
                    continue;
                }
                let (cell, cell_quotes) =
                    if self.dialect.quoting { unquote(raw)? } else { (raw.into(), Quotes::Valid) };
                memory::push(&mut cells, cell)?;
                quotes = quotes.max(cell_quotes);
            }
            self.previous_length = cells.len();
            if !is_blank {
                while cells.pop_if(|cell| cell.is_empty()).is_some() {}
                return Ok(Some(Row {
                    line,
                    cells,
                    padded_length: self.previous_length,
                    skipped_line,
                    quotes,
                }));
            }
            if cells.len() > 1 {
                skipped_line.get_or_insert(line);
            }
        }
    }
}

impl<'a> Iterator for Rows<'a> {
    type Item = Result<Row<'a>, Fault>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_row().transpose()
    }
}

#[inline]
fn unquote(raw: &str) -> Result<(Cow<'_, str>, Quotes), Fault> {
    let Some(rest) = raw.strip_prefix('"') else {
        return Ok((raw.into(), if raw.contains('"') { Quotes::Unescaped } else { Quotes::Valid }));
    };
    Ok(match rest.strip_suffix('"').map(str::trim_ascii) {
        Some(content) if !content.contains('"') => (content.into(), Quotes::Valid),
        Some(content) if !content.split("\"\"").any(|part| part.contains('"')) => {
            (memory::join(content.split("\"\""), "\"", content.len())?.into(), Quotes::Valid)
        }
        _ => (raw.into(), Quotes::Malformed),
    })
}

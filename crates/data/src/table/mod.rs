//! Delimited text, as [`csv`](crate::csv) and [`labelled`](crate::labelled) read it.
//!
//! Each of the [`Options`] has a default rule. Where a rule cannot decide, the error names the option to set.

mod dialect;
mod rows;

use std::path::Path;

use encoding_rs::Encoding;

pub(crate) use self::dialect::Schema;
pub(crate) use self::rows::Row;
use self::rows::{Dialect, Quotes, Rows};
use crate::{Fault, Limit, Result, input, memory, text};

/// How a table is stored.
///
/// ```
/// use lockgrad_data::csv;
/// use lockgrad_data::table::{Header, Options};
///
/// let options = Options { header: Header::Line(1), delimiter: Some('|'), ..Options::default() };
/// assert_eq!(csv::parse_with("10|20\n0.5|2\n", options)?.header.unwrap(), ["10", "20"]);
/// # Ok::<(), lockgrad_data::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options<'a> {
    /// Which row has the names of the columns.
    pub header: Header,
    /// The ASCII character between cells; `' '` matches a run of spaces. The default is the one in Excel's `sep=;`
    /// line, or else the one that gives the most data rows of equal length.
    pub delimiter: Option<char>,
    /// Whether double quotes enclose cells. By default they do, except in a tab-delimited table where some quote does
    /// not enclose a whole cell.
    pub quoting: Option<bool>,
    /// The [label](https://encoding.spec.whatwg.org/#names-and-labels) of a file's encoding, such as `"windows-1252"`.
    /// The default is UTF-8. A byte order mark overrides it.
    pub encoding: Option<&'a str>,
}

/// Which row of a table has the names of the columns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Header {
    /// The reader decides from the content, and returns an error if that is ambiguous.
    #[default]
    Infer,
    /// Every row is data.
    Absent,
    /// The first row from this line on, counted from 1. The lines above it are skipped.
    Line(usize),
}

/// Decodes the file at `path` with the encoding of `options`, and passes the text to `parse`.
pub(crate) fn read<T>(path: &Path, options: Options, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    const REMEDY: &str = "save it as UTF-8, or set `encoding` in `table::Options`, as to \"windows-1252\"";
    input::read(path, Limit::File, |input| {
        let label = options.encoding.unwrap_or("utf-8");
        let encoding = Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
            Fault::Argument(format!("`encoding` must be a label such as \"windows-1252\", got {label:?}"))
        })?;
        parse(&text::decode(input, encoding, REMEDY)?)
    })
}

/// The text of a table, with its dialect resolved.
pub(crate) struct Source {
    /// Every line ends with `\n`. Skipped lines are empty, so that line numbers are preserved.
    text: String,
    dialect: Dialect,
}

impl Source {
    pub fn new(text: &str, options: Options, schema: &Schema) -> Result<Self> {
        let declared_delimiter = text::lines(text).next().and_then(|(_, line)| parse_sep_line(line));
        let header_line = if let Header::Line(line) = options.header { line } else { 1 };
        if header_line == 0 {
            return Err(Fault::Argument("`Header::Line` counts from 1, got 0".into()).into());
        }
        let first_line = header_line.max(1 + usize::from(declared_delimiter.is_some()));
        let lines = text::lines(text).map(|(number, line)| if number < first_line { "" } else { line });
        let text = memory::join(lines.chain([""]), "\n", text.len() + 1)?;
        let dialect =
            dialect::resolve(&text, options.delimiter.or(declared_delimiter), options.quoting, schema)?;
        Ok(Source { text, dialect })
    }

    pub fn delimiter(&self) -> u8 {
        self.dialect.delimiter
    }

    /// The rows that are not blank. A malformed quote is an error.
    pub fn rows(&self) -> impl Iterator<Item = Result<Row<'_>>> {
        Rows::new(&self.text, self.dialect).map(|row| match row? {
            row if row.quotes == Quotes::Malformed => Err(row.make_error(
                "a quote starts a cell but does not enclose it; write \"a, b\" with no space before it, and a \
                 quote inside as \"\", or set `quoting` in `table::Options` to `Some(false)`",
            )),
            row => Ok(row),
        })
    }
}

/// The delimiter that Excel's `sep=;` line declares.
fn parse_sep_line(line: &str) -> Option<char> {
    line.strip_prefix("sep=")?.parse().ok()
}

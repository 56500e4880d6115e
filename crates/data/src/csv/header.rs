//! The default rule for the header of a table of numbers.

use super::numbers::describe_cell;
use crate::table::Row;
use crate::{Fault, Result, memory};

const MISSING_VALUES: &[&str] = &["na", "n/a", "#n/a", "null", "none"];

/// Returns the index of the header in `rows`, if there is one, and that of the first data row.
///
/// Rows without a number are titles, up to the first that is as long as the data. That row or, if there is none, the
/// first row with a number is the only one that can be the header. Otherwise, the comment above it can.
pub(super) fn infer(
    rows: &[Row],
    delimiter: u8,
    is_delimiter_inferred: bool,
) -> Result<(Option<usize>, usize)> {
    let Some(numeric_index) = rows.iter().position(|row| has_number(row, delimiter)) else {
        return Ok((None, rows.len()));
    };
    let numeric_row = &rows[numeric_index];
    let has_data_length = |row: &Row| {
        (numeric_row.cells.len()..=numeric_row.padded_length).contains(&get_names(row, delimiter).count())
    };
    let is_title = |row: &Row| is_comment(row, delimiter) || !has_data_length(row) && !row.cells.is_empty();
    let index = rows[..numeric_index].iter().position(|row| !is_title(row)).unwrap_or(numeric_index);
    if is_header(&rows[index], rows.get(index + 1))? {
        return match rows[index + 1..].iter().find(|row| !is_comment(row, delimiter)) {
            Some(next) if index < numeric_index && next.cells.iter().any(|cell| is_word(cell)) => {
                Err(next.make_error(format!(
                    "{} is not a number such as 1234.5; correct it or, if this is a second header, set `header` in \
                     `table::Options` to `Header::Line({})`",
                    describe_cell(next, next.cells.iter().take_while(|cell| !is_word(cell)).count()),
                    next.line
                )))
            }
            _ => Ok((Some(index), index + 1)),
        };
    }
    let may_be_one_column = is_delimiter_inferred && may_be_one_number(numeric_row, delimiter);
    match rows[..index].last() {
        Some(comment) if has_data_length(comment) => Ok((Some(index - 1), index)),
        Some(title) if title.cells.len() == 1 && may_be_one_column => Err(title.make_error(
            "this may name one column with decimal commas or thousands separators; name every column, or set \
             `delimiter` in `table::Options`",
        )),
        _ => Ok((None, index)),
    }
}

/// A header has a name, and no numbers except column indices from 0, as pandas writes them, or years that the `next`
/// row does not have. Consecutive years need no name beside them.
fn is_header(row: &Row, next: Option<&Row>) -> Result<bool> {
    let numeric_cells = || row.cells.iter().enumerate().filter(|(_, cell)| looks_numeric(cell));
    let are_indices = numeric_cells().zip(0..).all(|((_, cell), index)| parse_integer(cell) == Some(index));
    let are_years = numeric_cells()
        .all(|(column, cell)| is_year(cell) && !next.is_some_and(|next| is_year(next.cell(column))));
    let has_index_column = row.cell(0).is_empty() && numeric_cells().count() + 1 == row.cells.len();
    let has_name = row.cells.iter().any(|cell| is_name(cell));
    let are_consecutive = row.cells.len() > 1
        && row.cells.array_windows().all(|[left, right]| {
            parse_integer(left).is_some_and(|left| parse_integer(right) == left.checked_add(1))
        });
    if (are_indices || are_years) && (has_name || has_index_column) || are_years && are_consecutive {
        return Ok(true);
    }
    match row.cells.iter().position(|cell| is_word(cell)) {
        Some(column) => {
            Err(row
                .make_header_error(&format!("{} is not a number such as 1234.5", describe_cell(row, column))))
        }
        None if (are_indices || are_years) && numeric_cells().count() == row.cells.len().max(1) => {
            Err(row.make_header_error(&format!("{} may be the names of the columns", row.format_cells())))
        }
        None => Ok(false),
    }
}

/// Whether the delimiters in `row` may be a decimal comma or thousands separators.
fn may_be_one_number(row: &Row, delimiter: u8) -> bool {
    let is_digit_group = |cell: &str| cell.split(['.', ',']).next().is_some_and(|digits| digits.len() == 3);
    match (delimiter, &row.cells[..]) {
        (_, [first, ..]) if first.contains('.') => false,
        (b',', [_, fraction]) if !fraction.contains('.') => true,
        (b',' | b' ', [_, groups @ ..]) => groups.iter().all(|cell| is_digit_group(cell)),
        _ => false,
    }
}

pub(super) fn is_comment(row: &Row, delimiter: u8) -> bool {
    row.cell(0).starts_with("# ") || row.cell(0) == "#" && (delimiter == b' ' || row.cells.len() == 1)
}

/// Whether `row` is not a comment, and has a cell that is meant as a number.
pub(super) fn has_number(row: &Row, delimiter: u8) -> bool {
    !is_comment(row, delimiter) && row.cells.iter().any(|cell| looks_numeric(cell))
}

/// The cells of `row`, without the `#` of a comment.
fn get_names<'a>(row: &'a Row, delimiter: u8) -> impl Iterator<Item = &'a str> {
    let first = match row.cell(0) {
        "#" if is_comment(row, delimiter) => None,
        cell => Some(cell.strip_prefix("# ").unwrap_or(cell)),
    };
    first.into_iter().chain(row.cells.iter().skip(1).map(AsRef::as_ref)).map(str::trim)
}

pub(super) fn copy_names(row: &Row, delimiter: u8) -> Result<Vec<String>, Fault> {
    memory::collect(get_names(row, delimiter).map(memory::string))
}

/// Whether `cell` is a number, a malformed one such as `$5`, or a marker for a missing one.
fn looks_numeric(cell: &str) -> bool {
    cell.parse::<f64>().is_ok()
        || MISSING_VALUES.iter().any(|marker| cell.eq_ignore_ascii_case(marker))
        || cell.contains(char::is_numeric)
            && cell.chars().all(|letter| !letter.is_alphabetic() || letter.eq_ignore_ascii_case(&'e'))
            && !cell.starts_with(['e', 'E'])
}

/// Whether `cell` has text that is not meant as a number.
fn is_word(cell: &str) -> bool {
    !cell.is_empty() && !looks_numeric(cell)
}

/// Whether `cell` is a word with a letter before any digit, unlike `5 kg`.
fn is_name(cell: &str) -> bool {
    is_word(cell) && cell.chars().find(|letter| letter.is_alphanumeric()).is_some_and(char::is_alphabetic)
}

fn is_year(cell: &str) -> bool {
    matches!(parse_integer(cell), Some(1900..2100))
}

fn parse_integer(cell: &str) -> Option<usize> {
    cell.parse().ok()
}

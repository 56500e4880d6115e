//! Which columns hold the texts and the labels.

use foldhash::HashSet;

use crate::table::{Header, Row};
use crate::{Error, Fault, Result, memory};

pub(super) const TEXT_NAMES: &[&str] =
    &["text", "sentence", "review", "tweet", "message", "comment", "content", "document", "utterance"];
pub(super) const LABEL_NAMES: &[&str] =
    &["label", "labels", "class", "category", "sentiment", "polarity", "target", "intent", "topic", "tag"];

/// A column with a larger fraction of distinct values holds identifiers, not labels.
const MAX_DISTINCT_LABEL_FRACTION: f64 = 0.9;

/// A column of a table. A `&str` or a `usize` converts into one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Column {
    /// As in the header, in upper or lower case.
    Name(String),
    /// Counted from 0.
    Number(usize),
}

impl From<&str> for Column {
    fn from(name: &str) -> Self {
        Column::Name(name.into())
    }
}

impl From<usize> for Column {
    fn from(number: usize) -> Self {
        Column::Number(number)
    }
}

/// Returns the indices of the text and label columns that the caller selected.
pub(super) fn resolve(first: &Row, [text, label]: &[Column; 2], header: Header) -> Result<[usize; 2]> {
    let get_index = |column: &Column| match column {
        &Column::Number(index) if index < first.padded_length => Ok(index),
        Column::Number(index) => Err(first
            .make_error(format!("there is no column {index}: they are 0 to {}", first.padded_length - 1))),
        Column::Name(name) if header == Header::Absent => Err(Fault::Argument(format!(
            "the column {name:?} needs a header, but `header` is `Header::Absent`"
        ))
        .into()),
        Column::Name(name) => match find_columns(first, &[name])[..] {
            [index] => Ok(index),
            [] => Err(first
                .make_error(format!("no column is named {name:?}: the line has {}", first.format_cells()))),
            _ => {
                Err(first.make_error(format!("several columns are named {name:?}; choose one by its number")))
            }
        },
    };
    match [get_index(text)?, get_index(label)?] {
        [text, label] if text == label => {
            Err(first.make_error(format!("column {text} cannot be both the text and the label")))
        }
        columns => Ok(columns),
    }
}

/// Returns the indices of the text and label columns, if `header` has exactly one usual name for each.
pub(super) fn find_by_names(header: &Row) -> Option<[usize; 2]> {
    match (&find_columns(header, TEXT_NAMES)[..], &find_columns(header, LABEL_NAMES)[..]) {
        (&[text], &[label]) => Some([text, label]),
        _ => None,
    }
}

/// Of two columns, the labels have clearly fewer words or distinct values than the texts, and no more of either.
/// Failing that, a usual name in the first row decides.
pub(super) fn infer(rows: &[Row]) -> Result<[usize; 2]> {
    if rows.iter().any(|row| row.cells.len() > 2) {
        return Err(make_columns_error(&rows[0]));
    }
    let word_counts = [0, 1].map(|column| rows.iter().map(|row| count_words(row.cell(column))).sum());
    let measures = [word_counts, [count_distinct(rows.iter(), 0)?, count_distinct(rows.iter(), 1)?]];
    let is_shown_by_content = |&[text, label]: &[usize; 2]| {
        measures.iter().all(|measure| measure[label] <= measure[text])
            && measures.iter().any(|measure| 3 * measure[label] <= 2 * measure[text])
    };
    let is_shown_by_name = |&[text, label]: &[usize; 2]| {
        is_among(rows[0].cell(text), TEXT_NAMES) || is_among(rows[0].cell(label), LABEL_NAMES)
    };
    let orders = [[0, 1], [1, 0]].into_iter();
    let columns = orders.clone().find(is_shown_by_content).or_else(|| orders.clone().find(is_shown_by_name));
    columns.ok_or_else(|| make_columns_error(&rows[0]))
}

/// Rejects inferred columns that contradict the header, or of which one holds identifiers.
pub(super) fn check_inferred<'a>(
    first: &Row,
    has_header: bool,
    data_rows: impl Iterator<Item = &'a Row<'a>> + Clone,
    [text, label]: [usize; 2],
) -> Result<()> {
    let is_named = |column, names| has_header && is_among(first.cell(column), names);
    if is_named(label, TEXT_NAMES) || is_named(text, LABEL_NAMES) {
        return Err(make_columns_error(first));
    }
    let (row_count, label_count) = (data_rows.clone().count(), count_distinct(data_rows.clone(), label)?);
    // Two examples of two classes cannot repeat a label.
    let expects_repeats = !is_named(label, LABEL_NAMES) && (row_count > 2 || is_named(text, TEXT_NAMES));
    let cause = if expects_repeats && label_count as f64 > MAX_DISTINCT_LABEL_FRACTION * row_count as f64 {
        format!(
            "there is no label column: column {label} has {label_count} distinct values in {row_count} rows"
        )
    } else if data_rows.clone().all(|row| is_number(row.cell(text))) {
        format!("there is no text column: column {text} has only numbers")
    } else {
        return Ok(());
    };
    Err(first.make_error(format!("{cause}; to use it anyway, choose the columns with `read_columns`")))
}

fn make_columns_error(first: &Row) -> Error {
    first.make_error(format!(
        "it is not clear which of {} is the text and which the label; name them text and label in a header, or \
         choose them with `read_columns`",
        first.format_cells()
    ))
}

/// Returns the first two columns in which `row` has one of `names`.
pub(super) fn find_columns(row: &Row, names: &[&str]) -> Vec<usize> {
    (0..row.cells.len()).filter(|&column| is_among(row.cell(column), names)).take(2).collect()
}

/// Whether `cell` is one of `names`, ignoring case.
pub(super) fn is_among(cell: &str, names: &[&str]) -> bool {
    let to_lowercase = |text| str::chars(text).flat_map(char::to_lowercase);
    names.iter().any(|name| to_lowercase(name).eq(to_lowercase(cell)))
}

fn count_distinct<'a>(rows: impl Iterator<Item = &'a Row<'a>>, column: usize) -> Result<usize> {
    let mut values = HashSet::default();
    values.try_reserve(rows.size_hint().0).map_err(memory::refused)?;
    for row in rows {
        values.try_reserve(1).map_err(memory::refused)?;
        values.insert(row.cell(column));
    }
    Ok(values.len())
}

pub(super) fn count_words(cell: &str) -> usize {
    cell.split_whitespace().count()
}

pub(super) fn is_number(cell: &str) -> bool {
    cell.parse::<f64>().is_ok()
}

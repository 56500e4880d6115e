//! Tagged words in columns, as in CoNLL-2000, CoNLL-2003, WikiGold and WNUT.
//!
//! A line holds one token, and a blank line ends a sentence. Columns are separated by tabs, or by spaces in a line
//! without tabs. Between tabs, an empty cell keeps its column. `-DOCSTART-` lines are skipped, and so are comments
//! such as `# key = value` before a sentence. Otherwise `#` is a word like any other.

use std::path::Path;

use crate::error::quoted;
use crate::{Fault, Result, memory, text};

/// One line of a file: a word, its tag, and any columns between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// At least two, with a tab between them.
    columns: String,
}

impl Token {
    /// The first column.
    pub fn word(&self) -> &str {
        self.columns.split('\t').next().unwrap_or_default()
    }

    /// The last column.
    pub fn tag(&self) -> &str {
        self.columns.rsplit('\t').next().unwrap_or_default()
    }

    /// The column with this number, counted from 0, if the file has it.
    pub fn column(&self, number: usize) -> Option<&str> {
        self.columns.split('\t').nth(number)
    }
}

/// The tokens of a sentence, of which there is at least one.
pub type Sentence = Vec<Token>;

/// Reads the sentences of a file.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<Sentence>> {
    text::read(path.as_ref(), parse)
}

/// Reads the sentences of some text.
///
/// ```
/// let sentences = lockgrad_data::conll::parse("Oslo NNP B-LOC\nsleeps VBZ O\n\nYes UH O\n")?;
/// let oslo = &sentences[0][0];
/// assert_eq!((sentences.len(), oslo.word(), oslo.column(1), oslo.tag()), (2, "Oslo", Some("NNP"), "B-LOC"));
/// # Ok::<(), lockgrad_data::Error>(())
/// ```
pub fn parse(text: &str) -> Result<Vec<Sentence>> {
    let has_tabs = text.trim_ascii_end().rsplit(['\r', '\n']).next().is_some_and(|line| line.contains('\t'));
    let mut sentences: Vec<Sentence> = Vec::new();
    let (mut first, mut is_in_sentence, mut blank_count, mut max_blank_count) = (None, false, 0, 0);
    for (line, text) in text::lines(text) {
        let content = text.trim_ascii();
        if content.is_empty() {
            (is_in_sentence, blank_count) = (false, blank_count + usize::from(first.is_some()));
            continue;
        }
        max_blank_count = max_blank_count.max(std::mem::take(&mut blank_count));
        if content.starts_with("-DOCSTART-") || !is_in_sentence && is_comment(content, has_tabs) {
            is_in_sentence = false;
            continue;
        }
        let token = parse_token(text)?;
        let column_count = token.columns.bytes().filter(|&byte| byte == b'\t').count() + 1;
        check_token(&token, column_count, *first.get_or_insert((line, column_count)))
            .map_err(|fault| fault.at(line))?;
        match sentences.last_mut() {
            Some(sentence) if is_in_sentence => memory::push(sentence, token)?,
            _ => memory::push(&mut sentences, memory::one(token)?)?,
        }
        is_in_sentence = true;
    }
    let first_line = first.map_or(1, |(line, _)| line);
    if sentences.iter().flatten().all(|token| token.word().is_empty()) {
        return Err(Fault::format("there are no words").at(first_line));
    }
    // Double spacing turns each word into a sentence, and each break into several blank lines.
    if max_blank_count > 1 && sentences.iter().all(|sentence| sentence.len() == 1) {
        let cause = "a blank line follows every word; keep blank lines between sentences only";
        return Err(Fault::format(cause).at(first_line + 1));
    }
    check_first_tag(&sentences).map_err(|fault| fault.at(first_line))?;
    Ok(sentences)
}

/// Whether `line` is `# key = value` or `# key=value` or, in a file that `has_tabs`, any `# text` without a tab.
fn is_comment(line: &str, has_tabs: bool) -> bool {
    let Some(comment) = line.strip_prefix("# ") else { return false };
    let fields = comment.split_ascii_whitespace();
    has_tabs && !comment.contains('\t')
        || fields.clone().skip(1).any(|field| field == "=")
        || fields.count() == 1 && comment.trim_ascii().trim_matches('=').contains('=')
}

fn parse_token(line: &str) -> Result<Token, Fault> {
    let line = line.trim_ascii_end();
    let columns = if line.contains('\t') {
        // A cell that consists of spaces is a whitespace token, and is not trimmed.
        let cells =
            line.split('\t').map(|cell| if cell.trim_ascii().is_empty() { cell } else { cell.trim_ascii() });
        memory::join(cells, "\t", line.len())
    } else {
        memory::join(line.split_ascii_whitespace(), "\t", line.len())
    };
    Ok(Token { columns: columns? })
}

fn check_token(
    token: &Token,
    column_count: usize,
    (first_line, expected): (usize, usize),
) -> Result<(), Fault> {
    let cause = if expected == 1 {
        "expected a word and a tag, separated by a space or a tab".into()
    } else if column_count != expected {
        format!("expected {expected} columns, as in line {first_line}, but found {column_count}")
    } else if token.columns.ends_with('"') && token.tag().len() > 2 && token.tag().starts_with('"') {
        format!("the tag {} is in quotes; save the file without them", quoted(token.tag().trim_matches('"')))
    } else {
        return Ok(());
    };
    Err(Fault::Format(cause))
}

/// Rejects a title or a header: a first line whose tag is the only one outside the span schemes, or the only one that
/// is a word with lowercase letters.
fn check_first_tag(sentences: &[Sentence]) -> Result<(), Fault> {
    let (first, others) = (sentences[0][0].tag(), sentences.iter().flatten().skip(1).map(Token::tag));
    let is_only = |predicate: fn(&str) -> bool| predicate(first) && !others.clone().any(predicate);
    let lacks_span_prefix = |tag: &str| !matches!(tag.as_bytes(), [b'O'] | [b'A'..=b'Z', b'-' | b'_', ..]);
    let is_word = |tag: &str| {
        tag.len() > 2
            && tag.bytes().all(|byte| byte.is_ascii_alphabetic())
            && tag.contains(char::is_lowercase)
    };
    if (is_only(lacks_span_prefix) || is_only(is_word)) && others.clone().any(|tag| tag != "O") {
        return Err(Fault::Format(format!(
            "this line is probably a title or a header, since {} is unlike every other tag; remove it",
            quoted(first)
        )));
    }
    Ok(())
}

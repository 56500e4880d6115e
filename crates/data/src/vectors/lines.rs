//! The text formats: a line for each word and its numbers.

use std::io::BufRead;

use super::header::Header;
use super::{Kept, read_until, validate_utf8};
use crate::error::quoted;
use crate::{Fault, Result};

/// Offers each vector to `kept`, and returns their width.
pub(super) fn read(mut input: impl BufRead, header: Option<Header>, kept: &mut Kept) -> Result<usize> {
    let (mut known_width, mut header_is_due) = (header.map(|header| header.width), header.is_some());
    let (mut line, mut found, mut bytes) = (0, 0, Vec::new());
    loop {
        let in_next_line = |fault: Fault| fault.at(line + 1);
        read_until(&mut input, b'\n', &mut bytes, "the line").map_err(in_next_line)?;
        if bytes.is_empty() {
            break;
        }
        let text = validate_utf8(bytes.trim_ascii_end()).map_err(in_next_line)?;
        for text in text.split('\r').map(str::trim_ascii) {
            line += 1;
            if text.is_empty() || std::mem::take(&mut header_is_due) {
                continue;
            }
            known_width = known_width.or_else(|| width(text));
            add(text, known_width, kept).map_err(|fault| fault.at(line))?;
            found += 1;
        }
    }
    let cause = match (header, known_width) {
        (Some(Header { count, .. }), _) if count != found => {
            format!("the header gives {count} vectors, and there are {found}")
        }
        (_, Some(width)) => return Ok(width),
        (_, None) => "there are no vectors".into(),
    };
    Err(Fault::Format(cause).at(1))
}

/// How many fields a line has from its first number on. Its first field is a word, whatever that looks like.
pub(super) fn width(line: &str) -> Option<usize> {
    let numbers = line.split_ascii_whitespace().skip(1).skip_while(|field| !is_number(field));
    Some(numbers.count()).filter(|&width| width > 0)
}

/// The word is all that comes before the last `width` fields, since some of GloVe's hold spaces.
fn add(line: &str, width: Option<usize>, kept: &mut Kept) -> Result<(), Fault> {
    let width = width.ok_or_else(|| {
        Fault::format("expected a word and then numbers such as -0.25, separated by spaces")
    })?;
    let mut numbers = line;
    for _ in width..count_fields(line) {
        numbers = numbers.trim_ascii_start().trim_start_matches(|letter: char| !letter.is_ascii_whitespace());
    }
    let word = &line[..line.len() - numbers.len()];
    if word.is_empty() || word.split_ascii_whitespace().skip(1).any(is_number) {
        let found = count_fields(line) - 1;
        return Err(Fault::Format(format!("expected {width} numbers after the word, but found {found}")));
    }
    let broken = |field| Fault::Format(format!("{} is not a number such as -0.25", quoted(field)));
    kept.offer(word, numbers.split_ascii_whitespace().map(|field| field.parse().map_err(|_| broken(field))))
}

/// This is most of the work for a word that is not kept, so it is in a form that the compiler vectorises.
fn count_fields(line: &str) -> usize {
    let pairs = line.as_bytes().iter().zip(&line.as_bytes()[1..]);
    let starts =
        pairs.map(|(left, right)| u32::from(left.is_ascii_whitespace() & !right.is_ascii_whitespace()));
    1 + starts.sum::<u32>() as usize
}

fn is_number(field: &str) -> bool {
    field.parse().is_ok_and(f64::is_finite)
}

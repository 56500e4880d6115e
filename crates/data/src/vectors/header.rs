//! What the start of a file shows of its format.

use super::{lines, replace_invalid};
use crate::{Fault, Limit};

/// The first line of a file from word2vec or fastText.
#[derive(Clone, Copy)]
pub(super) struct Header {
    /// How many vectors follow.
    pub count: u64,
    /// How many numbers each has.
    pub width: usize,
}

pub(super) enum Format {
    Text(Option<Header>),
    Binary(Header),
}

pub(super) fn format(start: &[u8]) -> Result<Format, Fault> {
    if start.starts_with(&[0xba, 0x16, 0x4f, 0x2f]) {
        return Err(Fault::format("this is a fastText model; use its .vec file"));
    }
    let mut lines = start.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.trim_ascii().is_empty());
    let Some(header) = lines.next().and_then(header) else {
        return Ok(Format::Text(None));
    };
    let width = header.width;
    Limit::Vector.check((width as u64).saturating_mul(4), format_args!("a vector of {width} numbers"))?;
    // Nothing marks the binary format. A first vector that is broken text must not be taken for it.
    let is_control = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
    let is_text = lines::width(&replace_invalid(lines.next().unwrap_or_default())?) == Some(width)
        || !start.iter().any(is_control) && str::from_utf8(start).err().and_then(|e| e.error_len()).is_none();
    Ok(if is_text { Format::Text(Some(header)) } else { Format::Binary(header) })
}

fn header(line: &[u8]) -> Option<Header> {
    let (count, width) = str::from_utf8(line).ok()?.trim_ascii().split_once([' ', '\t'])?;
    let width = width.trim_ascii().parse().ok().filter(|&width| width > 0)?;
    Some(Header { count: count.parse().ok()?, width })
}

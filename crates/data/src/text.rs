//! Decoding of text files, and splitting into numbered lines.

use std::io::Read;
use std::path::Path;

use encoding_rs::{DecoderResult, Encoding, UTF_8};

use crate::{Fault, Limit, Result, input, memory};

/// The remedy for invalid bytes, in a format whose reader has no `encoding` option.
pub(crate) const SAVE_AS_UTF_8: &str = "save it as UTF-8";

/// Decodes the file at `path` as UTF-8, and passes the text to `parse`.
pub(crate) fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    input::read(path, Limit::File, |input| parse(&decode(input, UTF_8, SAVE_AS_UTF_8)?))
}

/// Decodes all of `input`. A byte order mark overrides `encoding`. The error for invalid bytes ends with `remedy`.
pub(crate) fn decode(input: &mut dyn Read, encoding: &'static Encoding, remedy: &str) -> Result<String> {
    let (bytes, mut decoder) = (read_bytes(input)?, encoding.new_decoder());
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = memory::empty_string(capacity.ok_or(Fault::OutOfMemory)?)?;
    if decoder.decode_to_string_without_replacement(&bytes, &mut text, true).0 != DecoderResult::InputEmpty {
        text.push(char::REPLACEMENT_CHARACTER);
        return Err(make_encoding_fault(decoder.encoding(), remedy).at(lines(&text).count()));
    }
    if text.bytes().take(2).any(|byte| byte == 0) {
        let cause = format!("this is not text, or it is UTF-16 without a byte order mark; {remedy}");
        return Err(Fault::Format(cause).into());
    }
    Ok(text)
}

pub(crate) fn make_encoding_fault(encoding: &'static Encoding, remedy: &str) -> Fault {
    Fault::Format(format!("the text is not {}; {remedy}", encoding.name()))
}

/// Reads all of `input`, and stops at the first line that exceeds [`Limit::Line`].
fn read_bytes(input: &mut dyn Read) -> Result<Vec<u8>> {
    let (mut bytes, mut last_line_length) = (Vec::new(), 0);
    loop {
        let chunk_size = Limit::Line.most() + 1 - last_line_length;
        if input::take(input, chunk_size, &mut bytes)? < chunk_size {
            return Ok(bytes);
        }
        last_line_length = bytes.iter().rev().take_while(|byte| !b"\r\n".contains(byte)).count() as u64;
        let line = || bytes.iter().filter(|&&byte| byte == b'\n').count() + 1;
        Limit::Line.check(last_line_length, "the line").map_err(|fault| fault.at(line()))?;
    }
}

/// Each line with its number. A byte order mark can start any line of a file that was joined from several.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    // Windows makes `\r\r\n` of a `\r\n` that is written as text, and that is still one ending.
    let lines = text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'));
    (1..).zip(lines.map(|line| line.trim_start_matches('\u{feff}')))
}

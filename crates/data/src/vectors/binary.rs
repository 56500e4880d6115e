//! word2vec's binary format: after the header, each word, a space, and its vector as little-endian `f32`.

use std::io::BufRead;

use super::header::Header;
use super::{Kept, read_until, validate_utf8};
use crate::{Fault, Limit, input};

/// Offers each vector to `kept`, and returns their width.
pub(super) fn read(mut input: impl BufRead, header: Header, kept: &mut Kept) -> Result<usize, Fault> {
    let Header { count, width } = header;
    let (size, mut word, mut vector) = (4 * width as u64, Vec::new(), Vec::new());
    read_until(&mut input, b'\n', &mut word, "the header")?;
    for found in 0..count {
        read_until(&mut input, b' ', &mut word, "a word")?;
        vector.clear();
        if word.pop() != Some(b' ') || input::take(&mut input, size, &mut vector)? < size {
            return Err(Fault::Format(format!(
                "the file is cut short: the header gives {count} vectors, and there are {found}"
            )));
        }
        // word2vec ends a vector with a newline and gensim does not.
        let word = validate_utf8(&word)?;
        let vector = vector.as_chunks().0.iter().map(|&bytes| Ok(f32::from_le_bytes(bytes)));
        kept.offer(word.trim_start_matches('\n'), vector)?;
    }
    word.clear();
    input::take(&mut input, Limit::Vector.most(), &mut word)?;
    match word.trim_ascii() {
        [] => Ok(width),
        _ => Err(Fault::Format(format!("the file goes on after the {count} vectors that its header gives"))),
    }
}

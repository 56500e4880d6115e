//! Pretrained word vectors: GloVe's text, the text of word2vec and fastText, and word2vec's binary format.
//!
//! The content shows the format, and whether it is gzipped. Of a word that comes twice, the first vector is kept.

mod binary;
mod header;
mod lines;

use std::borrow::Cow;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use ndarray::Array2;

use self::header::Format;
use crate::error::quoted;
use crate::{Fault, Limit, Result, Vocabulary, input, memory, text};

/// word2vec truncates words to about 100 bytes. In a shorter word than this, an incomplete character is an error.
const MIN_TRUNCATED_WORD_LENGTH: usize = 50;

/// Words, and a vector for each.
#[derive(Clone, Debug, PartialEq)]
pub struct Vectors {
    /// In the order of the file.
    pub words: Vocabulary,
    /// A row for each word.
    pub values: Array2<f32>,
}

impl Vectors {
    /// Copies the vector of each entry of `vocabulary` to its row of `table`, and returns how many had one. The
    /// other rows stay as they are. Words must match exactly, in case too.
    pub fn copy_into(&self, vocabulary: &Vocabulary, table: &mut Array2<f32>) -> Result<usize> {
        let (words, width) = (vocabulary.len(), self.values.ncols());
        if table.nrows() < words || table.ncols() != width {
            let shape = table.shape();
            let cause =
                format!("a table of {shape:?} cannot take {words} words with vectors of {width} numbers");
            return Err(Fault::Argument(cause).into());
        }
        let mut found = 0;
        for (word, vector) in self.words.iter().zip(self.values.rows()) {
            if let Some(row) = vocabulary.get(word) {
                table.row_mut(row).assign(&vector);
                found += 1;
            }
        }
        Ok(found)
    }
}

/// Reads all the vectors of a file.
pub fn read(path: impl AsRef<Path>) -> Result<Vectors> {
    read_only(path, |_| true)
}

/// Reads the vectors of the words that `keep` accepts. The others take no memory, and their numbers are counted
/// but not read.
///
/// ```no_run
/// let vectors = lockgrad_data::vectors::read_only("cc.en.300.vec.gz", |word| word.len() < 5)?;
/// let cat = vectors.words.get("cat").map(|row| vectors.values.row(row));
/// # Ok::<(), lockgrad_data::Error>(())
/// ```
pub fn read_only(path: impl AsRef<Path>, keep: impl Fn(&str) -> bool) -> Result<Vectors> {
    input::read(path.as_ref(), Limit::VectorFile, |input| parse(input, &keep))
}

fn parse(input: &mut dyn Read, keep: &dyn Fn(&str) -> bool) -> Result<Vectors> {
    let mut start = Vec::new();
    input::take(input, Limit::Vector.most(), &mut start)?;
    if Encoding::for_bom(&start).is_some() {
        start = text::decode(&mut start.chain(&mut *input), UTF_8, text::SAVE_AS_UTF_8)?.into_bytes();
    }
    let format = header::format(&start)?;
    memory::check(0)?;
    let input = BufReader::with_capacity(1 << 16, start.chain(input));
    let mut kept = Kept { keep, words: Vocabulary::new(), values: Vec::new() };
    let width = match format {
        Format::Binary(header) => binary::read(input, header, &mut kept)?,
        Format::Text(header) => lines::read(input, header, &mut kept)?,
    };
    let values = Array2::from_shape_vec((kept.words.len(), width), kept.values);
    Ok(Vectors { words: kept.words, values: values.expect("each word has a vector of that width") })
}

/// Puts in `bytes` all up to the next `end`, and that too. They are `what` if they pass the limit.
fn read_until(input: &mut impl BufRead, end: u8, bytes: &mut Vec<u8>, what: &str) -> Result<(), Fault> {
    let room = Limit::Vector.most() + 1;
    bytes.clear();
    bytes.try_reserve_exact(room as usize).map_err(memory::refused)?;
    Limit::Vector.check(input.take(room).read_until(end, bytes).map_err(input::fault)? as u64, what)
}

/// Checks that `bytes` are UTF-8, except for the last character of a word that word2vec truncated.
fn validate_utf8(bytes: &[u8]) -> Result<Cow<'_, str>, Fault> {
    let is_valid_or_truncated = |word| {
        str::from_utf8(word).err().is_none_or(|error| {
            error.error_len().is_none() && error.valid_up_to() >= MIN_TRUNCATED_WORD_LENGTH
        })
    };
    match str::from_utf8(bytes) {
        Ok(text) => Ok(text.into()),
        Err(_) if bytes.split(u8::is_ascii_whitespace).all(is_valid_or_truncated) => replace_invalid(bytes),
        Err(_) => Err(text::make_encoding_fault(UTF_8, text::SAVE_AS_UTF_8)),
    }
}

/// Replaces each invalid UTF-8 sequence with U+FFFD.
fn replace_invalid(bytes: &[u8]) -> Result<Cow<'_, str>, Fault> {
    // A byte may become three, in a string that grows by doubling.
    memory::check(6 * bytes.len() as u64).map(|()| String::from_utf8_lossy(bytes))
}

/// The vectors so far.
struct Kept<'a> {
    keep: &'a dyn Fn(&str) -> bool,
    words: Vocabulary,
    values: Vec<f32>,
}

impl Kept<'_> {
    /// Draws on `vector` only if `word` is wanted and new.
    fn offer(&mut self, word: &str, vector: impl Iterator<Item = Result<f32, Fault>>) -> Result<(), Fault> {
        if (self.keep)(word) && self.words.try_add(word)? {
            for value in vector {
                match value? {
                    value if value.is_finite() => memory::push(&mut self.values, value)?,
                    value => {
                        return Err(Fault::Format(format!("the vector of {} holds {value}", quoted(word))));
                    }
                }
            }
        }
        Ok(())
    }
}

//! Files for the readers to read.

#![allow(dead_code, reason = "each test file uses a part")]

pub mod mutation;
pub mod scarcity;

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

pub fn in_a_file<T>(bytes: &[u8], read: impl FnOnce(std::path::PathBuf) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    read(file.path().to_owned())
}

pub fn as_editors_save(text: &str) -> Vec<Vec<u8>> {
    let endings = ["\r\n", "\r", "\n\n", " \n", "\t\n", "\r\r\n"].map(|ending| text.replace('\n', ending));
    let texts = endings.into_iter().chain([
        format!("\u{feff}{text}"),
        format!("\n{text}\n\n"),
        text.trim_end().to_owned(),
    ]);
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    texts.map(String::into_bytes).chain([utf16]).collect()
}

/// Asserts that `result` is an error whose message contains `expected`.
#[track_caller]
pub fn assert_error<T: std::fmt::Debug>(result: lockgrad_data::Result<T>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "expected {expected:?} in {message:?}");
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

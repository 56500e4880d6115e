#![no_main]

use lockgrad::data::csv;
use lockgrad::data::table::{Header, Options};
use lockgrad_fuzz::file;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = file(bytes);
    let options = Options { header: Header::Line(2), encoding: Some("shift_jis"), ..Options::default() };
    for csv::Table { header, rows } in [csv::read(path), csv::read_with(path, options)].into_iter().flatten()
    {
        assert!(!rows.is_empty() && rows.iter().all(|number| number.is_finite()));
        assert!(header.is_none_or(|names| names.len() == rows.ncols()));
    }
});

//! The readers and checkpoints, on generated files of about a megabyte.

use std::fs;
use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use lockgrad::data::{conll, conllu, csv, idx, images, labelled, npy, npz, trees, vectors};
use lockgrad::prelude::*;

use crate::Timer;
use crate::table::filled;

/// Writes a file at the path, and gives a timer that works on it.
type Prepare = for<'a> fn(&'a Path) -> Result<Timer<'a>>;

fn timed<'a, T, E: Into<anyhow::Error>>(mut work: impl FnMut() -> Result<T, E> + 'a) -> Result<Timer<'a>> {
    Ok(Box::new(move || {
        let start = Instant::now();
        black_box(work().map_err(Into::into)?);
        Ok(start.elapsed())
    }))
}

fn text<'a, T: 'a>(
    path: &'a Path,
    read: fn(&'a Path) -> lockgrad::data::Result<T>,
    entry: fn(usize) -> String,
) -> Result<Timer<'a>> {
    fs::write(path, String::from_iter((0..(1 << 20) / entry(1000).len()).map(entry)))?;
    timed(move || read(path))
}

fn numbers(seed: usize, separator: &str) -> String {
    Vec::from_iter(filled(&[50], seed).iter().map(|x| format!("{x:.5}"))).join(separator)
}

fn model() -> Result<Parameters> {
    let mut parameters = Parameters::new(1);
    StackedLstm::new(&mut parameters, "model", 128, 128, 2)?;
    Ok(parameters)
}

pub const CASES: &[(&str, Prepare)] = &[
    ("read/conll", |path| text(path, conll::read, |i| format!("word{i} NN B-NP\n").repeat(12) + "\n")),
    ("read/conllu", |path| {
        text(path, conllu::read, |i| {
            let word = |n| format!("{n}\tword{i}\tword\tNOUN\tNN\t_\t{}\tdep\t_\t_\n", n - 1);
            String::from_iter((1..=12).map(word)) + "\n"
        })
    }),
    ("read/trees", |path| {
        text(path, trees::read, |i| format!("(3 (2 (2 a) (4 word{i})) (1 (2 is) (0 here)))\n"))
    }),
    ("read/csv", |path| text(path, csv::read, |i| numbers(i, ",") + "\n")),
    ("read/labelled", |path| {
        text(path, labelled::read, |i| format!("a text of some words, number {i}\t{}\n", i % 2))
    }),
    ("read/vectors", |path| text(path, vectors::read, |i| format!("word{i} {}\n", numbers(i, " ")))),
    ("read/idx", |path| {
        fs::write(path, [&[0, 0, 8, 2, 0, 0, 4, 0, 0, 0, 4, 0][..], &vec![7; 1 << 20]].concat())?;
        timed(move || idx::read::<f32>(path))
    }),
    ("read/npy", |path| {
        npy::write(path, filled(&[512, 512], 0))?;
        timed(move || npy::read::<f32>(path))
    }),
    ("read/npz", |path| {
        npz::write(path, [("array", filled(&[512, 512], 0))])?;
        timed(move || npz::read::<f32>(path))
    }),
    ("read/png", |path| {
        let mut encoder = png::Encoder::new(fs::File::create(path)?, 512, 512);
        encoder.set_color(png::ColorType::Rgb);
        let pixels = Vec::from_iter(filled(&[512, 512, 3], 0).iter().map(|x| (x * 127.0 + 128.0) as u8));
        encoder.write_header()?.write_image_data(&pixels)?;
        timed(move || images::read(path))
    }),
    ("checkpoint/save", |path| {
        let parameters = model()?;
        timed(move || Checkpoint::of(&parameters)?.save(path))
    }),
    ("checkpoint/load", |path| {
        let parameters = model()?;
        Checkpoint::of(&parameters)?.save(path)?;
        timed(move || Checkpoint::open(path)?.load(&parameters))
    }),
];

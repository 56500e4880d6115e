//! Whether time and memory grow faster than the work, at ten times the batch, the length and the vocabulary.
//!
//! Each size trains a BiLSTM tagger on one thread, in a process of its own so that its peak memory is its own.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use lockgrad::prelude::*;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

const SIZES: [[usize; 3]; 7] = [
    [32, 20, 20_000],
    [320, 20, 20_000],
    [3200, 20, 20_000],
    [32, 200, 20_000],
    [32, 2000, 20_000],
    [32, 20, 200_000],
    [32, 20, 2_000_000],
];

fn measure([batch, length, vocabulary]: [usize; 3]) -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let words = Embedding::new(parameters, "words", vocabulary, 64)?;
    let (context, output) =
        (BiLstm::new(parameters, "context", 64, 64)?, Linear::new(parameters, "output", 128, 17)?);
    let (mut trainer, mut rng) =
        (Trainer::new(Sgd::new(0.01)).with_threads(1), Xoshiro256PlusPlus::seed_from_u64(1));
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5 || began.elapsed().as_secs() < 1 {
        let mut sentence = |_| Vec::from_iter((0..length).map(|_| rng.random_range(0..vocabulary)));
        let (sentences, start) = (Vec::from_iter((0..batch).map(&mut sentence)), Instant::now());
        trainer.step(&sentences, |g, sentence| {
            let states = context.run(&Vec::from_iter(sentence.iter().map(|&word| words.lookup(g, word))));
            let loss = |(&state, word): (_, &usize)| output.apply(state).cross_entropy(word % 17);
            g.padd(states.iter().zip(sentence).map(loss)) / length as f64
        })?;
        times.push(start.elapsed());
    }
    times.sort();
    let each = times[times.len() / 2].as_secs_f64() * 1e6 / (batch * length) as f64;
    let status = std::fs::read_to_string("/proc/self/status").context("peak memory is read from Linux")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim();
    println!("batch {batch:4}, length {length:4}, vocabulary {vocabulary:7}: {each:.2} µs a word, {peak}");
    Ok(())
}

fn main() -> Result<()> {
    if let Some(size) = std::env::args().find_map(|argument| SIZES.get(argument.parse::<usize>().ok()?)) {
        return measure(*size);
    }
    for index in 0..SIZES.len() {
        let status = Command::new(std::env::current_exe()?).arg(index.to_string()).status()?;
        anyhow::ensure!(status.success(), "size {index} failed");
    }
    Ok(())
}

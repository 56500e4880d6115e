//! What a run shows while it goes: lines, and with the feature `progress-bar`, a bar under them.

#[cfg(feature = "progress-bar")]
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::Epoch;

/// Returns the line of epoch `number`.
pub(super) fn format_epoch(number: usize, Epoch { loss, seconds, scores, .. }: &Epoch) -> String {
    let scores: String =
        scores.iter().map(|(name, score)| format!("  {} {score:.4}", escape_controls(name))).collect();
    format!("epoch {number:2}  {seconds:5.1} s  loss {loss:7.4}{scores}")
}

/// Escapes the characters that a terminal would interpret: control codes, line separators and bidirectional overrides.
fn escape_controls(name: &str) -> String {
    let is_control =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    name.chars().map(|c| if is_control(c) { c.escape_debug().to_string() } else { c.into() }).collect()
}

pub(super) struct Progress {
    #[cfg(feature = "progress-bar")]
    bar: ProgressBar,
}

#[cfg(feature = "progress-bar")]
impl Progress {
    pub fn new(done: u64, steps: u64) -> Self {
        let style =
            ProgressStyle::with_template("{bar:40} {pos}/{len} batches, {eta} left").expect("it is valid");
        let bar = ProgressBar::new(steps).with_style(style).with_position(done);
        Progress { bar: bar.with_finish(ProgressFinish::AndClear) }
    }

    pub fn step(&self) {
        self.bar.inc(1);
    }

    pub fn print(&self, line: &str) {
        self.bar.suspend(|| println!("{line}"));
    }
}

#[cfg(not(feature = "progress-bar"))]
impl Progress {
    pub fn new(_done: u64, _steps: u64) -> Self {
        Progress {}
    }

    pub fn step(&self) {}

    pub fn print(&self, line: &str) {
        println!("{line}");
    }
}

//! What each epoch achieved, as a table.

use std::io::{self, Write};
use std::path::Path;

use indexmap::IndexSet;
use lockgrad_data::write_atomically;
use lockgrad_graph::Result;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The figures of one epoch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Epoch {
    /// The mean training loss of an example.
    pub loss: f64,
    /// The learning rate of its last step.
    pub rate: f64,
    /// From the start of the run to the end of the epoch.
    pub seconds: f64,
    /// What validation gave, by name.
    #[serde(serialize_with = "scores_as_text", deserialize_with = "scores_from_text")]
    pub scores: Vec<(String, f64)>,
}

/// A score may be infinite or NaN, which JSON's numbers cannot be.
fn scores_as_text<S: Serializer>(scores: &[(String, f64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(scores.iter().map(|(name, score)| (name, score.to_string())))
}

fn scores_from_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, f64)>, D::Error> {
    let parse = |(name, text): (String, String)| Ok((name, text.parse().map_err(serde::de::Error::custom)?));
    Vec::deserialize(deserializer)?.into_iter().map(parse).collect()
}

/// The epochs of a run of [`Fit`](crate::Fit).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// From the first on.
    pub epochs: Vec<Epoch>,
    /// With early stopping, the index of the epoch whose weights were kept.
    pub best: Option<usize>,
}

impl Epoch {
    /// The score with this name.
    pub fn score(&self, name: &str) -> Option<f64> {
        self.scores.iter().find(|score| score.0 == name).map(|score| score.1)
    }
}

impl History {
    /// Writes a CSV file with a row for each epoch.
    #[track_caller]
    pub fn write_csv(&self, path: impl AsRef<Path>) -> Result<()> {
        crate::filed("write_csv", write_atomically(path, |file| self.tabulate(file)))
    }

    /// The name of each score, in order of first appearance.
    pub(super) fn names(&self) -> IndexSet<&str> {
        self.epochs.iter().flat_map(|epoch| &epoch.scores).map(|score| score.0.as_str()).collect()
    }

    pub(super) fn tabulate(&self, file: &mut dyn Write) -> io::Result<()> {
        let (names, mut table) = (self.names(), csv::Writer::from_writer(file));
        let header = ["epoch", "seconds", "rate", "training loss"].iter().chain(&names);
        table.write_record(header.map(|name| escape_formulas(name)))?;
        for (number, epoch) in (1u32..).zip(&self.epochs) {
            let Epoch { loss, rate, seconds, .. } = epoch;
            let own = [number.to_string(), format!("{seconds:.3}"), rate.to_string(), loss.to_string()];
            let cell = |name: &&str| epoch.score(name).map_or(String::new(), |score| score.to_string());
            table.write_record(own.into_iter().chain(names.iter().map(cell)))?;
        }
        table.flush()
    }
}

/// Inserts `'` wherever a spreadsheet could start a cell with a formula: at the start of `name`, and after each
/// character that may be its field or record separator.
fn escape_formulas(name: &str) -> String {
    let escape_cell = |cell: &str| {
        let content = cell.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        format!("{}{cell}", if content.starts_with(['=', '+', '-', '@']) { "'" } else { "" })
    };
    name.split_inclusive([',', ';', '|', '\t', '\r', '\n']).map(escape_cell).collect()
}

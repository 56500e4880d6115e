//! What the text classifiers share: labelled texts, from a table or generated.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use lockgrad::data::labelled::{self, Column, Example};
use lockgrad::data::table::{self, Header};
use lockgrad::prelude::*;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

#[derive(clap::Args)]
#[group(id = "texts")]
pub struct Source {
    /// A CSV or TSV file of texts and their labels [default: generated reviews]
    #[arg(long, value_name = "FILE")]
    train: Option<PathBuf>,
    /// Another, to be tested on [default: a random fifth of the texts, which is held out]
    #[arg(long, value_name = "FILE", requires = "train")]
    test: Option<PathBuf>,
    /// The columns of the texts and of the labels, by name or by number from 0 [default: found by their names or
    /// content]
    #[arg(long, num_args = 2, value_names = ["TEXT", "LABEL"], requires = "train", action = clap::ArgAction::Set)]
    columns: Option<Vec<String>>,
    /// The line of the header, from 1, or 0 if there is no header [default: inferred]
    #[arg(long, value_name = "LINE", requires = "train")]
    header: Option<usize>,
    /// The character between cells [default: inferred]
    #[arg(long, value_name = "CHAR", requires = "train")]
    delimiter: Option<char>,
    /// Whether double quotes enclose cells [default: inferred]
    #[arg(long, value_name = "BOOL", requires = "train")]
    quoting: Option<bool>,
    /// The encoding of the files, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "LABEL", requires = "train")]
    encoding: Option<String>,
}

impl Source {
    /// The texts to learn from, in a random order, and those to be tested on; and the labels of the first.
    pub fn load(&self) -> Result<([Vec<Example>; 2], Vocabulary)> {
        let rng = &mut Xoshiro256PlusPlus::seed_from_u64(0);
        let mut train = match &self.train {
            Some(path) => self.read(path)?,
            None => (0..3000).map(|_| review(rng)).collect(),
        };
        train.shuffle(rng);
        let test = match &self.test {
            Some(path) => self.read(path)?,
            None => train.split_off(train.len() * 4 / 5),
        };
        let labels: Vocabulary = train.iter().map(|example| &example.label).collect();
        ensure!(labels.len() > 1, "the training texts need at least two different labels");
        ensure!(labels.len() < train.len(), "no two training texts have the same label");
        Ok(([train, test], labels))
    }

    fn read(&self, path: &PathBuf) -> Result<Vec<Example>> {
        let column = |text: &str| text.parse().map_or_else(|_| text.into(), Column::Number);
        let header = match self.header {
            None => Header::Infer,
            Some(0) => Header::Absent,
            Some(line) => Header::Line(line),
        };
        let options = table::Options {
            header,
            delimiter: self.delimiter,
            quoting: self.quoting,
            encoding: self.encoding.as_deref(),
        };
        let examples = match self.columns.as_deref() {
            Some([text, label]) => labelled::read_columns_with(path, column(text), column(label), options)?,
            _ => labelled::read_with(path, options)?,
        };
        ensure!(!examples.is_empty(), "{} has no texts", path.display());
        Ok(examples)
    }
}

/// Two remarks, such as "the plot was not dull, and I think the music is awful". A bag of words cannot tell which one
/// a "not" belongs to.
fn review(rng: &mut Xoshiro256PlusPlus) -> Example {
    let [(first, likes_first), (second, likes_second)] = [remark(rng), remark(rng)];
    let label = ["negative", "mixed", "positive"][usize::from(likes_first) + usize::from(likes_second)];
    Example { text: format!("{first}, and {second}"), label: label.into() }
}

/// A remark, and whether it is praise.
fn remark(rng: &mut Xoshiro256PlusPlus) -> (String, bool) {
    let (is_praise, is_denied) = (rng.random_bool(0.5), rng.random_bool(0.3));
    let mut pick = |words: &[&'static str]| words[rng.random_range(0..words.len())];
    let opening = pick(&["", "", "I think ", "to be honest ", "all my friends say that "]);
    let subject = pick(&["plot", "acting", "music", "ending", "script", "camera work"]);
    let (verb, degree) = (pick(&["is", "was"]), pick(&["", "very ", "really "]));
    let quality = if is_praise == is_denied {
        pick(&["bad", "dull", "awful", "clumsy", "boring", "weak"])
    } else {
        pick(&["good", "great", "moving", "clever", "charming", "strong"])
    };
    let denial = if is_denied { "not " } else { "" };
    (format!("{opening}the {subject} {verb} {denial}{degree}{quality}"), is_praise)
}

//! Scores of a model's guesses.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;

use lockgrad_graph::Result;
use ndarray::{AsArray, Dimension};

use crate::require;

/// The index of the highest score, or of the first of several. NaN counts as highest, as in PyTorch.
///
/// The scores of a matrix count in row-major order; `outer_iter` gives its rows. No scores give 0.
///
/// ```
/// # use lockgrad_nn::metrics::argmax;
/// let scores = ndarray::array![[0.1, 0.9], [0.7, 0.3]];
/// assert!(scores.outer_iter().map(argmax).eq([1, 0]));
/// ```
pub fn argmax<'a, D: Dimension>(scores: impl AsArray<'a, f32, D>) -> usize {
    let scores = scores.into();
    scores
        .iter()
        .enumerate()
        .reduce(
            |best, next| if !best.1.is_nan() && (next.1.is_nan() || next.1 > best.1) { next } else { best },
        )
        .map_or(0, |best| best.0)
}

fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}

/// The share of the pairs of a truth and a guess that agree, or 0 if there are none.
pub fn accuracy<T: PartialEq>(pairs: impl IntoIterator<Item = (T, T)>) -> f64 {
    let (right, all) = pairs
        .into_iter()
        .fold((0, 0), |(right, all), (truth, guess)| (right + usize::from(truth == guess), all + 1));
    share(right, all)
}

/// The exponential of the mean cross-entropy, given its `total` in nats over this many `tokens`. That of none is NaN.
pub fn perplexity(total: f64, tokens: usize) -> f64 {
    (total / tokens as f64).exp()
}

/// How many things there were to find, how many were guessed, and how many of those were right. A share of nothing is
/// 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Those in the truth.
    pub wanted: usize,
    /// Those in the guesses.
    pub guessed: usize,
    /// Those in both.
    pub right: usize,
}

impl Tally {
    /// The share of the guesses that were right.
    pub fn precision(self) -> f64 {
        share(self.right, self.guessed)
    }

    /// The share of the truth that was found.
    pub fn recall(self) -> f64 {
        share(self.right, self.wanted)
    }

    /// Their harmonic mean.
    pub fn f1(self) -> f64 {
        share(2 * self.right, self.wanted + self.guessed)
    }

    /// Counts the [`spans`] of one sentence. A span is right if its ends and its type are. Tags of different
    /// lengths are an error.
    #[track_caller]
    pub fn add_spans(&mut self, truth: &[impl AsRef<str>], guess: &[impl AsRef<str>]) -> Result<()> {
        let complaint = format!("the truth has {} tags, but the guess has {}", truth.len(), guess.len());
        require("add_spans", truth.len() == guess.len(), complaint)?;
        let (wanted, guessed) = (spans(truth), spans(guess));
        let is_wanted = |span: &&(Range<usize>, &str)| {
            wanted
                .binary_search_by_key(&span.0.start, |wanted| wanted.0.start)
                .is_ok_and(|at| wanted[at] == **span)
        };
        self.right += guessed.iter().filter(is_wanted).count();
        (self.wanted, self.guessed) = (self.wanted + wanted.len(), self.guessed + guessed.len());
        Ok(())
    }
}

/// The position of a token in its span.
#[derive(Clone, Copy, PartialEq)]
enum Prefix {
    Begin,
    Inside,
    End,
    Single,
    Outside,
    /// The tag is only a type, as in the IO scheme.
    Absent,
}

/// Splits `tag` into its prefix and the type of its span.
fn parse_tag(tag: &str) -> (Prefix, &str) {
    match tag.split_once(['-', '_']).unwrap_or((tag, "")) {
        ("B", span_type) => (Prefix::Begin, span_type),
        ("I" | "M", span_type) => (Prefix::Inside, span_type),
        ("E" | "L", span_type) => (Prefix::End, span_type),
        ("S" | "U", span_type) => (Prefix::Single, span_type),
        ("O", _) | ("" | ".", "") => (Prefix::Outside, ""),
        _ => (Prefix::Absent, tag),
    }
}

/// The positions and the type of each span that `tags` mark, in the IO, IOB, BIO, BIOES, BMES or BILOU scheme. A
/// prefix ends with `-` or `_`. The tags `O`, `.`, `-` and `_` are outside every span.
///
/// As in the CoNLL shared tasks' scoring, an `I` that continues nothing starts a span. A tag without a prefix, such as
/// `PER`, counts as `I-PER`.
///
/// ```
/// assert_eq!(lockgrad_nn::metrics::spans(&["B-PER", "I-PER", "O", "I-LOC"]), [(0..2, "PER"), (3..4, "LOC")]);
/// ```
pub fn spans(tags: &[impl AsRef<str>]) -> Vec<(Range<usize>, &str)> {
    let (mut spans, mut is_open) = (Vec::<(Range<usize>, &str)>::new(), false);
    for (index, tag) in tags.iter().enumerate() {
        let (prefix, span_type) = parse_tag(tag.as_ref());
        let can_continue = is_open && matches!(prefix, Prefix::Inside | Prefix::End | Prefix::Absent);
        match spans.last_mut() {
            _ if prefix == Prefix::Outside => {}
            Some(span) if can_continue && span.1 == span_type => span.0.end += 1,
            _ => spans.push((index..index + 1, span_type)),
        }
        is_open = matches!(prefix, Prefix::Begin | Prefix::Inside | Prefix::Absent);
    }
    spans
}

/// Whether the BIO scheme lets `tag` follow `previous`, where `None` is the start or the end of the sentence.
/// It suits [`Crf::allowing`](crate::Crf::allowing).
pub fn bio_allows(previous: Option<&str>, tag: Option<&str>) -> bool {
    let Some((Prefix::Inside, span_type)) = tag.map(parse_tag) else { return true };
    matches!(previous.map(parse_tag), Some((Prefix::Begin | Prefix::Inside, open_type)) if open_type == span_type)
}

/// How often each class was taken for each other. It is collected from pairs of a truth and a guess, and prints as a
/// table with a row for each true class.
///
/// ```
/// # use lockgrad_nn::metrics::Confusion;
/// let confusion = Confusion::from_iter([("cat", "cat"), ("cat", "dog"), ("dog", "dog"), ("dog", "dog")]);
/// assert_eq!((confusion.accuracy(), confusion.tally(&"cat").recall()), (0.75, 0.5));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Confusion<Class> {
    counts: BTreeMap<(Class, Class), usize>,
}

impl<Class: Ord> FromIterator<(Class, Class)> for Confusion<Class> {
    fn from_iter<I: IntoIterator<Item = (Class, Class)>>(pairs: I) -> Self {
        let mut counts = BTreeMap::new();
        pairs.into_iter().for_each(|pair| *counts.entry(pair).or_default() += 1);
        Confusion { counts }
    }
}

impl<Class: Ord + Clone> Confusion<Class> {
    /// Those that were true or guessed at least once, in order.
    pub fn classes(&self) -> Vec<&Class> {
        let all: BTreeSet<&Class> = self.counts.keys().flat_map(|(truth, guess)| [truth, guess]).collect();
        all.into_iter().collect()
    }

    /// How often `truth` was guessed to be `guess`.
    pub fn count(&self, truth: &Class, guess: &Class) -> usize {
        self.counts.get(&(truth.clone(), guess.clone())).copied().unwrap_or(0)
    }

    /// The precision and recall of one class.
    pub fn tally(&self, class: &Class) -> Tally {
        let (wanted, guessed) =
            (self.total(|truth, _| truth == class), self.total(|_, guess| guess == class));
        Tally { wanted, guessed, right: self.count(class, class) }
    }

    /// The share of all the guesses that were right.
    pub fn accuracy(&self) -> f64 {
        share(self.total(|truth, guess| truth == guess), self.total(|_, _| true))
    }

    /// The mean of the classes' F1, or 0 if there are none.
    pub fn macro_f1(&self) -> f64 {
        let classes = self.classes();
        classes.iter().fold(0.0, |sum, class| sum + self.tally(class).f1()) / classes.len().max(1) as f64
    }

    fn total(&self, counts: impl Fn(&Class, &Class) -> bool) -> usize {
        self.counts.iter().filter(|((truth, guess), _)| counts(truth, guess)).map(|(_, count)| count).sum()
    }
}

impl<Class: Ord + Clone + fmt::Display> fmt::Display for Confusion<Class> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const CORNER: &str = "truth \\ guess";
        let classes = self.classes();
        let names: Vec<String> =
            classes.iter().map(|class| class.to_string().escape_debug().to_string()).collect();
        let digits = self.counts.values().max().map_or(1, |most| most.to_string().len());
        let widths: Vec<usize> = names.iter().map(|name| name.chars().count().max(digits)).collect();
        let first = widths.iter().fold(CORNER.len(), |most, &width| most.max(width));
        write!(f, "{CORNER:first$}")?;
        names.iter().zip(&widths).try_for_each(|(name, width)| write!(f, "  {name:>width$}"))?;
        for (truth, name) in classes.iter().zip(&names) {
            write!(f, "\n{name:first$}")?;
            classes
                .iter()
                .zip(&widths)
                .try_for_each(|(guess, width)| write!(f, "  {:width$}", self.count(truth, guess)))?;
        }
        Ok(())
    }
}

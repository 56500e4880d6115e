//! Greedy, sampled and beam decoding, for any model that scores the next token.
//!
//! The model is a `step` that takes its state and the latest token, moves the state on, and records a score for each
//! token that could follow. For a transformer the state is an [`AttentionCache`](crate::AttentionCache). Each function
//! decodes one sequence and awaits its scores, so many run in [lockstep](lockgrad_graph::Graph::lockstep).
//!
//! ```
//! # use lockgrad_graph::Graph;
//! # use lockgrad_nn::decode::Decoder;
//! let g = Graph::inference();
//! // Row `i` scores what follows token `i`.
//! let table = g.constant(&ndarray::array![[0.0, 2.0, 1.0], [0.0, 1.0, 2.0], [0.0, 0.0, 0.0]]);
//! let decoder = Decoder { first: 0, end: Some(2), most: 10 };
//! let decoded = g.alone(decoder.greedy((), |(), token| table.select(0, token)))?;
//! assert_eq!((decoded.tokens, decoded.has_ended), (vec![1], true));
//! # Ok::<(), lockgrad_graph::Error>(())
//! ```

use std::panic::Location;

use lockgrad_graph::{Error, Fault, Result, Var};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::metrics::argmax;
use crate::require;

/// Where a sequence starts and stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decoder {
    /// The token that the first step is given: a start marker, or the last of a prompt.
    pub first: usize,
    /// The token that ends a sequence. It must be one that the model scores.
    pub end: Option<usize>,
    /// The most tokens to choose, the end among them.
    pub most: usize,
}

/// A sequence that was chosen.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decoded {
    /// Without the first token and the end.
    pub tokens: Vec<usize>,
    /// That of all its choices, the end too, under the softmax of the model's scores.
    pub log_probability: f64,
    /// Whether it chose the end, rather than being cut off.
    pub has_ended: bool,
}

/// How [`Decoder::sample`] draws. The limits apply in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    /// Equal seeds give equal draws, so each sequence should have its own.
    pub seed: u64,
    /// The scores are divided by this. The default is 1, and 0 is greedy.
    pub temperature: f64,
    /// Only this many of the likeliest tokens are drawn from.
    pub top_k: usize,
    /// And only the fewest of those that have this share of their probability. The default is 1.
    pub top_p: f64,
}

impl Sampler {
    /// Draws from the model's own distribution.
    pub fn new(seed: u64) -> Self {
        Sampler { seed, temperature: 1.0, top_k: usize::MAX, top_p: 1.0 }
    }

    fn check(&self) -> Result<()> {
        let is_temperate = (0.0..f64::INFINITY).contains(&self.temperature);
        require("decode", is_temperate, "the temperature must be finite, and not negative")?;
        require("decode", self.top_k > 0, "top_k must be positive")?;
        require("decode", self.top_p > 0.0 && self.top_p <= 1.0, "top_p must be above 0 and at most 1")
    }

    fn draw(&self, logs: &[f32], rng: &mut Xoshiro256PlusPlus) -> usize {
        if self.temperature == 0.0 {
            return argmax(logs);
        }
        let greatest = logs.iter().fold(f32::MIN, |most, &log| most.max(log));
        let is_limited = self.top_k < logs.len() || self.top_p < 1.0;
        let tokens = if is_limited { likeliest(logs, self.top_k) } else { (0..logs.len()).collect() };
        let running = tokens.iter().scan(0.0, |total, &token| {
            *total += (f64::from(logs[token] - greatest) / self.temperature).exp();
            Some(*total)
        });
        let totals: Vec<f64> = running.collect();
        let last = totals.partition_point(|&total| total < self.top_p * totals[totals.len() - 1]);
        let draw = rng.random::<f64>() * totals[last];
        tokens[totals.partition_point(|&total| total <= draw).min(last)]
    }
}

/// How [`Decoder::beam`] searches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Beam {
    /// How many unfinished sequences are kept at each step, and the most that are returned.
    pub width: usize,
    /// Sequences are ranked by their log-probability over their length to this power. The default, 0, ranks by
    /// probability, which favours short ones.
    pub length_penalty: f64,
}

impl From<usize> for Beam {
    fn from(width: usize) -> Self {
        Beam { width, length_penalty: 0.0 }
    }
}

impl Beam {
    fn compute_score(self, log_probability: f64, length: usize) -> f64 {
        log_probability / (length as f64).powf(self.length_penalty)
    }

    fn score_sequence(self, sequence: &Decoded) -> f64 {
        self.compute_score(sequence.log_probability, sequence.tokens.len() + usize::from(sequence.has_ended))
    }

    /// Returns an upper bound on the score of any continuation of `sequence` with at most `max_length` tokens.
    fn bound_score(self, sequence: &Decoded, max_length: usize) -> f64 {
        let best_length = if self.length_penalty > 0.0 { max_length } else { sequence.tokens.len() };
        self.compute_score(sequence.log_probability, best_length)
    }

    /// Sorts `sequences` by descending score, and keeps `width` of them.
    fn keep_best(self, sequences: &mut Vec<Decoded>) {
        sequences.sort_by(|a, b| self.score_sequence(b).total_cmp(&self.score_sequence(a)));
        sequences.truncate(self.width);
    }
}

/// The `count` likeliest tokens, in order. Of equal ones the earlier comes first.
fn likeliest(logs: &[f32], count: usize) -> Vec<usize> {
    let order = |a: &usize, b: &usize| logs[*b].total_cmp(&logs[*a]).then(a.cmp(b));
    let mut tokens = Vec::from_iter(0..logs.len());
    if count < tokens.len() {
        tokens.select_nth_unstable_by(count, order);
        tokens.truncate(count);
    }
    tokens.sort_unstable_by(order);
    tokens
}

/// An `async` body cannot see its caller's line by itself.
#[track_caller]
fn for_caller<T>(decoding: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
    let site = Location::caller();
    async move { decoding.await.map_err(|error| crate::passed_on(error, file!(), site)) }
}

impl Decoder {
    /// Always takes the likeliest token.
    #[track_caller]
    pub fn greedy<'g, State>(
        self,
        state: State,
        step: impl FnMut(&mut State, usize) -> Var<'g>,
    ) -> impl Future<Output = Result<Decoded>> {
        for_caller(self.choose(state, step, |logs| argmax(logs)))
    }

    /// Draws each token at random.
    #[track_caller]
    pub fn sample<'g, State>(
        self,
        sampler: Sampler,
        state: State,
        step: impl FnMut(&mut State, usize) -> Var<'g>,
    ) -> impl Future<Output = Result<Decoded>> {
        for_caller(async move {
            sampler.check()?;
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(sampler.seed);
            self.choose(state, step, |logs| sampler.draw(logs, &mut rng)).await
        })
    }

    /// Beam search. It gives up to as many sequences as the beam is wide, the best first. A sequence that ends
    /// leaves the beam, and the search stops once no unfinished one can outrank the results. Without a length penalty,
    /// a width of 1 is greedy.
    #[track_caller]
    pub fn beam<'g, State: Clone>(
        self,
        beam: impl Into<Beam>,
        state: State,
        step: impl FnMut(&mut State, usize) -> Var<'g>,
    ) -> impl Future<Output = Result<Vec<Decoded>>> {
        for_caller(self.search(beam.into(), state, step))
    }

    async fn search<'g, State: Clone>(
        self,
        beam @ Beam { width, length_penalty }: Beam,
        state: State,
        mut step: impl FnMut(&mut State, usize) -> Var<'g>,
    ) -> Result<Vec<Decoded>> {
        require("decode", width > 0, "a beam needs a positive width")?;
        require("decode", length_penalty.is_finite(), "the length penalty must be finite")?;
        let (mut open, mut ended) = (vec![(Decoded::default(), state)], Vec::new());
        for _ in 0..self.most {
            let reads: Vec<_> = open
                .iter_mut()
                .map(|(sequence, state)| self.log_probabilities(step(state, self.latest(sequence))))
                .collect();
            let mut candidates = Vec::new();
            for (parent, read) in reads.into_iter().enumerate() {
                let (logs, so_far) = (read.await?, open[parent].0.log_probability);
                // One of them may be the end token, which takes no slot in the beam.
                let possible = likeliest(&logs, width.saturating_add(1))
                    .into_iter()
                    .filter(|&token| logs[token].is_finite());
                candidates.extend(possible.map(|token| (so_far + f64::from(logs[token]), parent, token)));
            }
            candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
            let extend = |&(log_probability, parent, token): &(f64, usize, usize)| {
                self.extended(Decoded { log_probability, ..open[parent].0.clone() }, token)
            };
            let is_finished = |&&(_, _, token): &&(f64, usize, usize)| Some(token) == self.end;
            ended.extend(candidates.iter().take(width).filter(is_finished).map(extend));
            beam.keep_best(&mut ended);
            let unfinished = candidates.iter().filter(|candidate| !is_finished(candidate)).take(width);
            open = unfinished.map(|candidate| (extend(candidate), open[candidate.1].1.clone())).collect();
            let min_score = ended.get(width - 1).map(|sequence| beam.score_sequence(sequence));
            if open.iter().all(|(sequence, _)| Some(beam.bound_score(sequence, self.most)) <= min_score) {
                break;
            }
        }
        ended.extend(open.into_iter().map(|(sequence, _)| sequence));
        beam.keep_best(&mut ended);
        Ok(ended)
    }

    async fn choose<'g, State>(
        self,
        mut state: State,
        mut step: impl FnMut(&mut State, usize) -> Var<'g>,
        mut choose: impl FnMut(&[f32]) -> usize,
    ) -> Result<Decoded> {
        let mut sequence = Decoded::default();
        while !sequence.has_ended && sequence.tokens.len() < self.most {
            let logs = self.log_probabilities(step(&mut state, self.latest(&sequence))).await?;
            let token = choose(&logs);
            sequence.log_probability += f64::from(logs[token]);
            sequence = self.extended(sequence, token);
        }
        Ok(sequence)
    }

    /// Asks for the log-probabilities of `scores` at once, and gives them when awaited.
    fn log_probabilities(self, scores: Var<'_>) -> impl Future<Output = Result<Vec<f32>>> {
        let logs = scores.flatten().log_softmax(0).read();
        async move {
            let (logs, shape) = (logs.await?.into_raw_vec_and_offset().0, scores.shape()?);
            if shape.last() != Some(&logs.len()) || logs.is_empty() {
                let fault =
                    Fault::Shape(format!("expected a score for each token, but the shape is {shape:?}"));
                return Err(Error::new("decode", fault));
            }
            if let Some(label) = self.end.filter(|&end| end >= logs.len()) {
                return Err(Error::new("decode", Fault::Label { label, classes: logs.len() }));
            }
            require(
                "decode",
                !logs.iter().any(|log| log.is_nan()),
                "the scores hold NaN or ∞, or are all −∞",
            )?;
            Ok(logs)
        }
    }

    fn latest(self, sequence: &Decoded) -> usize {
        sequence.tokens.last().copied().unwrap_or(self.first)
    }

    fn extended(self, mut sequence: Decoded, token: usize) -> Decoded {
        sequence.has_ended = Some(token) == self.end;
        sequence.tokens.extend((!sequence.has_ended).then_some(token));
        sequence
    }
}

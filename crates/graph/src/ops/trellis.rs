//! Losses that sum over every path through a trellis: the linear-chain CRF, and CTC.
//!
//! Both are the forward algorithm in ordinary nodes, so every derivative follows, and the steps of different
//! sequences batch together. The forward variables are renormalized on the way, so their rounding error does not grow
//! with the accumulated score.

use std::sync::LazyLock;

use lockgrad_kernels::{Real, with_real};

use super::loss::check_labels;
use crate::error::require;
use crate::ops::Builtin;
use crate::{Block, Fault, Padding, Var};

/// CTC renormalizes once in this many frames, which spares most of the extra nodes.
const RENORMALIZATION_INTERVAL: usize = 8;

/// `normalizer − score`, which is ∞ for a `score` of −∞ even if the `normalizer` is −∞ too.
static SURPRISAL: Builtin<2> = Builtin {
    name: "surprisal",
    broadcasts: false,
    value: |[normalizer, score]| score.unless_negative_infinity(normalizer) - score,
    derivatives: |_, y| [y.constant(1.0), y.constant(-1.0)],
};

/// `loss`, but 0 where that is negative by no more than `tolerance`. The gradient passes unchanged.
static ROUND_TO_ZERO: Builtin<2> = Builtin {
    name: "round_to_zero",
    broadcasts: false,
    value: |[loss, tolerance]| (loss + tolerance).if_positive(loss.gate(loss), loss),
    derivatives: |_, y| [y.constant(1.0), y.constant(0.0)],
};

/// One frame of CTC. A path stays in its state, comes from the one before, or skips a blank where `skips` is 0.
static ALIGN: LazyLock<Block<3, 1>> = LazyLock::new(|| {
    Block::new("ctc_frame", |[alpha, skips, scores]| {
        let (count, before) = (alpha.extents()[0], alpha.pad(&[2, 0], Padding::Constant(f64::NEG_INFINITY)));
        let [skipped, stepped] = [0, 1].map(|start| before.selection(start, count));
        [alpha.logaddexp(stepped).logaddexp(skipped.padd(skips)).padd(scores)]
    })
});

impl Var<'_> {
    /// The negative log-likelihood of `tags` under a linear-chain CRF: `ln Z` less their score. These are the emission
    /// scores `[T, K]`, `transitions` is `[from, to]`, and `start` and `end` are `[K]`. A score of −∞ forbids a move.
    #[track_caller]
    pub fn crf_nll(self, transitions: Self, [start, end]: [Self; 2], tags: &[usize]) -> Self {
        let operands = [self, transitions, start, end];
        let shapes = operands.map(Var::extents);
        let count = match check_chain(shapes.each_ref().map(|shape| &shape[..]), tags) {
            Ok(count) => count,
            Err(fault) => return self.graph.refuse("crf_nll", fault, &operands),
        };
        // `alphas[t]` is the log-probability of each tag at position `t`, given the emissions up to there.
        let (g, arrivals, emissions) =
            (self.graph, transitions.t().contiguous(), self - self.find_log_offset(1));
        let mut alphas = vec![start.padd(emissions.select(0, 0)).log_softmax(0)];
        for position in 1..tags.len() {
            let arriving = (arrivals + alphas[position - 1]).logsumexp(1);
            alphas.push(arriving.padd(emissions.select(0, position)).log_softmax(0));
        }
        // The loss is `Σ −ln P(tagₜ | tagₜ₊₁)`. Unlike `ln Z` less a score, it has no cancellation and no negative
        // term.
        let departures = g.cat([arrivals.index_select(0, &tags[1..]), end.reshape(&[1, count])], 0);
        let scores = g.stack(alphas, 0).padd(departures);
        let offsets: Vec<usize> = (0..).zip(tags).map(|(position, tag)| position * count + tag).collect();
        SURPRISAL.record([scores.logsumexp(1), scores.flatten().index_select(0, &offsets)]).sum(..)
    }

    /// The connectionist temporal classification loss (Graves et al., 2006) of `target`, for these log-probabilities
    /// `[T, C]`. It is not divided by any length, and is ∞ if there are too few frames.
    #[track_caller]
    pub fn ctc_loss(self, target: &[usize], blank: usize) -> Self {
        let frames = match check_alignment(&self.extents(), target, blank) {
            Ok(frames) => frames,
            Err(fault) => return self.refuse("ctc_loss", fault),
        };
        // The states are the labels with a blank before, between and after them.
        let states: Vec<usize> = target.iter().flat_map(|&label| [blank, label]).chain([blank]).collect();
        let (g, count, never) = (self.graph, states.len(), f64::NEG_INFINITY);
        let only = |allowed: &dyn Fn(usize) -> bool| -> Vec<f64> {
            (0..count).map(|state| if allowed(state) { 0.0 } else { never }).collect()
        };
        let skips = g.constant(&only(&|state| state >= 2 && states[state] != states[state - 2]));
        let scores = self.index_select(1, &states).contiguous();
        let mut alpha = g.constant(&only(&|state| state < 2)).padd(scores.select(0, 0));
        let mut log_offsets = Vec::new();
        for frame in 1..frames {
            [alpha] = ALIGN.call([alpha, skips, scores.select(0, frame)]);
            if frame.is_multiple_of(RENORMALIZATION_INTERVAL) {
                let log_offset = alpha.find_log_offset(0);
                alpha = alpha - log_offset;
                log_offsets.push(log_offset.reshape(&[]));
            }
        }
        let last = alpha.selection(count.saturating_sub(2), count.min(2)).logsumexp(0);
        let loss = -g.padd(log_offsets.into_iter().chain([last]));
        // The rounded probabilities of a frame can sum to a few units in the last place more than 1.
        let epsilon = with_real!(g.settings().precision, T => T::EPSILON.wide());
        ROUND_TO_ZERO.record([loss, g.scalar(4.0 * epsilon * frames as f64)])
    }
}

/// The number of different tags.
fn check_chain([emissions, transitions, start, end]: [&[usize]; 4], tags: &[usize]) -> Result<usize, Fault> {
    let &[len, classes] = emissions else { return Err(Fault::Shape("expected emissions [T, K]".into())) };
    let fits = transitions == [classes; 2] && start == [classes] && end == [classes];
    require!(
        fits,
        Shape,
        "for {classes} tags, expected transitions [{classes}, {classes}], and start and end [{classes}]"
    );
    require!(len == tags.len(), Shape, "there are {} tags for {len} positions", tags.len());
    require!(len > 0, Shape, "the sequence is empty");
    check_labels(tags, classes).and(Ok(classes))
}

/// The number of frames.
fn check_alignment(shape: &[usize], target: &[usize], blank: usize) -> Result<usize, Fault> {
    let &[frames @ (1..), classes] = shape else {
        return Err(Fault::Shape("expected log-probabilities [T, C] of at least one frame".into()));
    };
    require!(!target.contains(&blank), Argument, "the target holds the blank, {blank}");
    check_labels(target.iter().chain([&blank]), classes).and(Ok(frames))
}

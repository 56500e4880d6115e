//! Losses that compare element with element, and how a loss is reduced.

use std::sync::Arc;

use crate::error::require;
use crate::ir::{Function, LoweredOp, TensorType};
use crate::op::Op;
use crate::ops::Builtin;
use crate::{Expr, Fault, Indices, Reduction, Var};

/// The options of [`Var::multi_margin_loss`].
#[derive(Clone, Copy, Debug)]
pub struct Margin {
    /// How far the label's score should lead each other. The default is 1.
    pub margin: f64,
    /// Whether each shortfall is squared, which is PyTorch's `p = 2`.
    pub squared: bool,
    /// How the rows' losses are combined.
    pub reduction: Reduction,
}

impl Default for Margin {
    fn default() -> Self {
        Margin { margin: 1.0, squared: false, reduction: Reduction::Mean }
    }
}

/// `p·(ln p − log)`. A class with `p = 0` is masked: its term and both derivatives are 0.
static DIVERGENCE: Builtin<2> = Builtin {
    name: "kl_div",
    broadcasts: true,
    value: |[log, p]| p.mul_unless_zero(p.log() - log),
    derivatives: |[log, p], _| [-p, p.abs().gate(p.log() + 1.0 - log)],
};

/// [`DIVERGENCE`] for `p = exp(target)`.
static LOG_DIVERGENCE: Builtin<2> = Builtin {
    name: "kl_div",
    broadcasts: true,
    value: |[log, target]| target.exp().mul_unless_zero(target - log),
    derivatives: |[log, target], _| [-target.exp(), target.exp().mul_unless_zero(target - log + 1.0)],
};

impl Var<'_> {
    /// `(x − t)²`, for each element `x` and that of a `target` of the same shape.
    #[track_caller]
    pub fn mse_loss(self, target: Self, reduction: Reduction) -> Self {
        self.graph.record(&Loss::Squared, &[self, target], &[]).reduced(reduction)
    }

    /// For each difference `d` from a `target` of the same shape, `d²/2` up to `|d| = delta`, and
    /// `delta·(|d| − delta/2)` beyond. PyTorch's default is 1.
    #[track_caller]
    pub fn huber_loss(self, target: Self, delta: f64, reduction: Reduction) -> Self {
        self.graph
            .record(&Loss::Huber { delta_bits: delta.to_bits() }, &[self, target], &[])
            .reduced(reduction)
    }

    /// `−(pos_weight·t·ln sigmoid(x) + (1 − t)·ln sigmoid(−x))`, for these scores `x` and a `target` of probabilities
    /// `t` of the same shape. `pos_weight` broadcasts to it.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(
        self,
        target: Self,
        pos_weight: impl Into<Option<Self>>,
        reduction: Reduction,
    ) -> Self {
        let losses = match pos_weight.into() {
            Some(weight) => {
                self.graph.record(&Loss::Binary, &[self, target, weight.broadcast_to(&self.extents())], &[])
            }
            None => self.graph.record(&Loss::Binary, &[self, target], &[]),
        };
        losses.reduced(reduction)
    }

    /// The Kullback-Leibler divergence of the probabilities `target` from these log-probabilities: `t·(ln t − x)` for
    /// each element. The two broadcast. [`Reduction::BatchMean`] gives the mean divergence of the rows.
    #[track_caller]
    pub fn kl_div(self, target: Self, reduction: Reduction) -> Self {
        DIVERGENCE.record([self, target]).reduced(reduction)
    }

    /// [`kl_div`](Self::kl_div) for a `target` of log-probabilities: `exp(t)·(t − x)` for each element.
    #[track_caller]
    pub fn kl_div_log_target(self, target: Self, reduction: Reduction) -> Self {
        LOG_DIVERGENCE.record([self, target]).reduced(reduction)
    }

    /// The hinge loss `Σ max(0, margin − x[label] + x[i])/classes` over the other classes `i`, for scores and labels as
    /// in [`cross_entropy`](Self::cross_entropy).
    #[track_caller]
    pub fn multi_margin_loss(self, labels: impl Indices, options: Margin) -> Self {
        let (labels, shape) = (labels.as_indices(), self.extents());
        let classes = match self.inspect(|scores| classes(scores, labels.len())) {
            Ok(classes) => classes,
            Err(fault) => return self.refuse("multi_margin_loss", fault),
        };
        if let Err(fault) = check_labels(labels, classes) {
            return self.refuse("multi_margin_loss", fault);
        }
        let rows = self.viewed_as(&[labels.len(), classes]);
        let own = rows.gather(1, ndarray::aview1(labels).insert_axis(ndarray::Axis(1)));
        let others = self.graph.indicator([labels.len(), classes], |row, class| labels[row] != class);
        let shortfalls = (rows - own + options.margin).relu().pmult(others);
        let shortfalls = if options.squared { shortfalls.powf(2.0) } else { shortfalls };
        shortfalls.mean(1).viewed_as(&shape[..shape.len() - 1]).reduced(options.reduction)
    }

    #[track_caller]
    fn reduced(self, reduction: Reduction) -> Self {
        match reduction {
            Reduction::Mean => self.mean(..),
            Reduction::BatchMean => self.sum(..) / self.extents().first().map_or(1.0, |&rows| rows as f64),
            Reduction::Sum => self.sum(..),
            Reduction::None => self,
        }
    }
}

/// The number of classes, if `scores` has a row for each of this many `labels`.
pub(super) fn classes(scores: &TensorType, labels: usize) -> Result<usize, Fault> {
    require!(matches!(scores.layout.rank(), 1 | 2), Shape, "expected scores [classes] or [rows, classes]");
    let (rows, (classes, _)) = scores.layout.split_last();
    require!(rows.size() == labels, Shape, "there are {labels} labels for {} rows of scores", rows.size());
    Ok(classes)
}

#[inline]
pub(super) fn check_labels<'a>(
    labels: impl IntoIterator<Item = &'a usize>,
    classes: usize,
) -> Result<(), Fault> {
    let wrong = labels.into_iter().find(|&&label| label >= classes);
    wrong.map_or(Ok(()), |&label| Err(Fault::Label { label, classes }))
}

/// Those at which a curvature pass can start.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Loss {
    Squared,
    Huber { delta_bits: u64 },
    Binary,
}

impl Loss {
    /// The value, the slopes and the second derivatives.
    fn define<'e>(self, arguments: &[Expr<'e>]) -> (Expr<'e>, Vec<Expr<'e>>, Vec<Expr<'e>>) {
        let (x, target) = (arguments[0], arguments[1]);
        let (error, zero, one) = (x - target, x.constant(0.0), x.constant(1.0));
        match self {
            Loss::Squared => (error * error, vec![2.0 * error, -2.0 * error], vec![x.constant(2.0); 2]),
            Loss::Huber { delta_bits } => {
                let delta = f64::from_bits(delta_bits);
                let slope = error.clamp_magnitude(delta);
                let (value, far) = (slope * (error - 0.5 * slope), error.abs() - delta);
                (value, vec![slope, -slope], vec![far.if_positive(zero, one); 2])
            }
            Loss::Binary => {
                let (weight, p, not_p) =
                    (arguments.get(2).copied().unwrap_or(one), x.sigmoid(), (-x).sigmoid());
                let (on_yes, on_no) = (target * weight, 1.0 - target);
                let [if_yes, if_no] = [-x, x].map(|x| x.gate(x) + x.softplus_excess());
                let mut slopes =
                    vec![on_no * p - on_yes * not_p, if_yes * weight - if_no, target.mul_unless_zero(if_yes)];
                let mut second_derivatives = vec![(on_yes + on_no) * p * not_p, zero, zero];
                slopes.truncate(arguments.len());
                second_derivatives.truncate(arguments.len());
                (on_yes.mul_unless_zero(if_yes) + on_no.mul_unless_zero(if_no), slopes, second_derivatives)
            }
        }
    }
}

impl Op for Loss {
    fn name(&self) -> &'static str {
        match self {
            Loss::Squared => "mse_loss",
            Loss::Huber { .. } => "huber_loss",
            Loss::Binary => "binary_cross_entropy_with_logits",
        }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        if let Loss::Huber { delta_bits } = *self {
            let delta = f64::from_bits(delta_bits);
            require!(delta > 0.0, Argument, "delta must be positive, but it is {delta}");
        }
        let function = Function::trace(operands.len(), |arguments, _| {
            let (value, slopes, _) = self.define(arguments);
            (value, slopes)
        });
        Arc::new(function.into_loss(|arguments, _| self.define(arguments).2)).lower(operands, false)
    }
}

//! Softmax cross-entropy.

use lockgrad_kernels::Layout;

use crate::error::require;
use crate::ir::{CrossEntropyLoss, LoweredOp, Primitive, TensorType};
use crate::op::{Op, VjpContext};
use crate::{Fault, Indices, Reduction, Var};

/// The options of [`Var::cross_entropy_with`], with PyTorch's meanings.
#[derive(Clone, Copy, Debug, Default)]
pub struct CrossEntropy<'g> {
    /// A constant with a weight for each class. The mean divides by the total weight of the labels.
    pub weight: Option<Var<'g>>,
    /// A label that marks rows to leave out.
    pub ignore_index: Option<usize>,
    /// The share of the target, from 0 to 1, that is spread over all the classes.
    pub label_smoothing: f64,
    /// How the rows' losses are combined.
    pub reduction: Reduction,
}

impl<'g> Var<'g> {
    /// `−ln softmax(self)[label]` for scores of shape `[classes]` and one label, or its mean for scores
    /// `[rows, classes]` and a list of labels. The result has rank 0.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let scores = g.variable(&[0.0, 0.0]);
    /// let loss = scores.cross_entropy(1);
    /// loss.backward()?;
    /// assert!((loss.scalar()? - 2f64.ln()).abs() < 1e-6);
    /// // The gradient is the probabilities, less 1 at the label.
    /// assert!((scores.grad()? - array![0.5, -0.5]).iter().all(|error| error.abs() < 1e-6));
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn cross_entropy(self, labels: impl Indices) -> Self {
        self.cross_entropy_with(labels, CrossEntropy::default())
    }

    /// [`cross_entropy`](Self::cross_entropy) with options.
    ///
    /// ```
    /// # use lockgrad_graph::{CrossEntropy, Graph, Reduction};
    /// let options = CrossEntropy { ignore_index: Some(99), reduction: Reduction::Sum, ..CrossEntropy::default() };
    /// let loss = Graph::new().zeros(&[3, 4]).cross_entropy_with([0, 99, 2], options).scalar()?;
    /// assert!((loss - 2.0 * 4f64.ln()).abs() < 1e-6);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn cross_entropy_with(self, labels: impl Indices, options: CrossEntropy<'g>) -> Self {
        self.classify(labels.as_indices(), options)
    }

    #[track_caller]
    fn classify(self, labels: &[usize], options: CrossEntropy<'g>) -> Self {
        let CrossEntropy { weight, ignore_index, label_smoothing, reduction } = options;
        if reduction == Reduction::BatchMean {
            return self.classify(labels, CrossEntropy { reduction: Reduction::Sum, ..options })
                / labels.len() as f64;
        }
        let op = CrossEntropyLoss {
            label_count: labels.len(),
            ignore_index,
            smoothing_bits: label_smoothing.to_bits(),
            reduction,
        };
        match weight {
            Some(weight) => self.graph.record(&op, &[self.contiguous(), weight.contiguous()], labels),
            None => self.graph.record(&op, &[self.contiguous()], labels),
        }
    }
}

impl Op for CrossEntropyLoss {
    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (scores, labels, smoothing) =
            (operands[0], self.label_count, f64::from_bits(self.smoothing_bits));
        let (classes, rows) = (super::loss::classes(scores, labels)?, scores.layout.split_last().0);
        require!(
            (0.0..=1.0).contains(&smoothing),
            Argument,
            "label_smoothing must be from 0 to 1, but it is {smoothing}"
        );
        if let Some(weight) = operands.get(1) {
            require!(
                weight.shape() == [classes],
                Shape,
                "the weights are {:?}, for {classes} classes",
                weight.shape()
            );
            require!(!weight.needs_gradient, Argument, "the class weights have no derivative; detach them");
        }
        let result = Layout::contiguous(if self.reduction == Reduction::None { rows.shape() } else { &[] });
        let primitive = Primitive::CrossEntropy(self.clone());
        Ok(LoweredOp {
            immediates: labels,
            saved: 2 * labels,
            is_loss: true,
            ..LoweredOp::computed(result, primitive)
        })
    }

    #[inline]
    fn check_immediates(&self, scores: &TensorType, labels: &[usize]) -> Result<(), Fault> {
        let classes = scores.shape()[scores.layout.rank() - 1];
        super::loss::check_labels(labels.iter().filter(|&&label| Some(label) != self.ignore_index), classes)
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (g, smoothing, gradient) = (vjp.output.graph, f64::from_bits(self.smoothing_bits), vjp.gradient);
        let classes = vjp.operands[0].inspect(|tensor| tensor.layout.split_last().1.0);
        let kept: Vec<usize> =
            (0..self.label_count).filter(|&row| Some(vjp.immediates[row]) != self.ignore_index).collect();
        let labels = g.indicator([kept.len(), classes], |row, class| vjp.immediates[kept[row]] == class);
        let weigh = |shares| vjp.operands.get(1).map_or(shares, |&weights| shares * weights);
        let logs = vjp.operands[0].viewed_as(&[self.label_count, classes]).embedding(&kept).log_softmax(1);
        let losses = (weigh(labels * (smoothing - 1.0) - smoothing / classes as f64) * logs).sum(1);
        match self.reduction {
            Reduction::Mean => vjp.accumulate_into(losses.sum(..) / weigh(labels).sum(..), gradient),
            Reduction::Sum | Reduction::BatchMean => vjp.accumulate_into(losses.sum(..), gradient),
            Reduction::None => vjp
                .accumulate_into(losses, gradient.reshape(&[self.label_count, 1]).embedding(&kept).flatten()),
        }
    }
}

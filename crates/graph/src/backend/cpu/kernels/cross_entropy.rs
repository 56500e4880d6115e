//! The kernel of softmax cross-entropy.

use lockgrad_kernels::lane::Normalizer;
use lockgrad_kernels::{Isa, Real, Room, Rows, Sink, Source, Write, lane};

use crate::Reduction;
use crate::backend::cpu::kernel::get_lists;
use crate::backend::cpu::{Backward, BatchView, Forward, Kernel, KernelContext};
use crate::ir::{CrossEntropyLoss, TensorType};

/// After its results, each node saves the [`Normalizer`] of each row.
pub(super) struct CrossEntropyKernel {
    loss: CrossEntropyLoss,
    class_count: usize,
    smoothing: f64,
    result_size: usize,
}

/// The labels and class weights of one node.
struct Targets<'a, T> {
    labels: &'a [usize],
    ignored: Option<usize>,
    weights: Option<Source<'a, T>>,
}

impl<T: Real> Targets<'_, T> {
    /// Each row's label with its weight, unless it is ignored.
    fn rows(&self) -> impl Iterator<Item = Option<(usize, f64)>> {
        let weigh = |label| (label, self.weights.map_or(1.0, |weights| weights.get(label).wide()));
        self.labels.iter().map(move |&label| (Some(label) != self.ignored).then(|| weigh(label)))
    }

    /// What the sum of the rows' losses is divided by.
    fn divisor(&self, reduction: Reduction) -> f64 {
        if reduction == Reduction::Mean {
            self.rows().flatten().fold(0.0, |total, row| total + row.1)
        } else {
            1.0
        }
    }
}

impl CrossEntropyKernel {
    pub fn new(loss: &CrossEntropyLoss, scores: &TensorType, result_size: usize) -> Self {
        let (class_count, smoothing) = (scores.layout.split_last().1.0, f64::from_bits(loss.smoothing_bits));
        CrossEntropyKernel { loss: loss.clone(), class_count, smoothing, result_size }
    }

    fn get_targets<'a, T: Real, Pass>(&self, batch: &BatchView<'a, T, Pass>, node: usize) -> Targets<'a, T> {
        let weights = (batch.arity() > 1).then(|| batch.operand(1).row(node, self.class_count));
        let labels = &batch.immediates()[node * self.loss.label_count..][..self.loss.label_count];
        Targets { labels, ignored: self.loss.ignore_index, weights }
    }

    /// Saves the normalizer of each row that is not ignored.
    fn save_normalizers<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let (scores, output, [starts, saved_offsets]) =
            (batch.operand(0), batch.output(), get_lists(&mut context.lists));
        for list in [&mut *starts, saved_offsets] {
            list.clear();
            list.make_room(batch.immediates().len());
        }
        for (node, labels) in batch.immediates().chunks(self.loss.label_count.max(1)).enumerate() {
            for row in (0..labels.len()).filter(|&row| Some(labels[row]) != self.loss.ignore_index) {
                starts.push(scores.starts[node] + row * self.class_count);
                saved_offsets.push(output.starts[node] + self.result_size + 2 * row);
            }
        }
        Normalizer::each(
            context.isa,
            Rows { starts, ..scores },
            self.class_count,
            &mut |index, normalizer| {
                output.data.put(saved_offsets[index], normalizer.peak, Write::Overwrite);
                output.data.put(saved_offsets[index] + 1, normalizer.excess, Write::Overwrite);
            },
        );
    }

    fn load_normalizer<T: Real>(&self, output: Source<T>, row: usize) -> Normalizer<T> {
        Normalizer {
            peak: output.get(self.result_size + 2 * row),
            excess: output.get(self.result_size + 2 * row + 1),
        }
    }

    /// The probability that smoothing gives each class.
    fn get_smoothing_weight(&self) -> f64 {
        self.smoothing / self.class_count as f64
    }

    /// Calls `visit` with each row that is not ignored, its result's gradient, and the target for its own gradient.
    fn for_each_row<T: Real>(
        &self,
        batch: &Backward<T>,
        isa: Isa,
        visit: impl Fn(Row<T>, f64, Sink<T>, Write),
    ) {
        let Some(target) = batch.target(0) else { return };
        for node in 0..batch.node_count() {
            let targets @ Targets { weights, .. } = self.get_targets(batch, node);
            let output = batch.output().row(node, self.result_size + 2 * self.loss.label_count);
            let (gradient, divisor) =
                (batch.gradient().row(node, self.result_size), targets.divisor(self.loss.reduction));
            let all_weight =
                weights.map_or(self.class_count as f64, |weights| lane::sum(isa, weights).wide());
            for (index, labelled) in targets.rows().enumerate() {
                let (scores, dx) = (
                    batch.operand(0).part(node, index, self.class_count),
                    target.part(node, index, self.class_count),
                );
                let Some((label, weight)) = labelled else {
                    if target.write == Write::Overwrite {
                        dx.fill(T::default());
                    }
                    continue;
                };
                let (on_label, on_each) =
                    ((1.0 - self.smoothing) * weight / divisor, self.get_smoothing_weight() / divisor);
                let normalizer = self.load_normalizer(output, index);
                let total = on_label + on_each * all_weight;
                let row = Row { scores, normalizer, label, on_label, on_each, weights, total };
                visit(row, gradient.get(index.min(self.result_size - 1)).wide(), dx, target.write);
            }
        }
    }
}

impl Kernel for CrossEntropyKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        self.save_normalizers(batch, context);
        let isa = context.isa;
        for node in 0..batch.node_count() {
            let targets = self.get_targets(batch, node);
            let output = batch.output().row(node, self.result_size + 2 * self.loss.label_count);
            let mut total = 0.0;
            for (row, target) in targets.rows().enumerate() {
                let mut loss = 0.0;
                if let Some((label, weight)) = target {
                    let scores = batch.operand(0).part(node, row, self.class_count);
                    let normalizer @ Normalizer { peak, excess } = self.load_normalizer(output.source(), row);
                    let on_label = (1.0 - self.smoothing) * weight;
                    // A term of weight 0 is left out, since its logit may be masked with −∞.
                    if on_label != 0.0 {
                        loss = on_label * (peak.wide() - scores.get(label).wide() + excess.wide());
                    }
                    if self.smoothing > 0.0 {
                        let scratch = context.temporary.scratch(self.class_count).range(0, self.class_count);
                        normalizer.log_probabilities(isa, scores, scratch);
                        loss -= lane::sum_weighted(
                            isa,
                            scratch.source(),
                            targets.weights,
                            self.get_smoothing_weight(),
                        )
                        .wide();
                    }
                }
                total += loss;
                if self.loss.reduction == Reduction::None {
                    output.put(row, T::of(loss), Write::Overwrite);
                }
            }
            if self.loss.reduction != Reduction::None {
                output.put(0, T::of(total / targets.divisor(self.loss.reduction)), Write::Overwrite);
            }
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let isa = context.isa;
        self.for_each_row(batch, isa, |row, gradient, dx, write| {
            row.write_gradient(isa, gradient, dx, write)
        });
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let (isa, derivatives) =
            (context.isa, context.temporary.scratch(self.class_count).range(0, self.class_count));
        self.for_each_row(batch, isa, |row, curvature, hx, write| {
            row.write_gradient(isa, 1.0, derivatives, Write::Overwrite);
            lane::scaled_square(isa, derivatives.source(), T::of(curvature), hx, write);
        });
    }

    fn loss_curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let isa = context.isa;
        self.for_each_row(batch, isa, |row, gradient, hx, write| {
            row.normalizer.variances(isa, row.scores, T::of(gradient * row.total), hx, write);
        });
    }
}

/// A row of scores, with the weights that its target puts on the log-probabilities in the node's result.
struct Row<'a, T> {
    scores: Source<'a, T>,
    normalizer: Normalizer<T>,
    label: usize,
    on_label: f64,
    /// From smoothing, on each class in proportion to `weights`.
    on_each: f64,
    weights: Option<Source<'a, T>>,
    total: f64,
}

impl<T: Real> Row<'_, T> {
    /// Writes `scale` times the gradient, which is the total weight times the probabilities, less the target.
    #[inline]
    fn write_gradient(&self, isa: Isa, scale: f64, dx: Sink<T>, write: Write) {
        self.normalizer.probabilities(isa, self.scores, T::of(scale * self.total), dx, write);
        dx.put(self.label, T::of(-scale * self.on_label), Write::Add);
        let each = T::of(-scale * self.on_each);
        match self.weights {
            _ if self.on_each == 0.0 => {}
            Some(weights) => lane::affine(isa, weights, each, T::default(), dx, Write::Add),
            None => lane::affine(isa, dx.source(), T::of(1.0), each, dx, Write::Overwrite),
        }
    }
}

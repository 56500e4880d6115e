//! The primitives to which ops are lowered. A back end has a kernel for each, with its backward and curvature passes.
//!
//! A primitive has only the attributes that do not follow from the types of its operands and its result.

use lockgrad_kernels::image::Slide;

use super::{Convolution, CopyPlan, Formula, PatchRegion, Resample, TensorType};

pub(crate) enum Primitive {
    /// A program of elementwise functions.
    Elementwise(Formula),
    /// Sets every element to this value.
    Fill(f64),
    /// 0 with probability `rate`, and `1/(1 − rate)` otherwise. The two immediates are the random key.
    DropoutMask {
        rate: f64,
    },

    /// `x·weightᵀ + bias` for one row `x`. A batch is one GEMM.
    Linear,
    /// A GEMM for each pair of matrices, with broadcasting.
    MatMul,
    /// The dot product of two contiguous operands.
    Dot,
    Convolution(Convolution),

    /// Strided copies from the operands to the result.
    Copy(CopyPlan),
    /// Reverses one row.
    Reverse,
    /// Copies the rows of a table whose indices are the immediates.
    GatherRows,
    /// The adjoint of `GatherRows`.
    ScatterRows,
    /// Copies elements along the last axis. The second operand has their indices.
    Gather,
    /// The adjoint of `Gather`.
    Scatter,
    /// Copies the windows of each operand to a region of the result.
    Unfold {
        regions: Vec<PatchRegion>,
        padding: f64,
    },
    /// The adjoint of `Unfold`, for one operand.
    Fold(PatchRegion),
    /// A sparse linear map along one axis.
    Resample(Resample),

    /// A copy of one operand with strides of zero in the result, which must not overflow if the sum is representable.
    Sum(CopyPlan),
    /// A function of each contiguous run of `len` elements.
    ReduceInner {
        function: ReduceFunction,
        len: usize,
    },
    /// The maximum or minimum over the middle axis of a contiguous `[slabs, rows, width]`.
    ReduceOuter {
        function: ReduceFunction,
        slabs: [usize; 3],
    },
    /// The derivative of a maximum or minimum along the last axis.
    ArgMaxMask(ArgMaxRule),
    /// The indices of the largest or smallest elements along the last axis.
    TopK {
        largest: bool,
    },
    /// The running sums of one row.
    CumSum {
        is_reversed: bool,
    },
    /// Saves the index of each maximum.
    MaxPool {
        slides: [Slide; 2],
        spatial: usize,
    },

    /// Layer norm of one row, or RMS norm if it is not `is_centered`.
    LayerNorm {
        is_centered: bool,
        eps: f64,
    },
    GroupNorm(GroupNorm),
    /// Saves the probabilities of each head. Query `i` attends to the keys up to `i + causal_offset`.
    Attention {
        scale: f64,
        causal_offset: Option<usize>,
    },
    /// Saves the two terms of each row's log-normalizer. The immediates are the labels.
    CrossEntropy(CrossEntropyLoss),

    /// A call of code on the host, which the op supplies: a user's node or a recomputed block.
    Host,
}

/// The derivative that a backward pass computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum BackwardMode {
    /// `g(xᵢ) += Σⱼ (∂yⱼ/∂xᵢ)·g(yⱼ)`.
    #[default]
    Gradient,
    /// `h(xᵢ) += Σⱼ (∂yⱼ/∂xᵢ)²·h(yⱼ)`.
    Curvature,
    /// `h(xᵢ) += Σⱼ (∂²yⱼ/∂xᵢ²)·g(yⱼ)` for a loss, and `Curvature` for any other op.
    LossCurvature,
}

/// How the gradient of an operand is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GradientAccess {
    /// By the backward command of each batch.
    Dense,
    /// By one further command over all nodes of the signature. For a weight that they share, this turns many small
    /// GEMMs into a large one.
    Deferred,
    /// Only in the rows of a parameter whose indices are the immediates.
    Sparse,
}

/// The values that the gradient of a primitive depends on. The memory of the others can be reused before it runs.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct BackwardReads {
    pub operands: Vec<bool>,
    pub result: bool,
    pub saved: bool,
}

impl Primitive {
    pub fn get_gradient_access(&self, operands: &[&TensorType], index: usize) -> GradientAccess {
        match self {
            Primitive::Linear if index == 1 && operands[1].shared.is_some() => GradientAccess::Deferred,
            Primitive::Convolution(convolution) if convolution.is_deferred(operands, index) => {
                GradientAccess::Deferred
            }
            Primitive::GatherRows if operands[0].is_parameter() => GradientAccess::Sparse,
            _ => GradientAccess::Dense,
        }
    }

    /// `needs_gradient` has an entry for each operand.
    pub fn find_backward_reads(&self, needs_gradient: &[bool]) -> BackwardReads {
        use Primitive::*;
        let reads = |indices: &[usize], result, saved| BackwardReads {
            operands: (0..needs_gradient.len()).map(|index| indices.contains(&index)).collect(),
            result,
            saved,
        };
        match self {
            _ if !needs_gradient.contains(&true) => reads(&[], false, false),
            Elementwise(formula) => formula.find_backward_reads(needs_gradient),
            // The gradient of each factor depends on the other one.
            Linear | MatMul | Dot | Convolution(_) => {
                reads(&Vec::from_iter((0..2).filter(|index| needs_gradient[1 - index])), false, false)
            }
            Fill(_) | DropoutMask { .. } | ArgMaxMask(_) | TopK { .. } => reads(&[], false, false),
            Copy(_) | Reverse | GatherRows | ScatterRows | Unfold { .. } | Fold(_) => {
                reads(&[], false, false)
            }
            Resample(_) | Sum(_) | CumSum { .. } => reads(&[], false, false),
            Gather | Scatter => reads(&[1], false, false),
            ReduceInner { function, .. } | ReduceOuter { function, .. } => match function {
                ReduceFunction::Softmax | ReduceFunction::LogSoftmax => reads(&[], true, false),
                ReduceFunction::LogSumExp => reads(&[0], false, true),
                _ => reads(&[0], true, false),
            },
            MaxPool { .. } => reads(&[], false, true),
            LayerNorm { .. } => reads(&[0, 1], false, false),
            GroupNorm(_) | CrossEntropy(_) => reads(&[0, 1], false, true),
            Attention { .. } => reads(&[0, 1, 2], false, true),
            Host => BackwardReads { operands: vec![true; needs_gradient.len()], result: true, saved: true },
        }
    }

    /// Returns the approximate memory of this primitive, its op and its kernel.
    pub fn estimate_bytes(&self) -> usize {
        const BASE_BYTES: usize = 1 << 10;
        BASE_BYTES
            + match self {
                Primitive::Elementwise(formula) => {
                    2 * BASE_BYTES * (formula.steps.len() + formula.inputs.len())
                }
                Primitive::Copy(plan) | Primitive::Sum(plan) => {
                    BASE_BYTES * plan.layouts.len() + 2 * size_of_val(&plan.regions[..])
                }
                Primitive::Resample(resample) => 64 * resample.term_count,
                Primitive::Convolution(_) | Primitive::Host => 4 * BASE_BYTES,
                _ => 0,
            }
    }
}

/// A function of a run of elements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ReduceFunction {
    Max,
    Min,
    Product,
    /// The derivatives of `Product`. It has none of its own.
    OtherProducts,
    /// `factor·Σ x²`, with the bits of the factor.
    SumOfSquares(u64),
    /// `√(factor·Σ x²)`. Where it is 0 its gradient is 0, as in PyTorch.
    Norm(u64),
    /// Saves the two terms of the result.
    LogSumExp,
    Softmax,
    LogSoftmax,
}

impl ReduceFunction {
    /// Returns the number of runs in a result of `result_size` elements, and the length of each run's result.
    pub fn count_runs(self, len: usize, result_size: usize) -> (usize, usize) {
        let keeps_len = matches!(
            self,
            ReduceFunction::Softmax | ReduceFunction::LogSoftmax | ReduceFunction::OtherProducts
        );
        let width = if keeps_len { len } else { 1 };
        (result_size / width.max(1), width)
    }

    pub fn name(self) -> &'static str {
        match self {
            ReduceFunction::Max => "max",
            ReduceFunction::Min => "min",
            ReduceFunction::Product => "prod",
            ReduceFunction::OtherProducts => "prod_gradient",
            ReduceFunction::SumOfSquares(_) => "sum_of_squares",
            ReduceFunction::Norm(_) => "norm",
            ReduceFunction::LogSumExp => "logsumexp",
            ReduceFunction::Softmax => "softmax",
            ReduceFunction::LogSoftmax => "log_softmax",
        }
    }
}

/// Selects the elements of a run that share a total of 1.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ArgMaxRule {
    AllMaxima,
    AllMinima,
    /// As in max pooling: the last NaN, or else the first maximum. A second operand is 0 for the padding.
    FirstMaximum,
}

/// Batch norm or group norm. A *set* is `set_channels` channels of `set_images` images, and has one mean.
///
/// Each node saves [`SAVED_PER_SET`](Self::SAVED_PER_SET) vectors with an element for each set. The first two are the
/// means and the variances.
#[derive(Clone, Copy)]
pub(crate) struct GroupNorm {
    pub image_count: usize,
    pub channel_count: usize,
    pub pixel_count: usize,
    /// Whether each channel of each image is contiguous. Otherwise the channels are last.
    pub is_planar: bool,
    pub set_images: usize,
    pub set_channels: usize,
    pub set_count: usize,
    pub eps: f64,
}

impl GroupNorm {
    pub const SAVED_PER_SET: usize = 5;
}

/// Softmax cross-entropy of `label_count` rows. An optional second operand has a weight for each class.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct CrossEntropyLoss {
    pub label_count: usize,
    pub ignore_index: Option<usize>,
    pub smoothing_bits: u64,
    pub reduction: Reduction,
}

/// How a loss combines the losses of its rows or elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum, divided by the extent of the first axis.
    BatchMean,
    /// Their sum.
    Sum,
    /// No reduction.
    None,
}

//! The CPU kernel of each primitive. They adapt a batch to the SIMD loops of `lockgrad_kernels`.

mod attention;
mod conv;
mod copy;
mod cross_entropy;
mod elementwise;
mod gather;
mod gemm;
mod generate;
mod group_norm;
mod image;
mod layer_norm;
mod reduce;
mod select;
mod strided_inputs;

pub(super) use elementwise::ElementwiseKernel;

use super::AnyKernel;
use crate::ir::{Primitive, SignatureId, SignatureTable};

pub(super) enum CompiledKernel {
    /// An elementwise kernel that can run a batch of one node without a call.
    Small(Box<ElementwiseKernel>),
    General(Box<dyn AnyKernel>),
}

impl CompiledKernel {
    #[inline(always)]
    pub fn as_dyn(&self) -> &dyn AnyKernel {
        match self {
            CompiledKernel::Small(kernel) => kernel.as_ref(),
            CompiledKernel::General(kernel) => kernel.as_ref(),
        }
    }
}

pub(super) fn compile(
    signatures: &SignatureTable,
    id: SignatureId,
    build_host_kernel: &dyn Fn(SignatureId) -> Box<dyn AnyKernel>,
) -> CompiledKernel {
    let signature = signatures.get(id);
    let (operands, result) =
        (&signatures.get_operand_types(signature)[..], &signatures.get_type(signature.type_id).layout);
    let result_size = result.size();
    CompiledKernel::General(match *signature.get_primitive() {
        Primitive::Elementwise(ref formula) => match Box::new(ElementwiseKernel::new(formula, operands)) {
            kernel if kernel.is_small() => return CompiledKernel::Small(kernel),
            kernel => kernel,
        },
        Primitive::Fill(value) => Box::new(generate::FillKernel { value }),
        Primitive::DropoutMask { rate } => Box::new(generate::DropoutKernel::new(result, rate)),
        Primitive::Linear => Box::new(gemm::LinearKernel::new(operands[1])),
        Primitive::MatMul => {
            Box::new(gemm::MatMulKernel::new(&operands[0].layout, &operands[1].layout, result))
        }
        Primitive::Dot => Box::new(gemm::DotKernel { len: operands[0].layout.size() }),
        Primitive::Convolution(ref convolution) => {
            Box::new(conv::ConvKernel::new(convolution, operands, result))
        }
        Primitive::Copy(ref plan) => Box::new(copy::CopyKernel::new(plan)),
        Primitive::Reverse => Box::new(copy::ReverseKernel { len: result_size }),
        Primitive::GatherRows => Box::new(gather::GatherRowsKernel::new(
            signature.immediates,
            operands[0].shape(),
            operands[0].is_parameter(),
        )),
        Primitive::ScatterRows => {
            Box::new(gather::ScatterRowsKernel::new(signature.immediates, result.shape()))
        }
        Primitive::Gather => {
            Box::new(gather::GatherKernel::new(&operands[0].layout, &operands[1].layout, true))
        }
        Primitive::Scatter => Box::new(gather::GatherKernel::new(result, &operands[1].layout, false)),
        Primitive::Unfold { ref regions, padding } => Box::new(image::UnfoldKernel {
            regions: regions.iter().map(image::PatchKernel::new).collect(),
            padding,
        }),
        Primitive::Fold(ref region) => Box::new(image::PatchKernel::new(region)),
        Primitive::Resample(ref resample) => Box::new(image::ResampleKernel::new(resample)),
        Primitive::Sum(ref plan) => Box::new(copy::SumKernel::new(plan)),
        Primitive::ReduceInner { function, len } => {
            Box::new(reduce::ReduceInnerKernel::new(function, len, result_size))
        }
        Primitive::ReduceOuter { function, slabs } => Box::new(reduce::ReduceOuterKernel { function, slabs }),
        Primitive::ArgMaxMask(rule) => Box::new(select::ArgMaxMaskKernel::new(rule, result)),
        Primitive::TopK { largest } => {
            Box::new(select::TopKKernel::new(&operands[0].layout, result, largest))
        }
        Primitive::CumSum { is_reversed } => Box::new(reduce::CumSumKernel { len: result_size, is_reversed }),
        Primitive::MaxPool { ref slides, spatial } => {
            Box::new(image::MaxPoolKernel::new(slides, spatial, [&operands[0].layout, result]))
        }
        Primitive::LayerNorm { is_centered, eps } => {
            Box::new(layer_norm::LayerNormKernel::new(result_size, is_centered, eps))
        }
        Primitive::GroupNorm(norm) => Box::new(group_norm::GroupNormKernel::new(norm)),
        Primitive::Attention { scale, causal_offset } => {
            Box::new(attention::AttentionKernel::new(scale, causal_offset, operands, result))
        }
        Primitive::CrossEntropy(ref loss) => {
            Box::new(cross_entropy::CrossEntropyKernel::new(loss, operands[0], result_size))
        }
        Primitive::Host => build_host_kernel(id),
    })
}

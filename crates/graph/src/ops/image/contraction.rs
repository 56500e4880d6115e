//! The op for the three products of a convolution, which are closed under differentiation.

use lockgrad_kernels::{Layout, Shape};

use crate::ir::{ConvRole, Convolution, LoweredOp, Primitive, TensorType, channels_last};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

/// The order in memory of a weight's axes.
pub(super) fn filter_order(rank: usize) -> Shape {
    (2..rank).chain((0..rank.min(2)).rev()).collect()
}

impl Convolution {
    fn arranged<'g>(&self, var: Var<'g>, role: ConvRole) -> Var<'g> {
        match role {
            ConvRole::Image => var,
            ConvRole::Weight => var.as_filters(),
            ConvRole::Result => var.with_channels_last(self.spatial),
        }
    }
}

impl Op for Convolution {
    fn name(&self) -> &'static str {
        "conv_gradient"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (rank, channels) = (self.shape.len(), self.shape.len() - self.spatial - 1);
        let order = if self.roles[2] == ConvRole::Weight {
            filter_order(rank)
        } else {
            channels_last(rank, channels)
        };
        let output = Layout::dense(&self.shape, &order);
        let layouts = [&operands[0].layout, &operands[1].layout, &output];
        let [image, weight, result] =
            [ConvRole::Image, ConvRole::Weight, ConvRole::Result].map(|role| layouts[self.find_role(role)]);
        let (flops, copied) =
            ((2 * result.size()).saturating_mul(weight.shape()[1..].iter().product()), image.size());
        Ok(LoweredOp { flops, copied, ..LoweredOp::computed(output, Primitive::Convolution(self.clone())) })
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (operands, gradient, output) = (vjp.operands, vjp.gradient, self.roles[2]);
        for (index, other) in [(0, 1), (1, 0)] {
            let roles = [output, self.roles[other], self.roles[index]];
            let op = Convolution { roles, shape: operands[index].extents(), ..self.clone() };
            vjp.accumulate(index, || {
                gradient.graph.record(&op, &[self.arranged(gradient, output), operands[other]], &[])
            });
        }
        let channels = self.shape.len() - self.spatial - 1;
        vjp.accumulate(2, || {
            gradient.sum(&(0..self.shape.len()).filter(|&axis| axis != channels).collect::<Shape>()[..])
        });
    }
}

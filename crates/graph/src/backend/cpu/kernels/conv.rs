//! The kernel of a convolution, its transpose and their derivatives.

use lockgrad_kernels::image;
use lockgrad_kernels::{Layout, Real, Rows, RowsMut, Sink, Transfer, Write};

use crate::backend::cpu::kernel::get_lists;
use crate::backend::cpu::{Backward, Forward, Kernel, KernelContext};
use crate::ir::{ConvRole, Convolution, Images, TensorType};

#[derive(Clone)]
pub(super) struct ConvKernel {
    products: image::Convolution,
    primitive: Convolution,
    /// For the two operands and the output: the number of elements of a node, and the offset that belongs to each
    /// image.
    sizes: [usize; 3],
    starts: [Layout; 3],
    /// The broadcast of a bias to the output, and its adjoint.
    bias_transfers: Option<[Transfer; 2]>,
    /// The size of a bias whose gradient is summed together with the weight's.
    deferred_bias_size: Option<usize>,
}

impl ConvKernel {
    pub fn new(primitive: &Convolution, operands: &[&TensorType], output: &Layout) -> Self {
        let layouts = [&operands[0].layout, &operands[1].layout, output];
        let [image, result] = [ConvRole::Image, ConvRole::Result].map(|role| {
            Images::of(layouts[primitive.find_role(role)], primitive.spatial)
                .expect("ranks are checked while recording")
        });
        let filter_count = layouts[primitive.find_role(ConvRole::Weight)].shape()[0];
        let channel_axis = output.rank() - primitive.spatial - 1;
        let axes = output.shape().iter().enumerate();
        let bias: Layout = axes.map(|(axis, &extent)| (extent, usize::from(axis == channel_axis))).collect();
        ConvKernel {
            products: image::Convolution::new(
                &image.image,
                primitive.slides.clone(),
                filter_count,
                primitive.groups,
            ),
            primitive: primitive.clone(),
            sizes: layouts.map(Layout::size),
            starts: primitive.roles.map(|role| match role {
                ConvRole::Image => image.batch.clone(),
                ConvRole::Weight => image.batch.shape().iter().map(|&image_count| (image_count, 0)).collect(),
                ConvRole::Result => result.batch.clone(),
            }),
            bias_transfers: operands
                .get(2)
                .map(|_| [Transfer::new(&bias, output, 1.0), Transfer::new(output, &bias, 1.0)]),
            deferred_bias_size: operands
                .get(2)
                .filter(|_| primitive.is_deferred(operands, 2))
                .map(|bias| bias.layout.size()),
        }
    }

    /// Writes tensor number `index` to `target`, from the other two of `tensors`. A result gets the `bias`, and a
    /// weight also adds to `bias_gradient`.
    fn contract<T: Real>(
        &self,
        index: usize,
        tensors: [Rows<T>; 3],
        (bias, bias_gradient): (Option<Rows<T>>, Option<Sink<T>>),
        mut target: RowsMut<T>,
        context: &mut KernelContext,
    ) {
        let (isa, crew, role) = (context.isa, &mut context.crew, self.primitive.roles[index]);
        // Otherwise the elements that no window covers would keep their old contents.
        if (role == ConvRole::Image && !self.products.covers_image()) || self.starts[index].size() == 0 {
            target = target.for_adding(self.sizes[index]);
        }
        let tensors: [Rows<T>; 3] =
            std::array::from_fn(|other| if other == index { target.rows() } else { tensors[other] });
        let [image_list, weight_list, result_list, bias_list] = get_lists(&mut context.lists);
        let get_starts = |role| &self.starts[self.primitive.find_role(role)];
        let split = |role, list| tensors[self.primitive.find_role(role)].split(get_starts(role), list);
        let rows @ [image, weight, result] = [
            split(ConvRole::Image, image_list),
            split(ConvRole::Weight, weight_list),
            split(ConvRole::Result, result_list),
        ];
        let target = RowsMut { starts: rows[role as usize].starts, ..target };
        match role {
            ConvRole::Image => self.products.input_gradient(isa, crew, [result, weight], target),
            ConvRole::Weight => {
                self.products.weight_gradient(isa, crew, [image, result], target, bias_gradient)
            }
            ConvRole::Result => {
                let bias = bias.map(|bias| bias.split(get_starts(ConvRole::Weight), bias_list));
                self.products.forward(isa, crew, [image, weight], bias, target);
            }
        }
    }
}

impl Kernel for ConvKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let mut output = batch.output();
        if let (Some([broadcast, _]), ConvRole::Image) = (&self.bias_transfers, self.primitive.roles[2]) {
            broadcast.run(context.isa, batch.operand(2), output);
            output.write = Write::Add;
        }
        let bias = self.bias_transfers.as_ref().map(|_| batch.operand(2));
        self.contract(2, [batch.operand(0), batch.operand(1), output.rows()], (bias, None), output, context);
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let deferred_bias = self.deferred_bias_size.zip(batch.target(2));
        let deferred_bias = deferred_bias.map(|(len, target)| target.some(0..1).for_adding(len).row(0, len));
        for index in [0, 1] {
            if let Some(target) = batch.target(index) {
                let tensors = [batch.operand(0), batch.operand(1), batch.gradient()];
                self.contract(index, tensors, (None, deferred_bias), target, context);
            }
        }
        if let (Some([_, sum]), Some(target), None) = (&self.bias_transfers, batch.target(2), deferred_bias) {
            sum.run(context.isa, batch.gradient(), target);
        }
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        ConvKernel { products: self.products.without_cancellation(), ..self.clone() }
            .backward(&batch.squared(), context);
    }
}

//! Batch norm and group norm. They differ only in which channels of which images make a *set*, with one mean.

use crate::error::require;
use crate::ir::{GroupNorm, Images, LoweredOp, Primitive, TensorType, channels_last};
use crate::op::{Op, VjpContext};
use crate::{Axes, Fault, Var};

/// The pixels that repay the work of combining an image with the others.
const MIN_PIXELS: usize = 256;

/// The result of [`Var::batch_norm`], and the statistics of its batch, which have no gradient.
#[derive(Clone, Copy, Debug)]
pub struct BatchNormed<'g> {
    /// Of the input's shape.
    pub output: Var<'g>,
    /// `[C]`.
    pub mean: Var<'g>,
    /// `[C]`, divided by the number of values, as the output uses it.
    pub variance: Var<'g>,
}

impl<'g> Var<'g> {
    /// `(x − mean)/√(variance + eps)·weight + bias` for a batch `[N, C, ..]`, with the statistics of each channel
    /// over the whole batch. `weight` and `bias` are `[C]`.
    ///
    /// It always uses the batch's own statistics. [`blend_into`](Self::blend_into) keeps running ones.
    #[track_caller]
    pub fn batch_norm(
        self,
        weight: impl Into<Option<Self>>,
        bias: impl Into<Option<Self>>,
        eps: f64,
    ) -> BatchNormed<'g> {
        let output = self.standardize_sets(None, 1, [weight.into(), bias.into()], eps);
        let (size, channels) =
            output.inspect(|tensor| (tensor.layout.size(), tensor.shape().get(1).copied().unwrap_or(0)));
        let (mean, variance) =
            (output.part(size, &[channels]).detach(), output.part(size + channels, &[channels]).detach());
        BatchNormed { output, mean, variance }
    }

    /// As [`batch_norm`](Self::batch_norm) for `[N, C, ..]`, but with statistics for each example and each of `groups`
    /// runs of channels.
    #[track_caller]
    pub fn group_norm(
        self,
        groups: usize,
        weight: impl Into<Option<Self>>,
        bias: impl Into<Option<Self>>,
        eps: f64,
    ) -> Self {
        self.standardize_sets(Some(groups), 1, [weight.into(), bias.into()], eps)
    }

    /// [`group_norm`](Self::group_norm) of one image `[C, H, W]`, or of a batch `[N, C, H, W]`.
    #[track_caller]
    pub fn group_norm2d(
        self,
        groups: usize,
        weight: impl Into<Option<Self>>,
        bias: impl Into<Option<Self>>,
        eps: f64,
    ) -> Self {
        match self.inspect(|tensor| Images::of(&tensor.layout, 2)) {
            Ok(images) => {
                self.standardize_sets(Some(groups), images.batch.rank(), [weight.into(), bias.into()], eps)
            }
            Err(fault) => self.refuse("group_norm", fault),
        }
    }

    #[track_caller]
    fn standardize_sets(
        self,
        groups: Option<usize>,
        channel_axis: usize,
        [weight, bias]: [Option<Self>; 2],
        eps: f64,
    ) -> Self {
        let shape = self.extents();
        let channels = [shape.get(channel_axis).copied().unwrap_or(0)];
        let weight = match weight {
            Some(weight) => weight.contiguous(),
            None => self.graph.full(&channels, 1.0),
        };
        let bias = match bias {
            Some(bias) => bias.contiguous(),
            None => self.graph.zeros(&channels),
        };
        let x = match self.inspect(|tensor| is_planar(tensor, channel_axis)) {
            true => self,
            false => self.in_order(channels_last(shape.len(), channel_axis)),
        };
        self.graph.record(
            &Normalize { groups, channel_axis, eps_bits: eps.to_bits() },
            &[x, weight, bias],
            &[],
        )
    }
}

/// Whether each channel of each image is a run that is long enough to be taken as it lies.
fn is_planar(x: &TensorType, channel_axis: usize) -> bool {
    x.contiguous && x.shape().iter().skip(channel_axis + 1).product::<usize>() >= MIN_PIXELS
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Normalize {
    /// `None` for batch norm.
    groups: Option<usize>,
    channel_axis: usize,
    eps_bits: u64,
}

impl Op for Normalize {
    fn name(&self) -> &'static str {
        if self.groups.is_some() { "group_norm" } else { "batch_norm" }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (shape, eps) = (operands[0].shape(), f64::from_bits(self.eps_bits));
        require!(shape.len() > self.channel_axis, Shape, "expected [N, C, ..], but the shape is {shape:?}");
        let (batch, channels) = (&shape[..self.channel_axis], shape[self.channel_axis]);
        let (mut images, mut count) =
            (batch.iter().product::<usize>(), shape[self.channel_axis + 1..].iter().product::<usize>());
        for (name, operand) in ["weight", "bias"].into_iter().zip(&operands[1..]) {
            require!(
                operand.shape() == [channels],
                Shape,
                "the {name} is {:?}, for {channels} channels",
                operand.shape()
            );
        }
        require!(eps >= 0.0, Argument, "eps must not be negative, but it is {eps}");
        let (span, width) = match self.groups {
            Some(groups) => {
                require!(
                    groups > 0 && channels % groups == 0,
                    Shape,
                    "{groups} groups do not divide {channels} channels"
                );
                (1, channels / groups)
            }
            None => {
                require!(images * count > 1, Shape, "a batch needs more than one value for each channel");
                // Each image costs some scalar work for each channel, so small ones are taken together.
                let together = (1..=images.min(4 * MIN_PIXELS))
                    .find(|each| images % each == 0 && each * count >= MIN_PIXELS);
                let together = together.unwrap_or(images);
                (images, count) = (images / together, count * together);
                (images, 1)
            }
        };
        let (result, is_planar) = (operands[0].layout.clone(), is_planar(operands[0], self.channel_axis));
        let set_count = if result.size() == 0 { 0 } else { images / span * (channels / width) };
        let norm = GroupNorm {
            image_count: images,
            channel_count: channels,
            pixel_count: count,
            is_planar,
            set_images: span,
            set_channels: width,
            set_count,
            eps,
        };
        Ok(LoweredOp {
            saved: GroupNorm::SAVED_PER_SET * set_count,
            ..LoweredOp::computed(result, Primitive::GroupNorm(norm))
        })
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (&[x, weight, _], shape) = (vjp.operands, vjp.output.extents()) else {
            unreachable!("it has three operands")
        };
        let (channels, groups) = (shape[self.channel_axis], self.groups.unwrap_or(1));
        let [images, pixels] =
            [&shape[..self.channel_axis], &shape[self.channel_axis + 1..]].map(|axes| axes.iter().product());
        let [x, gradient] =
            [x, vjp.gradient].map(|var| var.reshape(&[images, groups, channels / groups, pixels]));
        let set = Axes::from(if self.groups.is_some() { [2, 3] } else { [0, 3] }).keepdim();
        let weight = weight.reshape(&[groups, channels / groups, 1]);
        let [x_gradient, weight_gradient] =
            x.record_norm_gradients(weight, gradient, set, true, f64::from_bits(self.eps_bits));
        vjp.accumulate(0, || x_gradient.reshape(&shape));
        vjp.accumulate(1, || weight_gradient.flatten());
        vjp.accumulate(2, || gradient.sum([0, 3]).flatten());
    }
}

//! Convolution and its transpose: their settings and their checks.

use super::contraction::filter_order;
use super::{Sides, Window};
use crate::error::require;
use crate::ir::{ConvRole, Convolution, Images, LoweredOp, TensorType};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

/// An image is copied into its padding, which may therefore be only this much larger than the image and the result.
const MOST_ADDED: u128 = 1 << 28;

/// The settings of a convolution. A kernel size or a [`Window`] converts into them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// Its size must be the weight's.
    pub window: Window,
    /// The channels of the input and of the output are each cut into this many groups, which do not mix.
    pub groups: usize,
    /// The rows and columns that a transposed convolution adds at the bottom and the right.
    pub output_padding: [usize; 2],
}

impl<W: Into<Window>> From<W> for Conv {
    fn from(window: W) -> Self {
        Conv { window: window.into(), groups: 1, output_padding: [0; 2] }
    }
}

impl Window {
    /// A convolution in this many groups. As many as the input has channels make it depthwise.
    pub fn groups(self, groups: usize) -> Conv {
        Conv { groups, ..self.into() }
    }

    /// A transposed convolution that adds this many rows and columns to its result.
    pub fn output_padding(self, padding: impl Sides) -> Conv {
        Conv { output_padding: padding.sides(), ..self.into() }
    }
}

impl Var<'_> {
    /// As [`conv2d`](Self::conv2d), for `[C, L]` or `[N, C, L]`, a `weight` `[O, C/groups, k]` and a `bias` `[O]`.
    #[track_caller]
    pub fn conv1d(self, weight: Self, bias: impl Into<Option<Self>>, conv: impl Into<Conv>) -> Self {
        self.convolve(Convolve { conv: conv.into(), spatial: 1, transposed: false }, weight, bias.into())
    }

    /// Convolves `[C, H, W]` or `[N, C, H, W]` with a `weight` `[O, C/groups, kh, kw]`, and adds a `bias` `[O]`.
    ///
    /// The result is `[O, nh, nw]`, or a batch of those, for `nh` by `nw` places of the [`Window`]. The weight is not
    /// flipped: by default `y[o, i, j] = bias[o] + Σ weight[o, c, u, v]·x[c, i + u, j + v]`.
    ///
    /// ```
    /// # use lockgrad_graph::{Graph, Window};
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let image = g.constant(&array![[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]]);
    /// let weight = g.constant(&array![[[[1.0, 0.0], [0.0, 10.0]]]]);
    /// assert_eq!(image.conv2d(weight, None, 2).elements()?, [51.0, 62.0]);
    ///
    /// let (image, weight) = (g.zeros(&[3, 32, 32]), g.zeros(&[8, 3, 5, 5]));
    /// assert_eq!(image.conv2d(weight, None, Window::new(5).stride(2).padding(2)).shape()?, [8, 16, 16]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn conv2d(self, weight: Self, bias: impl Into<Option<Self>>, conv: impl Into<Conv>) -> Self {
        self.convolve(Convolve { conv: conv.into(), spatial: 2, transposed: false }, weight, bias.into())
    }

    /// The adjoint of [`conv2d`](Self::conv2d), with a `weight` `[C, O/groups, kh, kw]` and a `bias` `[O]`: each pixel
    /// adds its multiple of the weight to one window of the result.
    ///
    /// A height of `H` becomes `(H − 1)·stride + dilation·(kh − 1) + 1 − 2·padding + output_padding`.
    #[track_caller]
    pub fn conv_transpose2d(
        self,
        weight: Self,
        bias: impl Into<Option<Self>>,
        conv: impl Into<Conv>,
    ) -> Self {
        let op = Convolve { conv: conv.into(), spatial: 2, transposed: true };
        self.with_channels_last(2).convolve(op, weight, bias.into())
    }

    /// Laid out as `[kh, kw, C/groups, O]`. A parameter is rearranged once a tape, however many images use it.
    #[track_caller]
    pub(super) fn as_filters(self) -> Self {
        self.in_order(filter_order(self.inspect(|tensor| tensor.layout.rank())))
    }

    #[track_caller]
    fn convolve(self, op: Convolve, weight: Self, bias: Option<Self>) -> Self {
        let weight = weight.as_filters();
        match bias {
            Some(bias) => self.graph.record(&op, &[self, weight, bias.contiguous()], &[]),
            None => self.graph.record(&op, &[self, weight], &[]),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Convolve {
    conv: Conv,
    spatial: usize,
    transposed: bool,
}

impl Op for Convolve {
    fn name(&self) -> &'static str {
        match (self.transposed, self.spatial) {
            (true, _) => "conv_transpose2d",
            (_, 1) => "conv1d",
            _ => "conv2d",
        }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        self.plan(operands)?.lower(operands)
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let types: Vec<TensorType> =
            vjp.operands.iter().map(|operand| operand.inspect(TensorType::clone)).collect();
        self.plan(&types.iter().collect::<Vec<_>>()).expect("it was checked").record_vjp(vjp);
    }
}

impl Convolve {
    fn plan(&self, operands: &[&TensorType]) -> Result<Convolution, Fault> {
        let Convolve { conv: Conv { window, groups, output_padding }, spatial, transposed } = *self;
        let (x, weight, window) =
            (Images::of(&operands[0].layout, spatial)?, operands[1].shape(), window.over(spatial));
        let kernel = &window.size()[2 - spatial..];
        require!(
            weight.get(2..) == Some(kernel),
            Shape,
            "a window of {kernel:?} does not fit a weight of {weight:?}"
        );
        require!(
            groups > 0 && weight[0] % groups == 0,
            Shape,
            "{groups} groups do not divide the weight's {} filters",
            weight[0]
        );
        require!(
            transposed || output_padding == [0; 2],
            Argument,
            "only a transposed convolution has output padding"
        );
        let (filters, filtered) = (weight[0], weight[1].saturating_mul(groups));
        let (inputs, outputs) = if transposed { (filters, filtered) } else { (filtered, filters) };
        require!(
            x.channels() == inputs,
            Shape,
            "the input has {} channels but the weight takes {inputs}",
            x.channels()
        );

        let slides =
            if transposed { window.spread(x.size(), output_padding)? } else { window.slides(x.size())? };
        let size = slides.each_ref().map(|slide| if transposed { slide.len } else { slide.count });
        let (result, y) = x.resized(outputs, size)?;
        let (wide, narrow) = if transposed { (&y, &x) } else { (&x, &y) };
        let frame = slides.iter().map(|slide| slide.reach() as u128).product::<u128>();
        let copies = if groups == filtered { filters } else { filtered };
        require!(
            frame.saturating_mul(copies.max(1) as u128)
                <= MOST_ADDED + (wide.image.size() + narrow.image.size()) as u128,
            Argument,
            "the padding, or a depthwise filter's copies of its channel, would add more than {MOST_ADDED} elements to an image"
        );
        if let Some(shape) = operands.get(2).map(|bias| bias.shape()) {
            require!(
                shape == [outputs],
                Shape,
                "the weight gives {outputs} channels but the bias is {shape:?}"
            );
        }
        let roles = if transposed {
            [ConvRole::Result, ConvRole::Weight, ConvRole::Image]
        } else {
            [ConvRole::Image, ConvRole::Weight, ConvRole::Result]
        };
        Ok(Convolution { roles, shape: result.shape().iter().copied().collect(), slides, groups, spatial })
    }
}

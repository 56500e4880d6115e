//! The geometry of the primitives on images.

use lockgrad_kernels::image::Slide;
use lockgrad_kernels::{Layout, Shape};

use super::{TensorType, checked_layout};
use crate::Fault;

/// A tensor as a batch of images. A sequence is an image of one row.
pub(crate) struct Images {
    /// The offset of each image. It has no axis if the tensor is one image.
    pub batch: Layout,
    /// `[C, H, W]`.
    pub image: Layout,
    /// The number of axes after the channels in the tensor: 1 or 2.
    spatial: usize,
}

impl Images {
    pub fn of(layout: &Layout, spatial: usize) -> Result<Self, Fault> {
        let Some(batch_rank @ (0 | 1)) = layout.rank().checked_sub(spatial + 1) else {
            let expected = if spatial == 1 { "[C, L] or [N, C, L]" } else { "[C, H, W] or [N, C, H, W]" };
            return Err(Fault::Shape(format!("expected {expected}, but the shape is {:?}", layout.shape())));
        };
        let mut image: Vec<_> = layout.axes().skip(batch_rank).collect();
        if spatial == 1 {
            image.insert(1, (1, 0));
        }
        Ok(Images {
            batch: layout.axes().take(batch_rank).collect(),
            image: image.into_iter().collect(),
            spatial,
        })
    }

    pub fn channels(&self) -> usize {
        self.image.shape()[0]
    }

    pub fn size(&self) -> [usize; 2] {
        [self.image.shape()[1], self.image.shape()[2]]
    }

    /// Returns the channels-last layout of as many images of another size, as a tensor and as images.
    pub fn resized(&self, channels: usize, size: [usize; 2]) -> Result<(Layout, Images), Fault> {
        let shape = [self.batch.shape(), &[channels], &size[2 - self.spatial..]].concat();
        let layout =
            Layout::dense(checked_layout(&shape)?.shape(), &channels_last(shape.len(), self.batch.rank()));
        let images = Images::of(&layout, self.spatial)?;
        Ok((layout, images))
    }
}

/// Returns the axis order in which `channel_axis` is last.
pub(crate) fn channels_last(rank: usize, channel_axis: usize) -> Shape {
    (0..rank)
        .filter(|&axis| axis != channel_axis)
        .chain((channel_axis < rank).then_some(channel_axis))
        .collect()
}

/// One of the three tensors of a convolution.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ConvRole {
    Image,
    Weight,
    Result,
}

/// Computes one tensor of the trilinear form `⟨image ⋆ weight, result⟩` from the other two. A convolution, its
/// transpose and all their derivatives differ only in the order of the `roles`. A third operand is a bias.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    /// Of the two operands and the output.
    pub roles: [ConvRole; 3],
    /// Of the output.
    pub shape: Shape,
    pub slides: [Slide; 2],
    pub groups: usize,
    pub spatial: usize,
}

impl Convolution {
    /// Returns the index of `role` among the two operands and the output.
    pub fn find_role(&self, role: ConvRole) -> usize {
        self.roles.iter().position(|&other| other == role).expect("each role occurs once")
    }

    /// Whether operand `index` is a shared weight, or a shared bias whose gradient is summed with the weight's.
    pub fn is_deferred(&self, operands: &[&TensorType], index: usize) -> bool {
        let has_shared_weight = self.roles[1] == ConvRole::Weight && operands[1].shared.is_some();
        match index {
            1 => has_shared_weight,
            2 => {
                has_shared_weight
                    && operands[1].needs_gradient
                    && self.roles[2] == ConvRole::Result
                    && operands[2].shared.is_some()
            }
            _ => false,
        }
    }
}

/// Contiguous images, and the location of their patches in a tensor of patches.
#[derive(Clone)]
pub(crate) struct PatchRegion {
    pub slides: [Slide; 2],
    /// The offset of each plane of the images.
    pub planes: Layout,
    /// The offset of each plane's patches, relative to `offset`.
    pub patches: Layout,
    pub offset: usize,
}

impl PatchRegion {
    /// The patches are the features from `first_feature` on, of the `feature_count` that each image has.
    pub fn new(
        (image_count, channel_count): (usize, usize),
        slides: [Slide; 2],
        (first_feature, feature_count): (usize, usize),
    ) -> Self {
        let [rows, columns] = &slides;
        let (window_count, plane_size) = (rows.count * columns.count, rows.len * columns.len);
        let window_size = channel_count.min(1) * rows.size * columns.size;
        PatchRegion {
            planes: Layout::from_iter([(image_count * channel_count, plane_size)]),
            patches: Layout::from_iter([
                (image_count, feature_count * window_count),
                (channel_count, window_size * window_count),
            ]),
            offset: first_feature * window_count,
            slides,
        }
    }
}

/// How [`Var::interpolate`](crate::Var::interpolate) computes a value between pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Interpolation {
    /// Of `n` results from `L` pixels, number `i` is pixel `⌊i·L/n⌋`.
    #[default]
    Nearest,
    /// Linear along each axis.
    Bilinear {
        /// Whether the centres of the corner pixels coincide, rather than the images' outer edges.
        align_corners: bool,
    },
}

/// A padding that copies elements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Edge {
    Reflect,
    Replicate,
    Circular,
}

impl Edge {
    /// Returns the index, in an axis of `len`, that element `index` of the padded axis copies.
    fn find_source(self, index: usize, len: usize, (before, after): (isize, isize)) -> usize {
        let (source, last) = (index as isize - before, len as isize - 1);
        (match self {
            Edge::Reflect => last - (last - source.abs()).abs(),
            Edge::Replicate => source.clamp(0, last),
            Edge::Circular => {
                (source + before.min(0)).rem_euclid(last + 1 + before.min(0) + after.min(0)) - before.min(0)
            }
        }) as usize
    }
}

/// A sparse linear map along one axis.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum AxisMap {
    Average { slide: Slide, count_include_pad: bool },
    Adaptive { len: usize },
    Interpolate { len: usize, how: Interpolation },
    Pad { len: usize, before: isize, after: isize, edge: Edge },
}

impl AxisMap {
    /// The length of the output.
    pub fn len(&self) -> usize {
        match *self {
            AxisMap::Average { ref slide, .. } => slide.count,
            AxisMap::Adaptive { len } | AxisMap::Interpolate { len, .. } | AxisMap::Pad { len, .. } => len,
        }
    }

    /// Returns the input indices of output `index`, with their weights.
    pub fn list_terms(&self, index: usize, input_len: usize) -> Vec<(usize, f64)> {
        let len = self.len();
        let scale = |index: usize| index as u128 * input_len as u128;
        match *self {
            AxisMap::Average { ref slide, count_include_pad } => {
                let padded = slide.taps_within(index, -slide.before..input_len as i64 + slide.after);
                let count = if count_include_pad { padded } else { slide.taps(index) }.len();
                slide.cells(index).map(|source| (source, 1.0 / count as f64)).collect()
            }
            AxisMap::Adaptive { .. } => {
                let window =
                    (scale(index) / len as u128) as usize..scale(index + 1).div_ceil(len as u128) as usize;
                window.clone().map(|source| (source, 1.0 / window.len() as f64)).collect()
            }
            AxisMap::Interpolate { how: Interpolation::Nearest, .. } => {
                vec![((scale(index) / len as u128) as usize, 1.0)]
            }
            AxisMap::Interpolate { how: Interpolation::Bilinear { align_corners }, .. } => {
                let position = match align_corners {
                    true => index as f64 * (input_len - 1) as f64 / (len - 1).max(1) as f64,
                    false => ((index as f64 + 0.5) * input_len as f64 / len as f64 - 0.5).max(0.0),
                };
                vec![
                    (position as usize, 1.0 - position.fract()),
                    ((position as usize + 1).min(input_len - 1), position.fract()),
                ]
            }
            AxisMap::Pad { before, after, edge, .. } => {
                vec![(edge.find_source(index, input_len, (before, after)), 1.0)]
            }
        }
    }
}

/// Applies `map`, or its adjoint, along the middle axis of a contiguous `[slabs, len, width]`.
#[derive(Clone)]
pub(crate) struct Resample {
    pub map: AxisMap,
    /// The length of the map's input.
    pub input_len: usize,
    /// The approximate number of the map's terms.
    pub term_count: usize,
    pub is_adjoint: bool,
    pub width: usize,
    /// The offsets of the slabs in the operand and in the result.
    pub slabs: [Layout; 2],
}

//! Ops on images. Each takes one image `[C, H, W]` or a batch `[N, C, H, W]`.
//!
//! Most lay their result out with the channels last, which no user sees but in speed: that is how the next one
//! wants it, and pointwise ops keep the order of their operand.

mod contraction;
mod conv;
mod flat_merge;
mod fold;
mod norm;
mod pad;
mod pool;
mod resample;
mod window;

pub use conv::Conv;
pub use flat_merge::{FlatMerge, MergePolicy};
pub use norm::BatchNormed;
pub use pad::Padding;
pub use pool::Pool;
pub use window::{Region, SamePadding, Sides, Window};

use crate::Var;
use crate::ir::{TensorType, channels_last};

/// The channels' axis in a tensor with this many axes after it.
fn channel_axis(tensor: &TensorType, spatial: usize) -> usize {
    tensor.layout.rank().saturating_sub(spatial + 1)
}

impl Var<'_> {
    #[track_caller]
    fn with_channels_last(self, spatial: usize) -> Self {
        self.in_order(
            self.inspect(|tensor| channels_last(tensor.layout.rank(), channel_axis(tensor, spatial))),
        )
    }
}

//! FlatMerge: the windows of several maps, at different resolutions, as the features of one.

use lockgrad_kernels::image::Slide;
use smallvec::SmallVec;

use super::fold::features;
use super::window::field;
use super::{Region, Sides, Window};
use crate::error::{at_caller, require};
use crate::ir::{Images, LoweredOp, PatchRegion, Primitive, TensorType, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Graph, Result, Var};

/// What [`FlatMerge`] does when another input offers a grid of windows other than the first input's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum MergePolicy {
    /// A surplus is unused, and too few are an error.
    #[default]
    AtLeast,
    /// Any difference is an error.
    Exact,
    /// A surplus is unused, and too few are made up with zeros at the bottom and the right.
    Pad,
}

/// The geometry of [`Graph::flat_merge`], which also infers sizes both ways without running anything.
///
/// ```
/// # use lockgrad_graph::{FlatMerge, Window};
/// // A fine map and one of half its resolution, whose window moves half as fast.
/// let merge = FlatMerge::new([Window::new(4), Window::new(2).rational_stride(1, 2)]);
/// let inputs = [[8, 10, 10], [16, 5, 5]];
/// assert_eq!(merge.output_shape(&inputs)?, [8 * 16 + 16 * 4, 7, 7]);
/// assert_eq!(merge.least_inputs(1)?, [[4, 4], [2, 2]]);
/// assert_eq!(merge.receptive_fields(&inputs, [5..6, 0..1])?, [[5..9, 0..4], [2..4, 0..2]]);
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FlatMerge {
    /// One for each input. The first sets the grid.
    pub windows: Vec<Window>,
    /// For the other inputs.
    pub policy: MergePolicy,
}

impl FlatMerge {
    /// A merge of as many inputs as there are `windows`, with the default policy.
    pub fn new(windows: impl IntoIterator<Item: Into<Window>>) -> Self {
        FlatMerge { windows: windows.into_iter().map(Into::into).collect(), policy: MergePolicy::default() }
    }

    /// The same merge with another policy.
    pub fn policy(self, policy: MergePolicy) -> Self {
        FlatMerge { policy, ..self }
    }

    /// The shape of the result for inputs of these shapes, `[C, H, W]`.
    #[track_caller]
    pub fn output_shape(&self, inputs: &[[usize; 3]]) -> Result<[usize; 3]> {
        at_caller("FlatMerge", self.plan(inputs).map(|(shape, _)| shape))
    }

    /// For each input, the least height and width at which it offers this grid by itself.
    #[track_caller]
    pub fn least_inputs(&self, grid: impl Sides) -> Result<Vec<[usize; 2]>> {
        let (grid, mut sizes) = (grid.sides(), Vec::new());
        for window in &self.windows {
            sizes.push(window.least_input(grid)?);
        }
        Ok(sizes)
    }

    /// For each input, the smallest part of it that holds every cell which `region` of the result depends on.
    #[track_caller]
    pub fn receptive_fields(&self, inputs: &[[usize; 3]], region: Region) -> Result<Vec<Region>> {
        let fields = |(_, slides): (_, Vec<_>)| slides.iter().map(|slides| field(slides, &region)).collect();
        at_caller("FlatMerge", self.plan(inputs).and_then(fields))
    }

    /// The shape of the result, and the windows that are taken from each input.
    fn plan(&self, inputs: &[[usize; 3]]) -> Result<([usize; 3], Vec<[Slide; 2]>), Fault> {
        require!(!inputs.is_empty(), Argument, "there is nothing to merge, so the result has no shape");
        require!(
            inputs.len() == self.windows.len(),
            Argument,
            "there are {} windows for {} inputs",
            self.windows.len(),
            inputs.len()
        );
        let grid = self.windows[0].slides([inputs[0][1], inputs[0][2]])?.map(|slide| slide.count);
        let (mut shape, mut taken) = ([0, grid[0], grid[1]], Vec::new());
        for (index, (window, &[channels, height, width])) in self.windows.iter().zip(inputs).enumerate() {
            let mut slides = window.offered([height, width])?;
            let offered = [0, 1].map(|axis| std::mem::replace(&mut slides[axis].count, grid[axis]));
            let accepted = match self.policy {
                MergePolicy::AtLeast => offered[0] >= grid[0] && offered[1] >= grid[1],
                MergePolicy::Exact => offered == grid,
                MergePolicy::Pad => true,
            };
            require!(
                accepted,
                Shape,
                "input {index} offers {offered:?} windows but input 0 has {grid:?}, and the policy is {:?}",
                self.policy
            );
            shape[0] = features(channels, &slides).saturating_add(shape[0]);
            taken.push(slides);
        }
        checked_layout(&shape)?;
        Ok((shape, taken))
    }
}

impl Graph {
    /// FlatMerge: at each place of a grid, one window from each input, flattened and joined.
    ///
    /// The inputs are `[Cₘ, Hₘ, Wₘ]`, or batches of one size. The result is `[Σ Cₘ·khₘ·kwₘ, nh, nw]`, with its
    /// features in the order of input, channel, row and column.
    #[track_caller]
    pub fn flat_merge<'g>(&'g self, merge: &FlatMerge, inputs: impl IntoIterator<Item = Var<'g>>) -> Var<'g> {
        let mut inputs: SmallVec<Var, 4> = inputs.into_iter().collect();
        for input in &mut inputs {
            *input = input.contiguous();
        }
        self.record(merge, &inputs, &[])
    }
}

impl Op for FlatMerge {
    fn name(&self) -> &'static str {
        "FlatMerge"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let inputs =
            operands.iter().map(|tensor| Images::of(&tensor.layout, 2)).collect::<Result<Vec<_>, _>>()?;
        let shapes: Vec<_> = inputs.iter().map(|x| [x.channels(), x.size()[0], x.size()[1]]).collect();
        let (shape, slides) = self.plan(&shapes)?;
        let batch = &inputs[0].batch;
        require!(
            inputs.iter().all(|x| x.batch.shape() == batch.shape()),
            Shape,
            "the inputs have different numbers of images"
        );
        let result = checked_layout(&[batch.shape(), &shape].concat())?;
        let mut first = 0;
        let make_region = |(x, slides): (&Images, [Slide; 2])| {
            let own = features(x.channels(), &slides);
            first += own;
            PatchRegion::new((batch.size(), x.channels()), slides, (first - own, shape[0]))
        };
        Ok(LoweredOp::copied(
            result,
            Primitive::Unfold { regions: inputs.iter().zip(slides).map(make_region).collect(), padding: 0.0 },
        ))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (gradient, mut first) = (vjp.gradient, 0);
        let shapes: Vec<_> =
            vjp.operands.iter().map(|input| *input.extents().last_chunk().expect("it is an image")).collect();
        let (([_, down, along], slides), axis) =
            (self.plan(&shapes).expect("it was checked"), gradient.extents().len() - 3);
        for (index, (slides, [channels, ..])) in slides.iter().zip(shapes).enumerate() {
            let own = features(channels, slides);
            vjp.accumulate(index, || {
                let patches = gradient
                    .narrow(axis, first, own)
                    .reshape(&[&gradient.extents()[..axis], &[own, down * along]].concat());
                patches.fold(slides.each_ref().map(|slide| slide.len), Window::exactly(slides))
            });
            first += own;
        }
    }
}

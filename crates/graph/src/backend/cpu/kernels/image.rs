//! The kernels of unfolding, folding, max pooling and resampling.

use std::cell::OnceCell;

use lockgrad_kernels::image::{MaxPool, Patches, Resampling, Slide};
use lockgrad_kernels::{Layout, Real, Rows, RowsMut, room};

use crate::backend::cpu::kernel::get_lists;
use crate::backend::cpu::{Backward, Forward, Kernel, KernelContext};
use crate::ir::{Images, PatchRegion, Resample};

/// Copies between images and their patches. As a [`Kernel`], it folds.
pub(super) struct PatchKernel {
    patches: Patches,
    region: PatchRegion,
}

impl PatchKernel {
    pub fn new(region: &PatchRegion) -> Self {
        PatchKernel { patches: Patches { slides: region.slides.clone() }, region: region.clone() }
    }

    fn gather_patches<T: Real>(
        &self,
        images: Rows<T>,
        padding: f64,
        patches: RowsMut<T>,
        context: &mut KernelContext,
    ) {
        let ([plane_list, patch_list], region) = (get_lists(&mut context.lists), &self.region);
        let (planes, patches) = (
            images.split(&region.planes, plane_list),
            patches.skip(region.offset).split(&region.patches, patch_list),
        );
        self.patches.gather(context.isa, &mut context.crew, planes, T::of(padding), patches);
    }

    fn scatter_patches<T: Real>(&self, patches: Rows<T>, images: RowsMut<T>, context: &mut KernelContext) {
        let ([plane_list, patch_list], region) = (get_lists(&mut context.lists), &self.region);
        let (planes, patches) = (
            images.split(&region.planes, plane_list),
            patches.skip(region.offset).split(&region.patches, patch_list),
        );
        self.patches.scatter(context.isa, &mut context.crew, patches, planes);
    }
}

impl Kernel for PatchKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        self.scatter_patches(batch.operand(0), batch.output(), context);
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        if let Some(target) = batch.target(0) {
            self.gather_patches(batch.gradient(), 0.0, target, context);
        }
    }
}

pub(super) struct UnfoldKernel {
    /// One for each operand.
    pub regions: Vec<PatchKernel>,
    pub padding: f64,
}

impl Kernel for UnfoldKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        for (operand, region) in self.regions.iter().enumerate() {
            region.gather_patches(batch.operand(operand), self.padding, batch.output(), context);
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        for (operand, region) in self.regions.iter().enumerate() {
            if let Some(target) = batch.target(operand) {
                region.scatter_patches(batch.gradient(), target, context);
            }
        }
    }
}

/// After its result of `size` elements, each node saves the index of each maximum.
pub(super) struct MaxPoolKernel {
    pool: MaxPool,
    /// The offsets of the images in the operand and in the result.
    images: [Layout; 2],
    size: usize,
}

impl MaxPoolKernel {
    pub fn new(slides: &[Slide; 2], spatial: usize, layouts: [&Layout; 2]) -> Self {
        let [x, y] =
            layouts.map(|layout| Images::of(layout, spatial).expect("ranks are checked while recording"));
        let pool = MaxPool { slides: slides.clone(), channels: x.channels() };
        MaxPoolKernel { pool, images: [x.batch, y.batch], size: layouts[1].size() }
    }
}

impl Kernel for MaxPoolKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let [x_list, y_list] = get_lists(&mut context.lists);
        let (x, y) =
            (batch.operand(0).split(&self.images[0], x_list), batch.output().split(&self.images[1], y_list));
        // A batch-invariant node outlasts a change of mode.
        let saves_indices = !context.is_inference || batch.signature.is_shared;
        let forward = if saves_indices { MaxPool::forward::<T, true> } else { MaxPool::forward::<T, false> };
        forward(&self.pool, context.isa, &mut context.crew, x, [y, y.skip(self.size)]);
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let (Some(dx), [x_list, y_list, index_list]) = (batch.target(0), get_lists(&mut context.lists))
        else {
            return;
        };
        let dy = batch.gradient().split(&self.images[1], y_list);
        let indices = batch.output().skip(self.size).split(&self.images[1], index_list);
        self.pool.backward(context.isa, &mut context.crew, [dy, indices], dx.split(&self.images[0], x_list));
    }
}

pub(super) struct ResampleKernel {
    resample: Resample,
    /// The forward and the backward map. They are as long as the result's axis, so they are built after that is
    /// allocated.
    maps: OnceCell<[Resampling; 2]>,
}

impl ResampleKernel {
    pub fn new(resample: &Resample) -> Self {
        ResampleKernel { resample: resample.clone(), maps: OnceCell::new() }
    }

    fn get_maps(&self) -> &[Resampling; 2] {
        let Resample { ref map, input_len, term_count, is_adjoint, .. } = self.resample;
        self.maps.get_or_init(|| {
            room::need::<[usize; 32]>(term_count);
            let list_entries = |index| {
                map.list_terms(index, input_len)
                    .into_iter()
                    .map(move |(source, weight)| (index, source, weight))
            };
            let map = Resampling::new((input_len, map.len()), (0..map.len()).flat_map(list_entries));
            let adjoint = map.adjoint();
            if is_adjoint { [adjoint, map] } else { [map, adjoint] }
        })
    }

    fn apply_adjoint<T: Real>(&self, adjoint: &Resampling, batch: &Backward<T>, context: &mut KernelContext) {
        let (Some(dx), [x_list, y_list]) = (batch.target(0), get_lists(&mut context.lists)) else { return };
        let Resample { width, slabs: [x_slabs, y_slabs], .. } = &self.resample;
        let (dy, dx) = (batch.gradient().split(y_slabs, y_list), dx.split(x_slabs, x_list));
        adjoint.run(context.isa, &mut context.crew, *width, dy, dx);
    }
}

impl Kernel for ResampleKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let ([x_list, y_list], Resample { width, slabs: [x_slabs, y_slabs], .. }) =
            (get_lists(&mut context.lists), &self.resample);
        let (x, y) = (batch.operand(0).split(x_slabs, x_list), batch.output().split(y_slabs, y_list));
        self.get_maps()[0].run(context.isa, &mut context.crew, *width, x, y);
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.apply_adjoint(&self.get_maps()[1], batch, context);
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.apply_adjoint(&self.get_maps()[1].squared(), batch, context);
    }
}

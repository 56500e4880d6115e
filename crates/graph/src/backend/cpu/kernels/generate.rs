//! Kernels without operands.

use lockgrad_kernels::{Layout, Real, lane};

use crate::backend::cpu::{Forward, Kernel, KernelContext};

pub(super) struct FillKernel {
    pub value: f64,
}

impl Kernel for FillKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, _: &mut KernelContext) {
        for node in 0..batch.node_count() {
            batch.output().row(node, batch.signature.size).fill(T::of(self.value));
        }
    }
}

pub(super) struct DropoutKernel {
    /// The row-major index of each element of the mask, in memory order.
    indices: Layout,
    rate: f64,
}

impl DropoutKernel {
    pub fn new(mask: &Layout, rate: f64) -> Self {
        let mut indices = [Layout::contiguous(mask.shape()).permuted(&mask.order())];
        Layout::coalesce(&mut indices);
        let [indices] = indices;
        DropoutKernel { indices, rate }
    }
}

impl Kernel for DropoutKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        for (node, key) in batch.immediates().chunks(2).enumerate() {
            let key = context.mask_stream.mix_key(key[0] as u64 | (key[1] as u64) << 32);
            let mask = batch.output().row(node, self.indices.size());
            lane::dropout_mask(context.isa, key, self.rate, &self.indices, mask);
        }
    }
}

//! The kernel of layer norm and RMS norm.

use lockgrad_kernels::{Isa, Real, Standardize};

use crate::backend::cpu::{Backward, Forward, Kernel, KernelContext};

pub(super) struct LayerNormKernel(Standardize);

impl LayerNormKernel {
    pub fn new(len: usize, is_centered: bool, eps: f64) -> Self {
        LayerNormKernel(Standardize { len, centres: is_centered, eps })
    }

    fn write_gradients<T: Real, const SQUARED: bool>(&self, batch: &Backward<T>, isa: Isa) {
        // The rows of a node share their weight and their bias.
        let [weight, bias] =
            [1, 2].map(|operand| batch.target(operand).map(|target| target.for_adding(self.0.len)));
        let inputs = [batch.operand(0), batch.operand(1), batch.gradient()];
        self.0.backward::<T, SQUARED>(isa, inputs, [batch.target(0), weight, bias]);
    }
}

impl Kernel for LayerNormKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        self.0.forward(context.isa, [0, 1, 2].map(|operand| batch.operand(operand)), batch.output());
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.write_gradients::<T, false>(batch, context.isa);
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.write_gradients::<T, true>(batch, context.isa);
    }
}

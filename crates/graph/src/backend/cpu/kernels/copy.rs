//! Kernels that copy and add elements.

use lockgrad_kernels::{Layout, Real, Room, Rows, RowsMut, Sink, Source, Transfer, Write, lane};

use crate::backend::cpu::{Backward, Forward, Kernel, KernelContext};
use crate::ir::{CopyPlan, CopyRegion};

pub(super) struct CopyKernel {
    regions: Vec<CopyRegion>,
    /// For each pair of layouts, the forward copy and its adjoint.
    transfers: Vec<[Transfer; 2]>,
    /// `None` if the regions overwrite every element.
    background: Option<f64>,
    write: Write,
}

impl CopyKernel {
    pub fn new(plan: &CopyPlan) -> Self {
        let make_transfers = |[source, target]: &[Layout; 2]| {
            [Transfer::new(source, target, plan.scale), Transfer::new(target, source, plan.scale)]
        };
        CopyKernel {
            regions: plan.regions.clone(),
            transfers: plan.layouts.iter().map(make_transfers).collect(),
            background: plan.needs_background().then_some(plan.background),
            write: plan.write,
        }
    }

    fn run_adjoints<T: Real>(&self, batch: &Backward<T>, run: impl Fn(&Transfer, Rows<T>, RowsMut<T>)) {
        for (operand, region) in self.regions.iter().enumerate() {
            if let Some(target) = batch.target(operand) {
                let target = region.partial_size.map_or(target, |size| target.for_adding(size));
                run(&self.transfers[region.layout_index][1], batch.gradient().skip(region.offset), target);
            }
        }
    }
}

impl Kernel for CopyKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        if let Some(background) = self.background {
            (0..batch.node_count())
                .for_each(|node| batch.output().row(node, batch.signature.size).fill(T::of(background)));
        }
        for (operand, region) in self.regions.iter().enumerate() {
            let target = RowsMut { write: self.write, ..batch.output().skip(region.offset) };
            self.transfers[region.layout_index][0].run(context.isa, batch.operand(operand), target);
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.run_adjoints(batch, |adjoint, gradient, target| adjoint.run(context.isa, gradient, target));
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.run_adjoints(batch, |adjoint, curvature, target| {
            adjoint.squared().run(context.isa, curvature, target)
        });
    }
}

/// A [`CopyKernel`] that sums, and repeats the sums in which a partial sum may have overflowed.
pub(super) struct SumKernel {
    copy: CopyKernel,
    /// The offset of each term in the operand, and in the output.
    layouts: [Layout; 2],
    scale: f64,
}

impl SumKernel {
    pub fn new(plan: &CopyPlan) -> Self {
        SumKernel { copy: CopyKernel::new(plan), layouts: plan.layouts[0].clone(), scale: plan.scale }
    }

    #[cold]
    fn recompute_non_finite<T: Real>(&self, x: Source<T>, output: Sink<T>, output_len: usize) {
        /// No sum of `MAX_ELEMENTS` finite terms overflows after division by this.
        const DIVISOR: f64 = crate::MAX_ELEMENTS as f64;
        let mut sums = Vec::new();
        sums.set_length(output_len, 0.0);
        for (from, to) in self.layouts[0].offsets().zip(self.layouts[1].offsets()) {
            sums[to] += x.get(from).wide() / DIVISOR;
        }
        for (index, sum) in sums.into_iter().enumerate() {
            if !output.source().get(index).wide().is_finite() {
                output.put(index, T::of(sum * self.scale * DIVISOR), Write::Overwrite);
            }
        }
    }
}

impl Kernel for SumKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        self.copy.forward(batch, context);
        let len = batch.signature.size;
        for node in 0..batch.node_count() {
            let output = batch.output().row(node, len);
            let checksum =
                if len == 1 { output.source().get(0) } else { lane::sum(context.isa, output.source()) };
            if !checksum.wide().is_finite() {
                self.recompute_non_finite(batch.operand(0).row(node, self.layouts[0].span()), output, len);
            }
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.copy.backward(batch, context);
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.copy.curvature(batch, context);
    }
}

pub(super) struct ReverseKernel {
    pub len: usize,
}

impl Kernel for ReverseKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        lane::reverse_rows(context.isa, batch.operand(0), self.len, batch.output());
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        if let Some(target) = batch.target(0) {
            lane::reverse_rows(context.isa, batch.gradient(), self.len, target);
        }
    }
}

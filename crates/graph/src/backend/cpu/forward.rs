//! Execution of the forward commands.

use lockgrad_kernels::pointwise::{Series, ShortRunner};
use lockgrad_kernels::{Real, Write};

use super::hooks::{HookRunner, poison_released};
use super::kernel::Passes;
use super::{AnyKernel, BoundKernels, Forward, KernelContext, Program, list_sources};
use crate::backend::{Execution, Failure};

pub(super) struct ForwardPass<'a, 'e> {
    pub program: Program<'a>,
    pub execution: &'a mut Execution<'e>,
    pub context: &'a mut KernelContext,
    pub failure: &'a mut Option<Failure>,
}

impl<T: Real> Series<T> for ForwardPass<'_, '_>
where
    for<'k> dyn AnyKernel + 'k: Passes<T>,
{
    #[inline(always)]
    fn drive(self, runner: &mut impl ShortRunner<T>) {
        let ForwardPass { program, execution, context, failure } = self;
        let arena = execution.arena.as_sink::<T>();
        let sources = &list_sources(arena.source(), execution.parameters)[..];
        let (mut bound_kernels, mut hooks) =
            (BoundKernels::new(program.plan), HookRunner::new(execution.hooks));
        for (index, batch) in program.plan.forward.iter().enumerate() {
            let bound = bound_kernels.get(program, batch, |kernel, group| {
                kernel.bind_forward(&program.make_view(group, sources, arena))
            });
            if let Some(bound) = bound {
                runner.run(bound, batch.start as usize, |_| Write::Overwrite);
            } else {
                run_kernel(
                    program.get_kernel(*batch).as_dyn(),
                    &program.make_view(*batch, sources, arena),
                    context,
                );
                if let Some(fault) = context.fault.take() {
                    return *failure = Some(Failure { batch: *batch, fault });
                }
            }
            if hooks.is_enabled {
                hooks.record_event(program, *batch, true);
            }
            poison_released(program.plan, index + 1, arena);
        }
    }
}

#[inline(always)]
fn run_kernel<T: Real>(kernel: &(impl Passes<T> + ?Sized), batch: &Forward<T>, context: &mut KernelContext) {
    // An empty result has nothing to compute.
    if batch.signature.size > 0 {
        kernel.run_forward(batch, context);
    }
}

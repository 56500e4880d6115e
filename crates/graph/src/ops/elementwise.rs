//! The two ops that apply an elementwise function: a built-in one, and one that was traced at run time.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::ir::{Function, LoweredOp, TensorType, VjpFunction};
use crate::op::{Op, VjpContext};
use crate::{Expr, Fault, Var};

/// A built-in elementwise op. Each is a `static`, and is identified by its address.
pub(crate) struct Builtin<const N: usize> {
    pub name: &'static str,
    pub broadcasts: bool,
    pub value: for<'e> fn([Expr<'e>; N]) -> Expr<'e>,
    /// Takes the arguments and the value.
    pub derivatives: for<'e> fn([Expr<'e>; N], Expr<'e>) -> [Expr<'e>; N],
}

impl<const N: usize> Builtin<N> {
    #[track_caller]
    pub fn record<'g>(&'static self, operands: [Var<'g>; N]) -> Var<'g> {
        operands[0].graph.record(&self, &operands, &[])
    }
}

impl<const N: usize> PartialEq for Builtin<N> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl<const N: usize> Eq for Builtin<N> {}

impl<const N: usize> Hash for Builtin<N> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        std::ptr::hash(self, hasher);
    }
}

impl<const N: usize> Op for &'static Builtin<N> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        Arc::new(Function::with_derivatives(self.value, self.derivatives)).lower(operands, self.broadcasts)
    }
}

/// An op whose function was traced at run time. Only clones are equal. The op table keeps a clone, so no other function
/// can get the same address.
#[derive(Clone)]
pub(crate) struct Traced {
    pub name: &'static str,
    pub function: Arc<Function>,
    pub is_custom: bool,
}

impl PartialEq for Traced {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.function, &other.function)
    }
}

impl Eq for Traced {}

impl Hash for Traced {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.function).hash(hasher);
    }
}

impl Op for Traced {
    fn name(&self) -> &'static str {
        self.name
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        self.function.clone().lower(operands, true)
    }

    fn is_custom(&self) -> bool {
        self.is_custom
    }
}

/// Records the gradient of each argument of a node that applies `function`.
pub(crate) fn record_elementwise_vjp(function: &Function, vjp: &mut VjpContext) {
    let available: SmallVec<Var, 8> =
        vjp.operands.iter().copied().chain([vjp.output, vjp.gradient]).collect();
    for (index, vjp_function) in function.get_vjp_functions().iter().enumerate() {
        let (gradient, shape) = (vjp.gradient, available[index].extents());
        match vjp_function {
            VjpFunction::Zero => {}
            VjpFunction::Identity => vjp.accumulate(index, || gradient.sum_to(&shape)),
            VjpFunction::General(function, inputs) => vjp.accumulate(index, || {
                let op = Traced { name: "slope", function: function.clone(), is_custom: false };
                let operands: SmallVec<Var, 8> = inputs.iter().map(|&input| available[input]).collect();
                gradient.graph.record(&op, &operands, &[]).sum_to(&shape)
            }),
        }
    }
}

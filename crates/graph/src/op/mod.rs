//! The trait that each op implements.

mod table;
mod vjp;

use std::any::{Any, TypeId};
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::fast::{FixedState, FoldHasher};
pub(crate) use table::OpTable;
pub(crate) use vjp::{PendingGradient, PendingGradients, VjpContext};

use crate::Fault;
use crate::backend::cpu::AnyKernel;
use crate::engine::HostHandle;
use crate::ir::{LoweredOp, TensorType};

/// An op with its attributes. Nodes are batched if their ops are equal and their operands have equal types.
///
/// Derive `Eq` and `Hash`, so that no attribute can be forgotten. A number that differs from node to node, such as a
/// label or an index, is not an attribute but an *immediate* of the node.
pub(crate) trait Op: Clone + Eq + Hash + Send + Sync + 'static {
    /// Whether it maps each vector along the last axis of its first operand to a row of its result, and has no
    /// immediates. Its kernel then sees only vectors, and nodes with any number of rows run as one batch.
    const IS_ROW_WISE: bool = false;

    /// The name in errors and listings.
    fn name(&self) -> &'static str;

    /// Checks the operands, and returns the primitive or the view. It is called once per signature, not per node.
    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault>;

    /// Checks the immediates of one node against its first operand, which `lower` has accepted.
    fn check_immediates(&self, _operand: &TensorType, _immediates: &[usize]) -> Result<(), Fault> {
        Ok(())
    }

    /// Records the gradients of a node's operands as nodes. It is not called for a pointwise op or a copy.
    fn record_vjp(&self, vjp: &mut VjpContext) {
        vjp.record_error(Fault::MissingPass("gradient as a node"));
    }

    /// Returns the kernel of an op that lowers to [`Primitive::Host`](crate::ir::Primitive::Host).
    fn build_host_kernel(&self, _operands: &[&TensorType], _host: &HostHandle) -> Box<dyn AnyKernel> {
        unreachable!("{} is not a host call", self.name())
    }

    /// Whether the forward pass always gives the same value, which a recomputed block relies on.
    fn is_deterministic(&self) -> bool {
        true
    }

    /// Whether a user wrote its derivative, which makes a gradient check test it first.
    fn is_custom(&self) -> bool {
        false
    }
}

/// A type-erased [`Op`].
pub(crate) trait AnyOp: Any + Send + Sync {
    /// Returns a hasher that has consumed the op.
    fn make_hasher(&self) -> FoldHasher<'static>;
    fn equals(&self, other: &dyn AnyOp) -> bool;
    fn to_shared(&self) -> Arc<dyn AnyOp>;

    fn get_name(&self) -> &'static str;
    fn is_row_wise(&self) -> bool;
    fn lower_erased(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault>;
    fn record_vjp(&self, vjp: &mut VjpContext);
    fn build_host_kernel(&self, operands: &[&TensorType], host: &HostHandle) -> Box<dyn AnyKernel>;
    fn is_deterministic(&self) -> bool;
    fn is_custom(&self) -> bool;
}

impl<O: Op> AnyOp for O {
    #[inline(always)]
    fn make_hasher(&self) -> FoldHasher<'static> {
        let mut hasher = FixedState::default().build_hasher();
        (TypeId::of::<O>(), self).hash(&mut hasher);
        hasher
    }

    #[inline(always)]
    fn equals(&self, other: &dyn AnyOp) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }

    fn to_shared(&self) -> Arc<dyn AnyOp> {
        Arc::new(self.clone())
    }

    fn get_name(&self) -> &'static str {
        self.name()
    }

    fn is_row_wise(&self) -> bool {
        O::IS_ROW_WISE
    }

    fn lower_erased(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        self.lower(operands)
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        Op::record_vjp(self, vjp);
    }

    fn build_host_kernel(&self, operands: &[&TensorType], host: &HostHandle) -> Box<dyn AnyKernel> {
        Op::build_host_kernel(self, operands, host)
    }

    fn is_deterministic(&self) -> bool {
        Op::is_deterministic(self)
    }

    fn is_custom(&self) -> bool {
        Op::is_custom(self)
    }
}

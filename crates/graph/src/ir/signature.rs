//! Interned tensor types and op signatures. They outlive a tape, so a warm step lowers no op and compiles no kernel.

use std::cell::OnceCell;
use std::sync::Arc;

use foldhash::HashMap;
use lockgrad_kernels::Layout;

use super::tensor::BatchInvariant;
use super::{ARENA, BackwardReads, Function, GradientAccess, Primitive, TensorType, TensorTypeId};

pub(crate) type SignatureId = u32;

/// The maximum number of ops between a parameter and a value that still counts as batch-invariant. Without a limit,
/// each step of a recurrence that has no input would have a signature of its own.
const MAX_DEPTH_FROM_PARAMETER: u8 = 8;

/// Where the value of a node comes from.
pub(crate) enum ValueSource {
    /// It was stored in the arena while recording, at the offset in the node's immediate.
    Stored,
    /// It is the snapshot of the parameter in this slot.
    Parameter(usize),
    /// There is none: the node is an argument of a traced block, or the result of a failed op.
    Placeholder,
    /// It is part of the operand, at an offset of `step` times the node's immediate. A `whole` view contains each
    /// element exactly once.
    View {
        step: usize,
        whole: bool,
    },
    /// It is the operand, but passes no gradient.
    Detach,
    Computed(Box<Primitive>),
}

/// The variant of a [`ValueSource`], which each node stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodeClass {
    Leaf,
    View,
    Detach,
    Computed,
}

/// What fusion, tracing and error reports need to know about an op.
#[derive(Clone)]
pub(crate) enum OpProperty {
    None,
    /// It applies this function to each element, so it can be fused.
    Pointwise(Arc<Function>),
    /// It is the fusion of these ops.
    Fused(Arc<Expansion>),
    /// Every element has this value, which a fused program inlines.
    Constant(f64),
    /// Its immediates are a random key, which each call of a block draws again.
    Random,
    /// It only changes the layout of its operand, so an error names the operand instead.
    Copy,
}

/// One node of a trace. Its operands are indices into the arguments, followed by the earlier entries.
pub(crate) struct TraceEntry {
    pub signature: SignatureId,
    pub operands: Vec<usize>,
    pub immediates: Vec<usize>,
    /// The elements of a constant, which each call stores again.
    pub literal: Vec<f64>,
}

/// The single ops of a fused node, which higher derivatives differentiate.
pub(crate) struct Expansion {
    pub entries: Vec<TraceEntry>,
    pub results: Vec<usize>,
}

/// The result of lowering an op for operands of given types.
pub(crate) struct LoweredOp {
    pub layout: Layout,
    pub value_source: ValueSource,
    pub property: OpProperty,
    /// The number of immediates of each node.
    pub immediates: usize,
    /// The number of elements after the result that the forward pass saves for the backward pass.
    pub saved: usize,
    /// Whether a leaf needs a gradient. Other nodes inherit that from their operands.
    pub trainable: bool,
    /// Whether equal nodes may be merged, and a node may be recomputed. A user's node may draw random numbers, or clip
    /// each gradient.
    pub is_pure: bool,
    /// Whether a curvature pass from a loss starts at these nodes.
    pub is_loss: bool,
    /// For the profile: the floating-point operations of one node's forward pass, and the elements that it only copies.
    pub flops: usize,
    pub copied: usize,
}

impl LoweredOp {
    pub fn new(layout: Layout, value_source: ValueSource) -> Self {
        // Equal tensors must have equal types, whatever the strides of their axes of extent 1.
        let layout = if layout.is_contiguous() { Layout::contiguous(layout.shape()) } else { layout };
        LoweredOp {
            layout,
            value_source,
            property: OpProperty::None,
            immediates: 0,
            saved: 0,
            trainable: false,
            is_pure: true,
            is_loss: false,
            flops: 0,
            copied: 0,
        }
    }

    /// A result that `primitive` computes.
    pub fn computed(layout: Layout, primitive: Primitive) -> Self {
        LoweredOp::new(layout, ValueSource::Computed(Box::new(primitive)))
    }

    /// A result of which each element is a sum of `term_count` products.
    pub fn products(layout: Layout, term_count: usize, primitive: Primitive) -> Self {
        let flops = (2 * layout.size()).saturating_mul(term_count);
        LoweredOp { flops, ..LoweredOp::computed(layout, primitive) }
    }

    /// A result that `primitive` only copies.
    pub fn copied(layout: Layout, primitive: Primitive) -> Self {
        LoweredOp { copied: layout.size(), ..LoweredOp::computed(layout, primitive) }
    }
}

/// One operand of a signature.
#[derive(Clone, Copy)]
pub(crate) struct OperandSlot {
    pub type_id: TensorTypeId,
    pub buffer: usize,
    /// How its gradient is written, if it needs one.
    pub access: Option<GradientAccess>,
}

/// An op applied to operands of given types. Nodes with one signature can run as one batch.
pub(crate) struct Signature {
    pub name: &'static str,
    /// The signature under which its nodes are scheduled and executed: itself or, for a multi-row node, that of one
    /// row.
    pub row_signature: SignatureId,
    /// The offsets of those rows in the first operand.
    pub rows: Layout,
    pub slots: Box<[OperandSlot]>,
    pub type_id: TensorTypeId,
    pub value_source: ValueSource,
    pub class: NodeClass,
    pub property: OpProperty,
    /// The number of immediates of each node.
    pub immediates: usize,
    /// The number of elements of each node in the arena, including the `saved` ones at the end.
    pub size: usize,
    pub saved: usize,
    /// The number of elements of each node's gradient.
    pub gradient_size: usize,
    pub needs_gradient: bool,
    pub is_shared: bool,
    pub is_pure: bool,
    /// Whether common subexpression elimination applies. Shared nodes are merged by their signature instead.
    pub is_cse_candidate: bool,
    pub is_loss: bool,
    pub flops: usize,
    pub copied: usize,
    /// Whether it multiplies by a shared weight, which is where batching gains most.
    pub has_weight: bool,
    /// Whether it has no weight and an operand that is not shared, which it may unlock for a signature with a weight.
    pub is_high_priority: bool,
    backward_reads: OnceCell<BackwardReads>,
}

impl Signature {
    #[inline(always)]
    pub fn has_operand_types(&self, operands: impl ExactSizeIterator<Item = TensorTypeId>) -> bool {
        self.slots.len() == operands.len()
            && self.slots.iter().zip(operands).all(|(slot, type_id)| slot.type_id == type_id)
    }

    /// Returns the primitive of a computed signature.
    pub fn get_primitive(&self) -> &Primitive {
        let ValueSource::Computed(primitive) = &self.value_source else {
            unreachable!("{} is not computed", self.name)
        };
        primitive
    }

    /// Returns the values that the gradient of a computed signature depends on.
    #[inline]
    pub fn get_backward_reads(&self) -> &BackwardReads {
        self.backward_reads.get_or_init(|| {
            let needs_gradient = Vec::from_iter(self.slots.iter().map(|slot| slot.access.is_some()));
            self.get_primitive().find_backward_reads(&needs_gradient)
        })
    }
}

#[derive(Default)]
pub(crate) struct SignatureTable {
    types: Vec<TensorType>,
    type_ids: HashMap<TensorType, TensorTypeId>,
    signatures: Vec<Signature>,
    estimated_bytes: usize,
    /// The largest [`Signature::size`] of those that are not batch-invariant.
    pub max_size: usize,
}

impl SignatureTable {
    #[inline]
    pub fn get(&self, id: SignatureId) -> &Signature {
        &self.signatures[id as usize]
    }

    #[inline]
    pub fn get_type(&self, id: TensorTypeId) -> &TensorType {
        &self.types[id as usize]
    }

    pub fn get_operand_types(&self, signature: &Signature) -> Vec<&TensorType> {
        signature.slots.iter().map(|slot| self.get_type(slot.type_id)).collect()
    }

    pub fn len(&self) -> usize {
        self.signatures.len()
    }

    /// Returns the approximate memory of the signatures, with their ops and kernels.
    pub fn estimate_bytes(&self) -> usize {
        self.estimated_bytes
    }

    pub fn intern_type(&mut self, tensor: TensorType) -> TensorTypeId {
        *self.type_ids.entry(tensor).or_insert_with_key(|tensor| {
            self.types.push(tensor.clone());
            self.types.len() as TensorTypeId - 1
        })
    }

    /// Declares that the nodes of signature `id` consist of `rows`, each of which runs as `row_signature`.
    pub fn set_rows(&mut self, id: SignatureId, row_signature: SignatureId, rows: Layout) {
        let signature = &mut self.signatures[id as usize];
        (signature.row_signature, signature.rows) = (row_signature, rows);
    }

    /// Appends a signature. The caller keeps its ID, and does not add an equal one again.
    pub fn add(&mut self, name: &'static str, lowered: LoweredOp, operands: &[TensorTypeId]) -> SignatureId {
        let LoweredOp {
            layout,
            value_source,
            property,
            immediates,
            saved,
            trainable,
            is_pure,
            is_loss,
            flops,
            copied,
        } = lowered;
        let id = self.signatures.len() as SignatureId;
        let types: Vec<&TensorType> = operands.iter().map(|&type_id| self.get_type(type_id)).collect();
        let (class, buffer, primitive) = match &value_source {
            ValueSource::Stored | ValueSource::Placeholder => (NodeClass::Leaf, ARENA, None),
            ValueSource::Parameter(slot) => (NodeClass::Leaf, slot + 1, None),
            ValueSource::View { .. } => (NodeClass::View, types[0].buffer, None),
            ValueSource::Detach => (NodeClass::Detach, types[0].buffer, None),
            ValueSource::Computed(primitive) => (NodeClass::Computed, ARENA, Some(&**primitive)),
        };
        let needs_gradient =
            trainable || (class != NodeClass::Detach && types.iter().any(|tensor| tensor.needs_gradient));
        // The immediate of a view of a shared value is part of its op. Any other immediate differs between nodes.
        let can_be_shared = is_pure
            && (immediates == 0 || class == NodeClass::View)
            && !matches!(value_source, ValueSource::Placeholder);
        let shared = types
            .iter()
            .try_fold(0, |depth, tensor| {
                Some(tensor.shared?.depth_from_parameter.saturating_add(1).max(depth))
            })
            .filter(|&depth| can_be_shared && depth <= MAX_DEPTH_FROM_PARAMETER)
            .map(|depth_from_parameter| BatchInvariant { origin: id, depth_from_parameter });

        let get_access = |index| {
            primitive.map_or(GradientAccess::Dense, |primitive| primitive.get_gradient_access(&types, index))
        };
        let make_slot = |index: usize| OperandSlot {
            type_id: operands[index],
            buffer: types[index].buffer,
            access: types[index].needs_gradient.then(|| get_access(index)),
        };
        let slots = (0..operands.len()).map(make_slot).collect();
        let has_weight = (0..operands.len()).any(|index| get_access(index) == GradientAccess::Deferred);
        let is_high_priority = !has_weight && types.iter().any(|tensor| tensor.shared.is_none());

        let size = layout.size() + saved;
        // A view of what a user's node saved may receive a gradient too.
        let gradient_size = if matches!(primitive, Some(Primitive::Host)) { size } else { layout.size() };
        self.estimated_bytes += size_of::<Signature>()
            + 2 * size_of::<TensorType>()
            + operands.len() * size_of::<OperandSlot>()
            + primitive.map_or(0, Primitive::estimate_bytes);
        self.max_size = self.max_size.max(if shared.is_some() { 0 } else { size });
        let contiguous = layout.is_contiguous();
        let type_id = self.intern_type(TensorType { contiguous, layout, buffer, needs_gradient, shared });
        self.signatures.push(Signature {
            name,
            row_signature: id,
            rows: Layout::default(),
            slots,
            type_id,
            value_source,
            class,
            property,
            immediates,
            size,
            saved,
            gradient_size,
            needs_gradient,
            is_shared: shared.is_some(),
            is_pure,
            is_cse_candidate: is_pure && shared.is_none() && !operands.is_empty(),
            is_loss,
            flops,
            copied,
            has_weight,
            is_high_priority,
            backward_reads: OnceCell::new(),
        });
        id
    }
}

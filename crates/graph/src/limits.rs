//! Size limits of tensors and tapes.

/// The maximum number of elements of one tensor.
pub const MAX_ELEMENTS: usize = (usize::MAX >> (usize::BITS * 3 / 8)) + 1;

/// The maximum number of nodes on one tape. Their operands, and their labels and indices, have the same limit.
pub const MAX_NODES: usize = 1 << 30;

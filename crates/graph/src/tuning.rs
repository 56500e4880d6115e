//! Thresholds that affect speed and memory, but no result. Each names the benchmark that chose it.

/// A tape with fewer bytes of values fits in the cache, so it is not worth a liveness analysis (`infer-tagger/1`).
pub(crate) const MIN_LIVENESS_BYTES: usize = 1 << 20;

/// With a smaller mean value, the analysis takes a measurable part of a training step (`tagger/32`).
pub(crate) const MIN_LIVENESS_BYTES_PER_TASK: usize = 4 << 10;

/// A tape with more bytes of values has outgrown the cache (`lenet/64`).
pub(crate) const CACHED_TAPE_BYTES: usize = 4 << 20;

/// The approximate size of the records of one node, in the tape, the schedule and the plan.
pub(crate) const NODE_RECORD_BYTES: usize = 128;

/// The limit of the signature table with its compiled kernels. Above it, the next tape starts with an empty one.
pub(crate) const MAX_SIGNATURE_TABLE_BYTES: usize = 48 << 20;

/// The limit of the cached traces of blocks, with the same effect.
pub(crate) const MAX_TRACE_CACHE_BYTES: usize = 16 << 20;

/// The limit of the packed copies of computed weights that the last tape did not use.
pub(crate) const MAX_IDLE_PACKED_BYTES: usize = 4 << 20;

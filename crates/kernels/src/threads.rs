//! Sharing work among cores.

use std::num::NonZero;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use crate::helpers::Helpers;

/// Streaming fewer elements than this takes less time than handing them to another core.
const LEAST_SHARE: usize = 1 << 15;

/// The calling thread, and some helpers, which start when they are first needed. Clones share the helpers.
#[derive(Clone, Debug)]
pub struct Threads {
    count: usize,
    helpers: Arc<OnceLock<Helpers>>,
}

/// As many threads as this process has cores. All defaults share one set of helpers.
impl Default for Threads {
    fn default() -> Self {
        static ALL: LazyLock<Threads> =
            LazyLock::new(|| Threads::new(std::thread::available_parallelism().map_or(1, NonZero::get)));
        ALL.clone()
    }
}

impl Threads {
    /// `count` threads, the caller among them; 0 means 1. If the system refuses to start the helpers, the
    /// caller does all the work, with the same results.
    pub fn new(count: usize) -> Self {
        Threads { count: count.max(1), helpers: Arc::default() }
    }

    /// How many threads there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// How many of `len` elements each thread should take for a cheap pass over them, in whole cache lines.
    pub fn share_of(&self, len: usize) -> usize {
        len.div_ceil(self.worth_using(len)).max(1).next_multiple_of(16)
    }

    /// How many threads to use for work that takes as long as streaming `len` elements.
    pub(crate) fn worth_using(&self, len: usize) -> usize {
        (len / LEAST_SHARE).clamp(1, self.count)
    }

    /// Calls `work` on every item, each on whichever thread is free. A panic reaches the caller once all
    /// threads have stopped.
    pub fn for_each<I>(&self, items: I, work: impl Fn(I::Item) + Sync)
    where
        I: ExactSizeIterator + Send,
    {
        // One copy of `work` is compiled, not three.
        let work: &(dyn Fn(I::Item) + Sync) = &work;
        if items.len().min(self.count) < 2 {
            return items.for_each(work);
        }
        let items = Mutex::new(items);
        let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
        // The caller always takes the first item, whose memory is then still in its cache next time.
        let (mut first, rest) = (next(), || std::iter::from_fn(next).for_each(work));
        self.helpers.get_or_init(|| Helpers::start(self.count - 1)).offer(&rest, &mut || {
            first.take().into_iter().for_each(work);
            rest();
        });
    }
}

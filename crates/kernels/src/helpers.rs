//! Threads that lend a hand if they are free in time.
//!
//! A general pool makes the caller wait for every task that it has spawned, even one whose work is gone. That costs a
//! wake-up each time, and a whole time slice when another program has the core. Here the caller waits only for helpers
//! that have begun.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::stack::choose_worker_stack_size;

/// How long a thread spins for another before it sleeps. Being woken would cost a good part of this.
const PATIENCE: Duration = Duration::from_micros(300);

type Job<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Board {
    /// A helper holds the lock for reading while it runs the job.
    job: RwLock<Option<Job<'static>>>,
    /// How many jobs there have been.
    offers: AtomicU64,
    is_closed: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

pub(crate) struct Helpers {
    board: Arc<Board>,
    /// Whoever holds this lock has the board.
    threads: Mutex<Vec<Thread>>,
}

impl Helpers {
    /// As many of `count` as the system will start.
    pub fn start(count: usize) -> Self {
        let (board, stack_size) = (Arc::<Board>::default(), choose_worker_stack_size());
        let start = |index| {
            let board = board.clone();
            Some(
                thread::Builder::new()
                    .name(format!("lockgrad-{index}"))
                    .stack_size(stack_size)
                    .spawn(move || board.serve())
                    .ok()?
                    .thread()
                    .clone(),
            )
        };
        Helpers { threads: Mutex::new((0..count).map_while(start).collect()), board }
    }

    /// Runs `own`, and meanwhile lets each helper run `job` once. If they are taken, none does.
    pub fn offer(&self, job: Job, own: &mut dyn FnMut()) {
        let Ok(threads) = self.threads.try_lock() else { return own() };
        // SAFETY: the job is taken down before this returns or unwinds, under a lock that no helper can hold meanwhile.
        self.board.post(Some(unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) }));
        self.board.offers.fetch_add(1, Ordering::Release);
        threads.iter().for_each(Thread::unpark);
        let outcome = catch_unwind(AssertUnwindSafe(own));
        self.board.post(None);
        let theirs = self.board.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(threads);
        if let Some(panic) = outcome.err().or(theirs) {
            resume_unwind(panic);
        }
    }
}

impl Board {
    fn post(&self, job: Option<Job<'static>>) {
        let lock = spin(std::hint::spin_loop, || self.job.try_write().ok());
        *lock.unwrap_or_else(|| self.job.write().unwrap_or_else(PoisonError::into_inner)) = job;
    }

    fn serve(&self) {
        let mut seen = 0;
        while !self.is_closed.load(Ordering::Acquire) {
            // A helper that shares a core gives way while it waits, and so is seldom stopped in the middle of a job.
            let Some(offers) = spin(thread::yield_now, || {
                Some(self.offers.load(Ordering::Acquire)).filter(|&offers| offers != seen)
            }) else {
                thread::park();
                continue;
            };
            seen = offers;
            let job = self.job.read().unwrap_or_else(PoisonError::into_inner);
            if let Some(Err(panic)) = job.map(|job| catch_unwind(AssertUnwindSafe(job))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
        }
    }
}

/// The first success of `attempt`, if it comes soon.
fn spin<T>(pause: fn(), attempt: impl Fn() -> Option<T>) -> Option<T> {
    attempt().or_else(|| {
        let start = Instant::now();
        std::iter::repeat_with(pause).take_while(|()| start.elapsed() < PATIENCE).find_map(|()| attempt())
    })
}

impl Drop for Helpers {
    fn drop(&mut self) {
        self.board.is_closed.store(true, Ordering::Release);
        self.threads.get_mut().unwrap_or_else(PoisonError::into_inner).iter().for_each(Thread::unpark);
    }
}

impl std::fmt::Debug for Helpers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Helpers").finish_non_exhaustive()
    }
}

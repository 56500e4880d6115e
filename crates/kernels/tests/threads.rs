//! Sharing work among threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use lockgrad_kernels::Threads;

#[test]
fn every_item_is_done_once_however_the_calls_nest_and_race() {
    let (threads, total) = (Threads::new(3), AtomicUsize::new(0));
    let add = |item| _ = total.fetch_add(item, Ordering::Relaxed);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                (0..300).for_each(|_| threads.for_each(0..4, |_| threads.for_each(1..5usize, add)))
            });
        }
    });
    assert_eq!(total.into_inner(), 3 * 300 * 4 * 10);
}

#[test]
fn a_panic_on_either_thread_reaches_the_caller_and_the_helper_lives_on() {
    // Neither item gets past the barrier unless each has a thread.
    let (threads, both) = (Threads::new(2), Barrier::new(2));
    for panicking_item in 0..3 {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            threads.for_each(0..2, |item| {
                both.wait();
                if item == panicking_item {
                    std::panic::panic_any(item);
                }
            });
        }));
        let payload = outcome.err().map(|payload| *payload.downcast::<i32>().unwrap());
        assert_eq!(payload, (panicking_item < 2).then_some(panicking_item));
    }
}

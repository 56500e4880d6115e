//! The stack size of worker threads. A recursive model that runs on the calling thread must run on a worker too.

/// The usual stack size of a main thread.
const MIN_STACK_SIZE: usize = 8 << 20;

/// The bound for a caller whose stack is unlimited.
const MAX_STACK_SIZE: usize = 1 << 30;

/// Covers a worker's thread-local storage and the pool's own frames.
const STACK_MARGIN: usize = 256 << 10;

/// Returns the largest of the calling thread's stack size, `RUST_MIN_STACK` and [`MIN_STACK_SIZE`], plus a margin.
pub(crate) fn choose_worker_stack_size() -> usize {
    let requested = std::env::var("RUST_MIN_STACK").ok().and_then(|size| size.parse().ok()).unwrap_or(0);
    get_stack_size().clamp(MIN_STACK_SIZE, MAX_STACK_SIZE).max(requested).saturating_add(STACK_MARGIN)
}

/// Returns the calling thread's stack size in bytes, or 0 if it is unknown.
#[cfg(target_os = "linux")]
fn get_stack_size() -> usize {
    let (mut attributes, mut size) = (std::mem::MaybeUninit::uninit(), 0);
    // SAFETY: `attributes` is read and destroyed only after `pthread_getattr_np` has initialized it.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstacksize(attributes.as_ptr(), &mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    size
}

#[cfg(not(target_os = "linux"))]
fn get_stack_size() -> usize {
    0
}

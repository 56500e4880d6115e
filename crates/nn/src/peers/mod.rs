//! Data-parallel training: the processes of a job, and how they reach each other.

mod job;
#[cfg(feature = "mpi")]
mod mpi;

use lockgrad_graph::{Fault, Result};

pub(crate) use self::job::{Job, Share};
#[cfg(feature = "mpi")]
pub use self::mpi::Mpi;

/// The processes of a data-parallel job, as one of them sees them. All must make the same calls in the same order.
///
/// With the cargo feature `mpi`, `Mpi` is one.
pub trait Peers: std::fmt::Debug + Send + 'static {
    /// The number of this process, from 0.
    fn rank(&self) -> usize;

    /// How many there are.
    fn count(&self) -> usize;

    /// This process's share of its machine's cores, which is a trainer's default thread count. `None` means all of
    /// them.
    fn thread_count(&self) -> Option<usize> {
        None
    }

    /// The `message` of every process, in order. It is an error if one has left.
    fn gather(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>, Fault>;

    /// Replaces each element by its sum over the processes, with the same bits in all. All must give as many.
    fn sum_f32(&mut self, elements: &mut [f32]) -> Result<(), Fault>;

    /// The same in double precision.
    fn sum_f64(&mut self, elements: &mut [f64]) -> Result<(), Fault>;
}

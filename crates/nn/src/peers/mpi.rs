//! Peers through MPI.

use std::fmt;

use lockgrad_graph::{Error, Fault, Result, Threads, at_caller};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};

use super::Peers;

/// MPI counts elements in an `i32`, so longer buffers go in pieces.
const LONGEST_PIECE: usize = 1 << 28;

/// In the place of a message's length.
const LEAVING: u64 = u64::MAX;

/// The processes that `mpirun` started. Without `mpirun` it is this one alone.
pub struct Mpi {
    universe: Universe,
    /// A rank that has left, after which no call can succeed.
    absent: Option<usize>,
    /// The number of ranks that run on the same cores as this one, which is among them.
    colocated_count: usize,
}

impl Mpi {
    /// Starts MPI, which a process can do only once. Dropping the result ends it, which MPI allows only on
    /// the thread that started it.
    #[track_caller]
    pub fn join() -> Result<Self> {
        match mpi::initialize_with_threading(Threading::Serialized) {
            Some((universe, level)) if level >= Threading::Serialized => {
                let (mut mpi, own_cores) =
                    (Mpi { universe, absent: None, colocated_count: 1 }, describe_cores());
                let all_cores = at_caller("Mpi::join", mpi.gather(own_cores.as_bytes()))?;
                mpi.colocated_count = all_cores.iter().filter(|cores| *cores == own_cores.as_bytes()).count();
                Ok(mpi)
            }
            Some(_) => {
                Err(Error::new("Mpi::join", Fault::Peer("this MPI cannot be used beside threads".into())))
            }
            None => Err(Error::new("Mpi::join", Fault::Peer("MPI has been started before".into()))),
        }
    }

    /// Every call starts with this, so a process that leaves early is noticed rather than waited for.
    fn announce(&mut self, len: u64) -> Result<Vec<u64>, Fault> {
        let mut lens = vec![0; self.count()];
        if self.absent.is_none() {
            self.universe.world().all_gather_into(&len, &mut lens[..]);
            self.absent = lens.iter().position(|&len| len == LEAVING);
        }
        self.absent.map_or(Ok(lens), |rank| Err(Fault::Peer(format!("rank {rank} has left the job"))))
    }

    fn sum<T: Equivalence + Clone>(&mut self, elements: &mut [T]) -> Result<(), Fault> {
        // MPI leaves a sum of unequal lengths undefined.
        let lens = self.announce(elements.len() as u64)?;
        if lens.iter().any(|&len| len != lens[0]) {
            return Err(Fault::Peer(format!(
                "the ranks have {lens:?} elements to sum, and must have equally many"
            )));
        }
        for piece in elements.chunks_mut(LONGEST_PIECE) {
            let own = piece.to_vec();
            self.universe.world().all_reduce_into(&own[..], piece, SystemOperation::sum());
        }
        Ok(())
    }
}

/// Returns the host name and, on Linux, the CPU affinity mask of this process.
fn describe_cores() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let affinity = status.lines().find(|line| line.starts_with("Cpus_allowed:"));
    format!("{:?} {affinity:?}", mpi::environment::processor_name())
}

impl Peers for Mpi {
    fn rank(&self) -> usize {
        self.universe.world().rank() as usize
    }

    fn count(&self) -> usize {
        self.universe.world().size() as usize
    }

    fn thread_count(&self) -> Option<usize> {
        Some((Threads::default().count() / self.colocated_count).max(1))
    }

    fn gather(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>, Fault> {
        let (lens, world) = (self.announce(message.len() as u64)?, self.universe.world());
        let receive = |(rank, len): (i32, u64)| {
            let mut bytes = if rank == world.rank() { message.to_vec() } else { vec![0; len as usize] };
            bytes
                .chunks_mut(LONGEST_PIECE)
                .for_each(|piece| world.process_at_rank(rank).broadcast_into(piece));
            bytes
        };
        Ok((0..).zip(lens).map(receive).collect())
    }

    fn sum_f32(&mut self, elements: &mut [f32]) -> Result<(), Fault> {
        self.sum(elements)
    }

    fn sum_f64(&mut self, elements: &mut [f64]) -> Result<(), Fault> {
        self.sum(elements)
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        // The error says that a rank has left, which is this one.
        let _ = self.announce(LEAVING);
    }
}

impl fmt::Debug for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.count())
    }
}

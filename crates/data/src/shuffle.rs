//! Batches in random order.

use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use crate::random;

/// Deals a data set into batches, in a new order each epoch. It is saved as `{seed, epoch, position}`, and a
/// restored one that is given the same examples goes on where it stood.
///
/// ```
/// let (mut shuffler, examples) = (lockgrad_data::Shuffler::new(1), [1, 2, 3]);
/// assert_eq!(shuffler.next_batch(&examples, 2).map(|batch| batch.len()), Some(2));
/// assert_eq!(shuffler.next_batch(&examples, 2).map(|batch| batch.len()), Some(1));
/// assert_eq!((shuffler.next_batch(&examples, 2), shuffler.epoch()), (None, 1));
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shuffler {
    seed: u64,
    epoch: u64,
    /// The examples of this epoch that have been dealt.
    position: usize,
    /// The order of this epoch, or nothing until it is needed.
    #[serde(skip)]
    order: Vec<usize>,
}

impl Shuffler {
    /// Equal seeds give equal orders.
    pub fn new(seed: u64) -> Self {
        Shuffler { seed, epoch: 0, position: 0, order: Vec::new() }
    }

    /// How many epochs are finished.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The next `size` examples, or `None` once at the end of each epoch, after which the next epoch begins. The
    /// last batch of an epoch may be smaller, and a size of 0 means 1.
    pub fn next_batch<'a, Example>(
        &mut self,
        examples: &'a [Example],
        size: usize,
    ) -> Option<Vec<&'a Example>> {
        if self.position >= examples.len() {
            (self.epoch, self.position) = (self.epoch.saturating_add(1), 0);
            self.order.clear();
            return None;
        }
        if self.order.len() != examples.len() {
            self.order = (0..examples.len()).collect();
            self.order.shuffle(&mut random::generator(self.seed, self.epoch));
        }
        let batch: Vec<_> =
            self.order[self.position..].iter().take(size.max(1)).map(|&index| &examples[index]).collect();
        self.position += batch.len();
        Some(batch)
    }

    /// The rest of this epoch, which is all of it unless [`next_batch`](Self::next_batch) has begun it.
    pub fn batches<'a, Example>(&mut self, examples: &'a [Example], size: usize) -> Vec<Vec<&'a Example>> {
        std::iter::from_fn(|| self.next_batch(examples, size)).collect()
    }
}

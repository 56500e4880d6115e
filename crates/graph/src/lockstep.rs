//! Lockstep across decisions: examples that read values as they go advance together, from one read to the next.

use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use ndarray::ArrayD;

use crate::engine::Engine;
use crate::error::CallSite;
use crate::record::RngCounter;
use crate::{Graph, Result, Var};

struct Example<F> {
    future: Pin<Box<F>>,
    /// Its position in the stream of dropout masks, once it has its own.
    rng: Option<RngCounter>,
}

impl Graph {
    /// Runs `examples` in turn, each up to its next [`read`](Var::read), computes all those values together, and so on
    /// until all have ended. It returns their results in order, and needs no runtime.
    ///
    /// ```
    /// # use lockgrad_graph::{Graph, Result};
    /// let g = Graph::inference();
    /// let halvings = async |start: f64| -> Result<usize> {
    ///     let (mut x, mut count) = (g.constant(&[start]), 0);
    ///     while x.read().await?[0] > 1.0 {
    ///         (x, count) = (x / 2.0, count + 1);
    ///     }
    ///     Ok(count)
    /// };
    /// let counts = g.lockstep([8.0, 1.0, 100.0].map(|start| halvings(start)));
    /// assert_eq!(counts.into_iter().collect::<Result<Vec<_>>>()?, [3, 0, 7]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    ///
    /// An example that starts with [`begin_example`](Self::begin_example) draws the dropout masks that it would draw
    /// alone.
    pub fn lockstep<F: Future>(&self, examples: impl IntoIterator<Item = F>) -> Vec<F::Output> {
        let (mut results, mut running) = (Vec::new(), Vec::new());
        // Each example starts before the next one is taken, so that the iterator can end when the tape is full.
        for (index, example) in examples.into_iter().enumerate() {
            let mut example = Example { future: Box::pin(example), rng: None };
            if results.push_mut(self.poll_example(&mut example)).is_none() {
                running.push((index, example));
            }
        }
        while !running.is_empty() {
            running.retain_mut(|(index, example)| {
                results[*index] = self.poll_example(example);
                results[*index].is_none()
            });
        }
        results.into_iter().flatten().collect()
    }

    /// Runs `example` up to its next read, and returns its result if it has ended.
    fn poll_example<F: Future>(&self, example: &mut Example<F>) -> Option<F::Output> {
        let shared_rng = self.engine.borrow().rng;
        self.engine.borrow_mut().rng = example.rng.unwrap_or(shared_rng);
        let poll = example.future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        let rng = &mut self.engine.borrow_mut().rng;
        if example.rng.is_some() || !rng.is_same_example(shared_rng) {
            example.rng = Some(std::mem::replace(rng, shared_rng));
        }
        if let Poll::Ready(result) = poll { Some(result) } else { None }
    }

    /// [`lockstep`](Self::lockstep) for one example.
    pub fn alone<F: Future>(&self, example: F) -> F::Output {
        self.lockstep([example]).pop().expect("each example has a result")
    }
}

impl<'g> Var<'g> {
    /// As [`value`](Self::value), but it first lets the other examples of a [`lockstep`](Graph::lockstep) reach their
    /// reads.
    ///
    /// The value is asked for at once. So of several reads that are made before any is awaited, only the first waits.
    #[track_caller]
    pub fn read(self) -> PendingValue<'g> {
        self.graph.engine.borrow_mut().awaited.push(self.node);
        PendingValue { var: self, site: Location::caller(), has_waited: false }
    }
}

/// A value on its way, from [`Var::read`].
#[must_use = "the value comes when this is awaited"]
#[derive(Debug)]
pub struct PendingValue<'g> {
    var: Var<'g>,
    site: CallSite,
    has_waited: bool,
}

impl Future for PendingValue<'_> {
    type Output = Result<ArrayD<f32>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let PendingValue { var, site, .. } = *self;
        if var.graph.engine.borrow().is_pending(var.node) {
            if !std::mem::replace(&mut self.has_waited, true) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            // Every other example has had its turn, so the first to come back computes for all.
            var.graph.engine.borrow_mut().run_guarded("read", site, Engine::evaluate_awaited)?;
        }
        Poll::Ready(var.value())
    }
}

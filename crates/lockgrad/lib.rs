//! Write the model for one example; lockgrad runs the whole minibatch in lockstep.
//!
//! A [`Graph`] records ops on [`Var`] handles. [`nn`] has layers, optimizers and the
//! [`Trainer`](nn::Trainer), and [`data`] reads files. [`Pointwise`] and [`Node`] make nodes of your own,
//! [`gradcheck`] checks them, and [`Benchmark`] times them. The manual is in the repository's `docs` folder, and
//! starts with `tutorial.md`.
//!
//! ```
//! use lockgrad::prelude::*;
//!
//! let line = Linear::new(&mut Parameters::new(1), "line", 1, 1)?;
//! let points = [(0.0, 1.0), (1.0, 3.0), (2.0, 5.0)];
//! let mut trainer = Trainer::new(Sgd::new(0.2));
//! for _ in 0..200 {
//!     trainer.step(&points, |g, &(x, y)| {
//!         line.apply(g.constant(&[x])).mse_loss(g.constant(&[y]), Reduction::Sum)
//!     })?;
//! }
//! assert!((line.weight.value()[[0, 0]] - 2.0).abs() < 1e-3);
//! # Ok::<(), lockgrad::Error>(())
//! ```

pub use lockgrad_graph::*;
pub use {lockgrad_data as data, lockgrad_nn as nn, ndarray};

/// What nearly every program needs.
pub mod prelude {
    pub use lockgrad_data::{Augmenter, Shuffler, Vocabulary};
    pub use lockgrad_graph::{
        Benchmark, Block, Graph, Mask, Parameter, Reduction, Var, Window, gradcheck, gradcheck_model,
    };
    pub use lockgrad_nn::{
        Adam, AdamW, BatchNorm, Best, BiGru, BiLstm, Checkpoint, Conv1d, Conv2d, ConvTranspose2d, Crf,
        Embedding, Fit, GroupNorm, Gru, Init, LayerNorm, Linear, Lstm, MultiheadAttention, Optimizer,
        Parameters, Pooling, Predictor, Schedule, Sdlm, Sgd, StackedGru, StackedLstm, Trainer,
        TransformerDecoder, TransformerEncoder, TransformerSettings, metrics,
    };
}

/// The manual's samples are compiled and run as tests. tests/manual.rs sees that no page is missing.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/tutorial.md")]
#[doc = include_str!("../../docs/models.md")]
#[doc = include_str!("../../docs/fast-models.md")]
#[doc = include_str!("../../docs/layers.md")]
#[doc = include_str!("../../docs/images.md")]
#[doc = include_str!("../../docs/data.md")]
#[doc = include_str!("../../docs/training.md")]
#[doc = include_str!("../../docs/checkpoints.md")]
#[doc = include_str!("../../docs/decoding.md")]
#[doc = include_str!("../../docs/memory.md")]
#[doc = include_str!("../../docs/custom-nodes.md")]
#[doc = include_str!("../../docs/gradcheck.md")]
#[doc = include_str!("../../docs/derivatives.md")]
#[doc = include_str!("../../docs/inspecting.md")]
struct Manual;

#[cfg(all(doctest, feature = "mpi"))]
#[doc = include_str!("../../docs/distributed.md")]
struct Distributed;

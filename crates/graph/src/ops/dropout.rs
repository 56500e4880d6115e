//! Dropout, with masks that do not depend on how the work is scheduled.

use lockgrad_kernels::Layout;

use crate::ir::{LoweredOp, OpProperty, Primitive, TensorType};
use crate::op::Op;
use crate::record::RngCounter;
use crate::{Fault, Graph, Var};

impl Graph {
    /// Says that what is recorded next is number `example` of training step `step`.
    ///
    /// A dropout mask depends on the seed, these two numbers and how many masks the example has drawn, and so
    /// not on which graph or thread records the example. Without this call a whole tape is example 0, and each
    /// tape is the next step.
    pub fn begin_example(&self, step: u64, example: u64) {
        self.set_rng(step, Some(example));
    }

    /// Says that what is recorded next is the whole batch of training step `step`.
    pub fn begin_batch(&self, step: u64) {
        self.set_rng(step, None);
    }

    fn set_rng(&self, step: u64, example: Option<u64>) {
        let engine = &mut *self.engine.borrow_mut();
        (engine.rng, engine.mask_stream.is_explicit) = (RngCounter::new(step, example), true);
    }

    /// The number of the example that is being recorded, if [`begin_example`](Self::begin_example) gave one.
    pub fn example(&self) -> Option<u64> {
        self.engine.borrow().rng.example
    }
}

impl Var<'_> {
    /// When training, zeroes each element with probability `rate` and scales the others by `1/(1 − rate)`.
    /// When evaluating, does nothing.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// let (training, evaluating) = (Graph::training(7), Graph::new());
    /// let dropped = training.constant(&[3.0; 100]).dropout(0.5).elements()?;
    /// assert!(dropped.contains(&0.0) && dropped.contains(&6.0) && !dropped.contains(&3.0));
    /// assert_eq!(evaluating.constant(&[3.0; 100]).dropout(0.5).elements()?, [3.0; 100]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn dropout(self, rate: f64) -> Self {
        if !(0.0..=1.0).contains(&rate) {
            return self.refuse(
                "dropout",
                Fault::Argument(format!("the rate must be from 0 to 1, but it is {rate}")),
            );
        }
        let mode = self.graph.settings().mode;
        if !mode.is_training() || rate == 0.0 {
            return self;
        }
        let key = self.graph.engine.borrow_mut().rng.draw_key(mode);
        let layout = self.inspect(|tensor| {
            if tensor.contiguous || tensor.layout.is_dense() {
                tensor.layout.clone()
            } else {
                Layout::contiguous(tensor.shape())
            }
        });
        self.pmult(self.graph.record(&DropoutMask { layout, rate_bits: rate.to_bits() }, &[], &key))
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct DropoutMask {
    /// That of the operand, if it has no gaps.
    layout: Layout,
    rate_bits: u64,
}

impl Op for DropoutMask {
    fn name(&self) -> &'static str {
        "dropout_mask"
    }

    fn lower(&self, _: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let primitive = Primitive::DropoutMask { rate: f64::from_bits(self.rate_bits) };
        Ok(LoweredOp {
            immediates: 2,
            property: OpProperty::Random,
            ..LoweredOp::computed(self.layout.clone(), primitive)
        })
    }
}

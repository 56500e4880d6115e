//! Requests to update a running average.

use crate::error::require;
use crate::ir::NodeClass;
use crate::storage::AverageUpdate;
use crate::{Parameter, Var};

impl Var<'_> {
    /// Asks for `average += share·(self − average)`, as batch norm does for its running statistics. The two must have
    /// one shape, and the share is from 0 to 1.
    ///
    /// The next backward pass computes the value, and it takes effect when an optimizer uses that pass's gradients, or
    /// at [`Gradients::commit_averages`](crate::Gradients::commit_averages). So a step that fails leaves the average as
    /// it was.
    ///
    /// ```
    /// # use lockgrad_graph::{Graph, Parameter};
    /// let (mut g, average) = (Graph::new(), Parameter::new("average", &[4.0f32])?);
    /// let x = g.variable(&[8.0]);
    /// x.blend_into(&average, 0.25);
    /// x.backward()?;
    /// assert_eq!(average.value()[0], 4.0);
    /// g.finish().commit_averages()?;
    /// assert_eq!(average.value()[0], 5.0);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn blend_into(self, average: &Parameter, share: f64) {
        let in_block = self.graph.engine.borrow().recorder.tape.is_trace;
        let checked = self.inspect(|tensor| {
            require!(
                !in_block,
                Argument,
                "a block cannot change {average:?}, because it is traced only once"
            );
            require!(
                tensor.shape() == average.shape(),
                Shape,
                "{average:?} cannot take a value of another shape"
            );
            require!(
                (0.0..=1.0).contains(&share),
                Argument,
                "the share must be from 0 to 1, but it is {share}"
            );
            Ok(())
        });
        match checked {
            Ok(()) => {
                // The value stays until the end of the tape. A view would keep all of its operand.
                let is_view =
                    self.graph.engine.borrow().recorder.tape.node(self.node).class != NodeClass::Computed;
                let value = if is_view { self.without_gradient().copy(None) } else { self };
                let update = AverageUpdate { average: average.clone(), momentum: share };
                self.graph.engine.borrow_mut().average_updates.push((update, value.node));
            }
            Err(fault) => drop(self.refuse("blend_into", fault)),
        }
    }
}

//! The tape and its batches, as text.

use std::fmt;

use lockgrad_kernels::with_real;

use crate::engine::Engine;
use crate::record::{NodeId, Recorder};
use crate::{Graph, Var};

impl Engine {
    fn write_node(&self, f: &mut fmt::Formatter<'_>, id: NodeId) -> fmt::Result {
        let (tape, node) = (&self.recorder.tape, self.recorder.tape.node(id));
        let arguments = match self.parameter_name(id) {
            Some(name) => format!("{name:?}"),
            None => {
                tape.operands(node).iter().map(|operand| format!("%{operand}")).collect::<Vec<_>>().join(", ")
            }
        };
        write!(
            f,
            "%{id} = {}({arguments}): {:?}",
            self.recorder.signatures.get(node.signature).name,
            self.recorder.get_type(id).shape()
        )
    }
}

impl Graph {
    /// The op and the number of nodes of each batch in the last evaluation or backward pass, in forward order. A node
    /// that equals an earlier one is not computed, and does not count.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// let g = Graph::new();
    /// g.padd([1.0, 2.0, 3.0].map(|x| g.scalar(x).tanh())).scalar()?;
    /// assert_eq!(g.batches(), [("Tanh", 3), ("PAdd", 1)]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    pub fn batches(&self) -> Vec<(&'static str, usize)> {
        let engine = self.engine.borrow();
        let schedule = engine.planner.get_schedule();
        let name =
            |group: u32| engine.recorder.signatures.get(schedule.groups[group as usize].signature).name;
        schedule.batches.iter().rev().map(|batch| (name(batch.group), batch.range().len())).collect()
    }

    /// The plan of the last evaluation or backward pass, with a line for each command: the op, the shape and the number
    /// of its results, and the offset of the first row of each tensor. `@` is the arena, and `p0@` the first parameter
    /// used.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// let g = Graph::new();
    /// g.variable(&[1.0, 2.0]).tanh().sum(..).backward()?;
    /// let expected = "arena: 11 elements
    /// forward   Tanh [2] × 1: @3 = (@0)
    /// forward   sum [] × 1: @5 = (@3)
    /// seed      @8 = @2
    /// backward  sum [] × 1: (@6 =) from @8
    /// backward  Tanh [2] × 1: (@9 =) from @6
    /// ";
    /// assert_eq!(g.plan_to_string(), expected);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    pub fn plan_to_string(&self) -> String {
        let engine = self.engine.borrow();
        // Planning may have run out of memory halfway.
        let Recorder { tape, signatures, .. } = &engine.recorder;
        if tape.is_closed { String::new() } else { engine.planner.plan.display(signatures).to_string() }
    }
}

/// Lists the tape, a node to a line: `%2 = PMult(%0, %1): [17]`.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let engine = self.engine.borrow();
        (0..engine.recorder.tape.nodes.len()).try_for_each(|id| {
            engine.write_node(f, id as NodeId)?;
            writeln!(f)
        })
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.engine.borrow().recorder.tape.nodes.len();
        f.debug_struct("Graph").field("nodes", &nodes).field("settings", &self.settings()).finish()
    }
}

/// The node's line of the listing. Nothing is computed.
impl fmt::Debug for Var<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.graph.engine.borrow().write_node(f, self.node)
    }
}

/// The node's line of the listing, and then its value, which is computed. A precision applies to each element, and a
/// large array is shortened unless the format is `{:#}`.
impl fmt::Display for Var<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{self:?}")?;
        let shown = with_real!(self.graph.settings().precision, T => self.value_as::<T>().map(|value| fmt::Display::fmt(&value, f)));
        shown.unwrap_or_else(|error| write!(f, "no value: {error}"))
    }
}

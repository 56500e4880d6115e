//! The interface through which an op records the gradients of its operands as nodes.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::ir::NodeClass;
use crate::record::NodeId;
use crate::{Fault, Graph, Var};

/// The terms of one node's gradient that have been recorded so far.
#[derive(Default)]
pub(crate) struct PendingGradient<'g> {
    pub terms: Vec<Var<'g>>,
    /// The rows of `a` and of `b` in a term `aᵀ·b`. So the many small products for a weight become one.
    pub factors: [Vec<Var<'g>>; 2],
    /// The gradients of rows that were looked up, and their indices.
    pub rows: Vec<Var<'g>>,
    pub indices: Vec<usize>,
}

/// The state of one call of [`Graph::gradients`].
pub(crate) struct PendingGradients<'g> {
    graph: &'g Graph,
    pub by_node: BTreeMap<NodeId, PendingGradient<'g>>,
    /// For each input, the terms of its gradient.
    pub by_input: HashMap<NodeId, Vec<Var<'g>>>,
    /// For each node from `first_input` on, whether it depends on an input.
    first_input: NodeId,
    depends_on_input: Vec<bool>,
}

impl<'g> PendingGradients<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        let (by_node, by_input, depends_on_input) = Default::default();
        PendingGradients { graph, by_node, by_input, first_input: NodeId::MAX, depends_on_input }
    }

    /// All inputs must be added before any gradient.
    pub fn add_input(&mut self, node: NodeId) {
        self.first_input = self.first_input.min(node);
        self.by_input.insert(node, Vec::new());
    }

    /// Whether `var` depends on an input.
    pub fn needs_gradient(&mut self, var: Var) -> bool {
        let Some(index) = var.node.checked_sub(self.first_input) else { return false };
        let (tape, first) = (&self.graph.engine.borrow().recorder.tape, self.first_input);
        for id in first + self.depends_on_input.len() as NodeId..=var.node {
            let node = tape.node(id);
            let is_dependent =
                |&operand: &NodeId| operand >= first && self.depends_on_input[(operand - first) as usize];
            let has_dependent_operand =
                node.class != NodeClass::Detach && tape.operands(node).iter().any(is_dependent);
            self.depends_on_input.push(has_dependent_operand || self.by_input.contains_key(&id));
        }
        self.depends_on_input[index as usize]
    }

    fn get_entry(&mut self, var: Var) -> &mut PendingGradient<'g> {
        self.by_node.entry(var.node).or_default()
    }

    pub fn accumulate(&mut self, var: Var<'g>, gradient: Var<'g>) {
        if self.needs_gradient(var) {
            self.get_entry(var).terms.push(gradient);
        }
    }
}

/// A node whose gradient is complete.
pub(crate) struct VjpContext<'a, 'g> {
    pub operands: &'a [Var<'g>],
    pub output: Var<'g>,
    pub gradient: Var<'g>,
    pub immediates: &'a [usize],
    pub pending: &'a mut PendingGradients<'g>,
}

impl<'g> VjpContext<'_, 'g> {
    fn needs_gradient(&mut self, operand: usize) -> bool {
        self.operands.get(operand).is_some_and(|&operand| self.pending.needs_gradient(operand))
    }

    /// Adds a term to the gradient of an operand. It is recorded only if the operand exists and needs a gradient.
    pub fn accumulate(&mut self, operand: usize, record_term: impl FnOnce() -> Var<'g>) {
        if self.needs_gradient(operand) {
            self.pending.accumulate(self.operands[operand], record_term());
        }
    }

    /// Adds `aᵀ·b` to the gradient of a matrix.
    pub fn accumulate_product(&mut self, operand: usize, record_factors: impl FnOnce() -> [Var<'g>; 2]) {
        if self.needs_gradient(operand) {
            let lists = &mut self.pending.get_entry(self.operands[operand]).factors;
            lists.iter_mut().zip(record_factors()).for_each(|(list, rows)| list.push(rows));
        }
    }

    /// Adds `rows` to the gradient of a table, at the indices in the node's immediates.
    pub fn accumulate_rows(&mut self, rows: Var<'g>) {
        let entry = self.pending.get_entry(self.operands[0]);
        entry.rows.push(rows);
        entry.indices.extend(self.immediates);
    }

    /// Passes `gradient` to a composition of ops that equals the node. That is computed only if a derivative needs it.
    pub fn accumulate_into(&mut self, composition: Var<'g>, gradient: Var<'g>) {
        self.pending.accumulate(composition, gradient);
    }

    /// Fails the tape, with an error at the node's call site.
    pub fn record_error(&mut self, fault: Fault) {
        self.output.graph.engine.borrow_mut().set_node_error(self.output.node, fault);
    }
}

//! Gradients as nodes of the graph, which can be differentiated in turn, to any order.
//!
//! The traversal takes the latest node with a pending gradient, and asks its op to record those of its operands. An op
//! may instead record a composition that it equals. Those nodes are then the latest, so the traversal continues there.

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::engine::Engine;
use crate::ir::{NodeClass, OpProperty};
use crate::op::{PendingGradient, PendingGradients, VjpContext};
use crate::ops::record_elementwise_vjp;
use crate::record::{NodeId, Recorder};
use crate::{Fault, Graph, Var};

impl Graph {
    /// Records the gradient of `Σ seed·output`, over the pairs `(output, seed)` of `seeds`, for each of `inputs`. A
    /// seed has its output's shape, and a gradient its input's. It is zeros if no output depends on the input.
    ///
    /// An input may be a parameter, or any node that depends on a constant or a variable. Other values, such as
    /// [`zeros`](Self::zeros), are recorded once for all their uses, and are refused.
    ///
    /// Unlike a backward pass this computes nothing and changes no [`Var::grad`]: the results
    /// are ordinary nodes, to be read, put in a loss, or differentiated again.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// let g = Graph::new();
    /// let (a, b, seed) = (g.constant(&[1.0, 2.0]), g.constant(&[3.0, 4.0]), g.constant(&[1.0, 10.0]));
    /// let gradients = g.gradients(&[(a * b, seed)], &[a, b]);
    /// assert_eq!(gradients[0].elements()?, [3.0, 40.0]);
    /// assert_eq!(gradients[1].elements()?, [1.0, 20.0]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn gradients<'g>(&'g self, seeds: &[(Var<'g>, Var<'g>)], inputs: &[Var<'g>]) -> Vec<Var<'g>> {
        if let Some(&(output, seed)) = seeds.iter().find(|(output, seed)| output.extents() != seed.extents())
        {
            self.refuse(
                "gradients",
                Fault::Shape("a seed must have its output's shape".into()),
                &[output, seed],
            );
        }
        let mut all = seeds.iter().flat_map(|&(output, seed)| [output, seed]).chain(inputs.iter().copied());
        if let Some(foreign) = all.find(|var| !self.owns(var)) {
            self.refuse("gradients", Fault::ForeignHandle, &[foreign]);
        }
        let is_merged =
            |input: &&Var| input.inspect(|tensor| tensor.shared.is_some() && !tensor.is_parameter());
        if let Some(&input) = inputs.iter().find(is_merged) {
            let reason = "this input depends on numbers and parameters alone, so it is one node with every equal value; \
                          add a constant of zeros to it, which makes a node of its own";
            self.refuse("gradients", Fault::Argument(reason.into()), &[input]);
        }
        let (mut traversal, mut nodes) = (Traversal::new(self), vec![None; inputs.len()]);
        if traversal.is_valid() {
            nodes = inputs.iter().map(|&input| Some(traversal.add_input(input))).collect();
            seeds.iter().for_each(|&(output, seed)| traversal.pending.accumulate(output, seed));
            traversal.run();
        }
        let mut gradients = Vec::with_capacity(inputs.len());
        for (input, node) in inputs.iter().zip(nodes) {
            gradients.push(
                match node
                    .and_then(|node| traversal.pending.by_input.get(&node))
                    .map_or(&[][..], Vec::as_slice)
                {
                    [] => self.zeros(&input.extents()),
                    &[only] => only,
                    terms => self.padd(terms.iter().copied()),
                },
            );
        }
        gradients
    }
}

struct Traversal<'g> {
    graph: &'g Graph,
    pending: PendingGradients<'g>,
    /// The results of each fused node, as single ops.
    expansions: HashMap<NodeId, Vec<NodeId>>,
}

impl<'g> Traversal<'g> {
    fn new(graph: &'g Graph) -> Self {
        graph.engine.borrow_mut().recorder.tape.has_gradients = true;
        Traversal { graph, pending: PendingGradients::new(graph), expansions: HashMap::default() }
    }

    /// Returns the node that collects the gradient of `input`. One result of a fused node may depend on another, which
    /// only its single ops show, so for such a result it is one of those.
    fn add_input(&mut self, input: Var<'g>) -> NodeId {
        let fused =
            self.find_fused_source(input).map(|(fused, _)| fused).filter(|&fused| fused != input.node);
        let node = fused.and_then(|_| self.expand_fused(input)).unwrap_or(input.node);
        // The other results then count as depending on an input.
        fused.into_iter().chain([node]).for_each(|id| self.pending.add_input(id));
        node
    }

    /// Returns the fused node that `var` is or is a result of, and the index of that result.
    fn find_fused_source(&self, var: Var) -> Option<(NodeId, usize)> {
        let Engine { recorder: Recorder { tape, signatures, .. }, ops, .. } = &*self.graph.engine.borrow();
        let node = tape.node(var.node);
        if let OpProperty::Fused(_) = signatures.get(node.signature).property {
            return Some((var.node, 0));
        }
        let is_fused_result = node.class == NodeClass::View && ops.get(node.signature).is_none();
        is_fused_result.then(|| (tape.operands(node)[0], tape.immediates(node, 1)[0]))
    }

    /// Returns the same value as single ops, if `var` has a [fused source](Self::find_fused_source).
    fn expand_fused(&mut self, var: Var) -> Option<NodeId> {
        let (fused, index) = self.find_fused_source(var)?;
        Some(
            self.expansions.entry(fused).or_insert_with(|| self.graph.engine.borrow_mut().expand(fused))
                [index],
        )
    }

    fn is_valid(&self) -> bool {
        self.graph.engine.borrow().recorder.error.is_none()
    }

    fn run(&mut self) {
        while let Some((node, pending)) = self.pending.by_node.pop_last().filter(|_| self.is_valid()) {
            let (output, first_new) = (Var { graph: self.graph, node }, self.graph.node_count());
            let gradient = record_total(pending, output);
            if let Some(terms) = self.pending.by_input.get_mut(&node) {
                terms.push(gradient);
            }
            if self.is_valid() {
                self.record_vjp(output, gradient);
            }
            self.graph.engine.borrow_mut().recorder.tape.copy_site(node, first_new);
        }
    }

    fn record_vjp(&mut self, output: Var<'g>, gradient: Var<'g>) {
        let engine = self.graph.engine.borrow();
        let (tape, graph) = (&engine.recorder.tape, self.graph);
        let node = *tape.node(output.node);
        let signature = engine.recorder.signatures.get(node.signature);
        let operands: SmallVec<Var, 4> =
            tape.operands(&node).iter().map(|&node| Var { graph, node }).collect();
        let immediates = SmallVec::<usize, 4>::from(tape.immediates(&node, signature.immediates));
        let (property, op) = (signature.property.clone(), engine.ops.get(node.signature).cloned());
        drop(engine);

        if node.class == NodeClass::Detach
            || !operands.iter().any(|&operand| self.pending.needs_gradient(operand))
        {
            return;
        }
        if let Some(node) = self.expand_fused(output) {
            return self.pending.accumulate(Var { graph, node }, gradient);
        }
        let vjp = &mut VjpContext {
            operands: &operands,
            output,
            gradient,
            immediates: &immediates,
            pending: &mut self.pending,
        };
        match property {
            OpProperty::Pointwise(function) => record_elementwise_vjp(&function, vjp),
            OpProperty::Copy => vjp.accumulate(0, || gradient),
            _ => op.expect("a node with operands has an op").record_vjp(vjp),
        }
    }
}

/// Records the sum of all terms of the gradient of `var`.
fn record_total<'g>(
    PendingGradient { mut terms, factors: [left, right], rows, indices }: PendingGradient<'g>,
    var: Var<'g>,
) -> Var<'g> {
    let concatenate = |rows: Vec<Var<'g>>| if let [only] = rows[..] { only } else { var.graph.cat(rows, 0) };
    if !left.is_empty() {
        terms.push(concatenate(left).t().matmul(concatenate(right)));
    }
    if !rows.is_empty() {
        terms.push(concatenate(rows).scatter_rows(&indices, var.extents()));
    }
    if let [only] = terms[..] { only } else { var.graph.padd(terms) }
}

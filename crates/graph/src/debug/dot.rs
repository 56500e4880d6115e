//! The tape and its batches, in the language of Graphviz.

use std::collections::BTreeSet;
use std::fmt::Write;

use crate::Graph;
use crate::engine::Engine;
use crate::ir::NodeClass;
use crate::record::NodeId;

/// The colours of signatures, which are the same in both pictures: ColorBrewer's light "Set3", as Graphviz has it.
const COLOURS: usize = 12;

impl Graph {
    /// The tape for Graphviz: a box for each node, coloured by its op and operand types.
    pub fn tape_to_dot(&self) -> String {
        let engine = self.engine.borrow();
        let (mut picture, tape) = (Picture::new("tape"), &engine.recorder.tape);
        for (id, node) in (0..).zip(&tape.nodes) {
            picture.node(&engine, id, 1);
            tape.operands(node).iter().for_each(|&operand| picture.edge(operand, id));
        }
        picture.finish()
    }

    /// The plan of the last evaluation or backward pass for Graphviz: a box for each batch, with its number of nodes.
    /// Views and common subexpressions are not computed, and are left out.
    pub fn plan_to_dot(&self) -> String {
        let engine = self.engine.borrow();
        let (mut picture, tape, schedule) =
            (Picture::new("batched plan"), &engine.recorder.tape, engine.planner.get_schedule());
        // A batch is identified by its first node. So are the leaves of one signature, and what an earlier pass
        // computed.
        let (mut boxes, mut edges) = (vec![None; tape.nodes.len()], BTreeSet::new());
        let mut earlier = std::collections::BTreeMap::<_, (NodeId, usize)>::new();
        for batch in schedule.batches.iter().rev().filter(|_| engine.forward_pass_count > 0 && !tape.is_trace)
        {
            let members = schedule.get_tasks(*batch);
            let leader = tape.task_graph.task(members[0]).node;
            picture.node(&engine, leader, members.len());
            for member in members.iter().map(|&id| tape.task_graph.task(id)) {
                boxes[member.node as usize] = Some(leader);
                for owner in tape
                    .task_graph
                    .operands(member)
                    .iter()
                    .map(|operand| tape.task_graph.task(operand.task).node)
                {
                    let from = *boxes[owner as usize].get_or_insert_with(|| {
                        let (first, count) = earlier.entry(tape.node(owner).signature).or_insert((owner, 0));
                        *count += 1;
                        *first
                    });
                    edges.insert((from, leader));
                }
            }
        }
        earlier.into_values().for_each(|(first, count)| picture.node(&engine, first, count));
        edges.into_iter().for_each(|(from, to)| picture.edge(from, to));
        picture.finish()
    }
}

struct Picture(String);

impl Picture {
    fn new(title: &str) -> Self {
        let font = "fontname=\"Helvetica\"";
        let boxes =
            format!("shape=box, style=\"rounded,filled\", colorscheme=set3{COLOURS}, fontsize=11, {font}");
        Picture(format!(
            "digraph {{\n  label=\"{title}\"; labelloc=t; {font}; ranksep=0.3;\n  node [{boxes}];\n"
        ))
    }

    fn node(&mut self, engine: &Engine, id: NodeId, count: usize) {
        let (node, shape) = (engine.recorder.tape.node(id), engine.recorder.get_type(id).shape());
        let name =
            as_text(engine.parameter_name(id).unwrap_or(engine.recorder.signatures.get(node.signature).name));
        let times = if count > 1 { format!(" × {count}") } else { String::new() };
        let look = match node.class {
            NodeClass::Computed => format!("fillcolor={}", 1 + node.signature as usize % COLOURS),
            NodeClass::Leaf => "style=\"\"".to_owned(),
            NodeClass::View | NodeClass::Detach => "style=\"rounded,dashed\"".to_owned(),
        };
        let _ = writeln!(self.0, "  n{id} [label=\"{name}{times}\\n{shape:?}\", {look}];");
    }

    fn edge(&mut self, from: NodeId, to: NodeId) {
        let _ = writeln!(self.0, "  n{from} -> n{to};");
    }

    fn finish(self) -> String {
        self.0 + "}\n"
    }
}

/// Escapes `name` for a Graphviz label, which interprets backslashes, quotes and HTML entities.
fn as_text(name: &str) -> String {
    let visible: String = name
        .chars()
        .map(|letter| if letter.is_control() { letter.escape_debug().to_string() } else { letter.into() })
        .collect();
    visible.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}

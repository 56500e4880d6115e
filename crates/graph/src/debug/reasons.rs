//! Why nodes did not run as one batch.

use foldhash::HashMap;

use crate::engine::Engine;
use crate::error::CallSite;
use crate::ir::{NodeClass, SignatureId};
use crate::record::NodeId;

/// The first computed node of each signature, and the first signature that each op has at each line.
pub(super) struct BatchingReport<'a> {
    engine: &'a Engine,
    firsts: HashMap<SignatureId, NodeId>,
    lines: HashMap<(&'static str, CallSite), SignatureId>,
}

impl<'a> BatchingReport<'a> {
    pub fn of(engine: &'a Engine) -> Self {
        let mut report = BatchingReport { engine, firsts: HashMap::default(), lines: HashMap::default() };
        for (id, node) in (0..).zip(&engine.recorder.tape.nodes) {
            if node.class == NodeClass::Computed && engine.planner.values.was_computed(&node.location) {
                let signature = engine.recorder.signatures.get(node.signature);
                report.firsts.entry(signature.row_signature).or_insert(id);
                report.lines.entry((signature.name, node.site)).or_insert(signature.row_signature);
            }
        }
        report
    }

    pub fn site(&self, signature: SignatureId) -> CallSite {
        self.engine.recorder.tape.node(self.firsts[&signature]).site
    }

    pub fn operands(&self, signature: SignatureId) -> &'a [NodeId] {
        let tape = &self.engine.recorder.tape;
        tape.operands(tape.node(self.firsts[&signature]))
    }

    pub fn reasons(&self, signature: SignatureId, batches: usize) -> Vec<String> {
        let other_signature =
            self.lines[&(self.engine.recorder.signatures.get(signature).name, self.site(signature))];
        let apart = (other_signature != signature).then(|| {
            format!("apart from other nodes of its line: {}", self.difference(signature, other_signature))
        });
        (batches > 1).then(|| self.split(signature, batches)).into_iter().chain(apart).collect()
    }

    fn split(&self, signature: SignatureId, batches: usize) -> String {
        let (chain, reads) = (self.longest_chain(signature), self.engine.forward_pass_count - 1);
        let waiting = format!("{chain} of its nodes each need the one before");
        match () {
            _ if !self.engine.settings.batching => "batching is off".into(),
            _ if chain == batches => waiting,
            _ if reads > 0 => format!(
                "values were read {reads} times while recording, and a read ends the batches before it"
            ),
            _ if chain > 1 => format!("{waiting}, and others waited for nodes of other kinds"),
            _ => "its nodes became ready at different times, among nodes of other kinds".into(),
        }
    }

    /// The most nodes of a signature on one path, which is the fewest batches that it could have.
    fn longest_chain(&self, signature: SignatureId) -> usize {
        let tape = &self.engine.recorder.tape;
        let mut chains: Vec<usize> = Vec::with_capacity(tape.nodes.len());
        for node in &tape.nodes {
            let before =
                tape.operands(node).iter().map(|&operand| chains[operand as usize]).max().unwrap_or(0);
            let row_signature = self.engine.recorder.signatures.get(node.signature).row_signature;
            chains.push(
                before
                    + usize::from(
                        row_signature == signature && self.engine.planner.values.was_computed(&node.location),
                    ),
            );
        }
        chains.into_iter().max().unwrap_or(0)
    }

    fn difference(&self, signature: SignatureId, other_signature: SignatureId) -> String {
        let recorder = &self.engine.recorder;
        let [own, other] = [signature, other_signature].map(|signature| self.operands(signature));
        if own.len() != other.len() {
            return format!("it has {} operands, not {}", own.len(), other.len());
        }
        let differing = own
            .iter()
            .zip(other)
            .enumerate()
            .find(|(_, (own, other))| recorder.get_type(**own) != recorder.get_type(**other));
        let Some((index, (&own, &other))) = differing else {
            return "its settings differ, or its block or function was built again".into();
        };
        let ([a, b], [own, other]) = (
            [own, other].map(|id| recorder.get_type(id)),
            [own, other].map(|id| self.engine.describe(id).origin),
        );
        match () {
            _ if a.shape() != b.shape() => format!("operand {index} is {:?}, not {:?}", a.shape(), b.shape()),
            _ if a.shared != b.shared => format!("operand {index} is {own}, not {other}"),
            _ if a.needs_gradient != b.needs_gradient => {
                format!("operand {index} has a gradient in only one of them")
            }
            _ => format!("operand {index} is laid out differently"),
        }
    }
}

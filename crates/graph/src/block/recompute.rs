//! Recomputation: a call of a block is one node, which runs the block on a nested graph in each pass and keeps nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use lockgrad_kernels::{Layout, Real, Room, Rows, RowsMut, Shape, Transfer};

use crate::backend::cpu::{AnyKernel, Backward, BatchView, Forward, Kernel, KernelContext};
use crate::engine::{BlockFunction, HostHandle, HostState};
use crate::ir::{LoweredOp, Primitive, TensorType, checked_layout};
use crate::op::{Op, VjpContext};
use crate::plan::Seed;
use crate::record::{RngCounter, TraceSummary};
use crate::{Fault, Graph, Mode, Result, Settings, Var};

impl Graph {
    #[track_caller]
    pub(super) fn call_recomputed<'g>(
        &'g self,
        (block, name, function): (u64, &'static str, &Arc<BlockFunction>),
        TraceSummary { output_groups, captured, mask_count, has_loss }: TraceSummary,
        arguments: &[Var<'g>],
        outputs: &mut [Var<'g>],
    ) {
        let mut operands: Vec<Var> = arguments.iter().map(|argument| argument.contiguous()).collect();
        for slot in captured {
            let parameter =
                self.engine.borrow().storage.gradients.parameter(slot).expect("the block holds it");
            operands.push(self.parameter(&parameter));
            let engine = &mut *self.engine.borrow_mut();
            let snapshot = engine.storage.snapshots.get(slot).cloned().flatten();
            engine.host.lock().parameters.insert(slot + 1, (parameter, snapshot));
        }
        let mut engine = self.engine.borrow_mut();
        engine.host.lock().functions.insert(block, function.clone());
        let (immediates, Settings { mode, batching, .. }) = (engine.rng.skip(mask_count), engine.settings);
        drop(engine);
        // With a node for each group, an operand gets a gradient only if the loss uses an output that depends on it.
        for (reached, group) in output_groups {
            let mut operands = operands.clone();
            for (index, operand) in operands.iter_mut().enumerate() {
                if !reached.contains(&index) && operand.inspect(|tensor| tensor.needs_gradient) {
                    *operand = operand.without_gradient();
                }
            }
            let op = Recomputed {
                block,
                name,
                mode,
                batching,
                arguments: arguments.len(),
                outputs: group,
                has_loss,
            };
            let all = self.record(&op, &operands, &immediates);
            for (index, start, shape) in op.locate_outputs() {
                outputs[index] = all.part(start, shape);
            }
        }
    }
}

/// Its operands are the arguments and then the captured parameters. Its result is some outputs, concatenated, and its
/// immediates are the position in the stream of masks.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Recomputed {
    block: u64,
    name: &'static str,
    mode: Mode,
    batching: bool,
    arguments: usize,
    /// Each with its index among the block's outputs.
    outputs: Vec<(usize, Shape)>,
    has_loss: bool,
}

impl Recomputed {
    /// Returns the index of each output, its offset in the result, and its shape.
    fn locate_outputs(&self) -> impl Iterator<Item = (usize, usize, &Shape)> {
        self.outputs.iter().scan(0, |end, (index, shape)| {
            Some((*index, std::mem::replace(end, *end + shape.iter().product::<usize>()), shape))
        })
    }
}

impl Op for Recomputed {
    fn name(&self) -> &'static str {
        self.name
    }

    fn lower(&self, _: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let result =
            checked_layout(&[self.outputs.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()])?;
        Ok(LoweredOp {
            immediates: RngCounter::IMMEDIATE_COUNT,
            is_loss: self.has_loss,
            is_pure: false,
            ..LoweredOp::computed(result, Primitive::Host)
        })
    }

    fn build_host_kernel(&self, operands: &[&TensorType], host: &HostHandle) -> Box<dyn AnyKernel> {
        let operands = operands.iter().map(|&tensor| tensor.clone()).collect();
        Box::new(RecomputeKernel { op: self.clone(), operands, host: host.clone() })
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let engine = &vjp.output.graph.engine;
        let function = engine.borrow().host.lock().functions[&self.block].clone();
        let rng =
            std::mem::replace(&mut engine.borrow_mut().rng, RngCounter::from_immediates(vjp.immediates));
        let outputs = function(&vjp.operands[..self.arguments]);
        engine.borrow_mut().rng = rng;
        for (index, start, shape) in self.locate_outputs() {
            vjp.accumulate_into(
                outputs[index],
                vjp.gradient.selection(start, shape.iter().product()).reshape(shape),
            );
        }
    }
}

struct RecomputeKernel {
    op: Recomputed,
    operands: Vec<TensorType>,
    host: HostHandle,
}

/// The calls of a batch on the nested graph.
struct Calls<'g> {
    /// By operand and start. An argument that several calls share is there once, with the first of them.
    arguments: BTreeMap<(usize, usize), (usize, Var<'g>)>,
    /// Each with its call, and where it starts in that call's result.
    outputs: Vec<(usize, usize, Var<'g>)>,
}

impl RecomputeKernel {
    /// Records the batch on the nested graph, and passes it to `run`.
    fn with_calls<T: Real, Pass>(
        &self,
        batch: &BatchView<T, Pass>,
        context: &mut KernelContext,
        run: impl for<'g> FnOnce(&'g Graph, Calls<'g>, &HostState) -> Result<()>,
    ) {
        let Recomputed { mode, batching, .. } = self.op;
        let outcome =
            self.host.lock().with_nested_graph(context, (T::PRECISION, mode, batching), |g, host, _| {
                for tensor in &self.operands[self.op.arguments..] {
                    let ((parameter, snapshot), storage) =
                        (&host.parameters[&tensor.buffer], &mut g.engine.get_mut().storage);
                    let slot = storage.gradients.slot(parameter);
                    storage.snapshots.resize(storage.snapshots.len().max(slot + 1), None);
                    storage.snapshots[slot].clone_from(snapshot);
                }
                let g = &*g;
                let mut calls = Calls { arguments: BTreeMap::new(), outputs: Vec::new() };
                for (call, immediates) in batch.immediates().chunks(RngCounter::IMMEDIATE_COUNT).enumerate() {
                    let argument = |(index, tensor): (usize, &TensorType)| {
                        let rows = batch.operand(index);
                        let copy = || {
                            (
                                call,
                                g.leaf_from(
                                    rows.row(call, tensor.layout.size()),
                                    tensor.shape(),
                                    tensor.needs_gradient,
                                ),
                            )
                        };
                        calls.arguments.entry((index, rows.starts[call])).or_insert_with(copy).1
                    };
                    let arguments: Vec<Var> =
                        self.operands[..self.op.arguments].iter().enumerate().map(argument).collect();
                    g.engine.borrow_mut().rng = RngCounter::from_immediates(immediates);
                    let outputs = host.functions[&self.op.block](&arguments);
                    calls.outputs.extend(
                        self.op.locate_outputs().map(|(index, start, _)| (call, start, outputs[index])),
                    );
                }
                run(g, calls, host)
            });
        if let Err(error) = outcome {
            context.fault = Some(error.fault().clone());
        }
    }
}

impl Kernel for RecomputeKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let isa = context.isa;
        self.with_calls(batch, context, |g, Calls { outputs, .. }, _| {
            g.evaluate(outputs.iter().map(|output| output.2))?;
            let engine = g.engine.borrow();
            for (call, start, output) in outputs {
                let (tensor, from) = (
                    engine.recorder.get_type(output.node),
                    engine.planner.values.get_offset(&engine.recorder.tape.node(output.node).location),
                );
                let from = Rows {
                    data: engine.storage.get_buffer(tensor.buffer).as_slice().into(),
                    starts: &[from],
                };
                let to = batch.output().some(call..call + 1).skip(start);
                Transfer::new(&tensor.layout, &Layout::contiguous(tensor.shape()), 1.0).run(isa, from, to);
            }
            Ok(())
        });
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let isa = context.isa;
        let target = |index: usize| Some(batch.target(index)?.for_adding(self.operands[index].layout.size()));
        let targets: Vec<Option<RowsMut<T>>> = (0..self.operands.len()).map(target).collect();
        self.with_calls(batch, context, |g, Calls { arguments, outputs }, host| {
            let seed = |(call, start, output): (usize, usize, Var)| {
                let given =
                    batch.gradient().skip(start).row(call, output.inspect(|tensor| tensor.layout.size()));
                let given = g.leaf_from(given, &output.extents(), false);
                Seed {
                    output: output.node,
                    source: g.engine.borrow().recorder.tape.node(given.node).location.offset,
                }
            };
            g.run_backward(&outputs.into_iter().map(seed).collect::<Vec<_>>())?;
            let (engine, mut gradient) = (g.engine.borrow(), Vec::<T>::new());
            let captured = (self.op.arguments..targets.len()).map(|index| (index, 0, None));
            for (index, call, argument) in arguments
                .into_iter()
                .map(|((index, _), (call, var))| (index, call, Some(var)))
                .chain(captured)
            {
                let (Some(target), tensor) = (targets[index], &self.operands[index]) else { continue };
                gradient.clear();
                gradient.set_length(tensor.layout.size(), T::default());
                match argument {
                    Some(var) => engine.read_gradient(var.node, &mut gradient),
                    None => {
                        engine.storage.gradients.read(host.parameters[&tensor.buffer].0.id(), &mut gradient)
                    }
                }
                Transfer::copy(gradient.len()).run(
                    isa,
                    Rows { data: gradient[..].into(), starts: &[0] },
                    target.some(call..call + 1),
                );
            }
            Ok(())
        });
    }

    fn curvature<T: Real>(&self, _: &Backward<T>, context: &mut KernelContext) {
        context.fault = Some(Fault::MissingPass("curvature, because it is recomputed"));
    }

    fn loss_curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.curvature(batch, context);
    }
}

//! Elementwise formulas whose inputs are strided or broadcast.
//!
//! A program takes only contiguous runs. So a node is split into runs if those are long enough. Any other input is
//! *staged*: it is copied to scratch memory first, and its gradient is written there and then copied back.

use lockgrad_kernels::pointwise::{Port, Program};
use lockgrad_kernels::{Buffer, Isa, Layout, Real, Room, Rows, RowsMut, Sink, Transfer, Write};
use smallvec::SmallVec;

use crate::backend::cpu::kernel::get_list_slice;
use crate::backend::cpu::{Backward, BatchView, Forward, KernelContext};
use crate::ir::{Input, TensorType};

/// Shorter runs would leave most of each vector empty.
const MIN_RUN_LEN: usize = 8;

/// How a program accesses one input.
pub(super) struct InputAccess {
    pub operand: usize,
    pub needs_gradient: bool,
    offset: usize,
    runs: Layout,
    /// Whether each run repeats one element.
    repeats: bool,
    /// From the input to its staged copy.
    stage_value: Option<Transfer>,
    /// From the staged gradient to that of the operand. It also sums a broadcast, accurately.
    unstage_gradient: Option<Transfer>,
}

impl InputAccess {
    /// Returns the access to each of `inputs`, the offsets of the runs of `result`, and their length.
    pub fn plan(
        inputs: &[Input],
        result: &Layout,
        operands: &[&TensorType],
    ) -> (Vec<InputAccess>, Layout, usize) {
        let order = result.order();
        let split_into_runs = |is_staged: &dyn Fn(usize) -> bool| {
            let layouts =
                (0..inputs.len()).map(|index| if is_staged(index) { result } else { &inputs[index].layout });
            let mut layouts: Vec<Layout> =
                layouts.chain([result]).map(|layout| layout.permuted(&order)).collect();
            Layout::coalesce(&mut layouts);
            layouts.iter().map(Layout::split_last).collect::<Vec<_>>()
        };
        let unstaged = split_into_runs(&|_| false);
        let is_staged = |index: usize| {
            let (runs, (len, step)) = &unstaged[index];
            *step > 1
                || (runs.rank() > 0
                    && *len < MIN_RUN_LEN
                    && !inputs[index].layout.permuted(&order).is_contiguous())
        };
        let mut layouts = split_into_runs(&is_staged);
        let (result_runs, (len, _)) = layouts.pop().expect("the result is last");
        let make_access = |(index, (runs, (_, step))): (usize, (Layout, (usize, usize)))| {
            let Input { operand, offset, ref layout } = inputs[index];
            let needs_gradient = operands[operand].needs_gradient;
            let stage_value = is_staged(index).then(|| Transfer::new(layout, result, 1.0));
            let stages_gradient = needs_gradient && (stage_value.is_some() || layout.is_broadcast());
            let unstage_gradient = stages_gradient.then(|| Transfer::new(result, layout, 1.0));
            InputAccess {
                operand,
                needs_gradient,
                offset,
                runs,
                repeats: step == 0,
                stage_value,
                unstage_gradient,
            }
        };
        (layouts.into_iter().enumerate().map(make_access).collect(), result_runs, len)
    }

    pub fn is_staged(&self) -> bool {
        self.stage_value.is_some()
    }

    /// Returns where a program reads this input, whose rows have the index `operand` in the program.
    pub fn get_port(&self, operand: usize) -> Port {
        Port { operand, offset: if self.is_staged() { 0 } else { self.offset }, repeats: self.repeats }
    }

    /// Returns where a program writes the gradient of the input that it reads at `port`.
    pub fn get_gradient_port(&self, port: Port) -> Port {
        if self.unstage_gradient.is_some() { Port::dense(port.operand) } else { port }
    }
}

pub(super) struct StridedInputs {
    pub inputs: Vec<InputAccess>,
    pub result_runs: Layout,
    /// The index and the size of each operand whose gradient the inputs do not cover exactly once.
    pub untiled: Vec<(usize, usize)>,
}

/// Scratch memory, divided into regions that each have the layout of the batch's results.
struct StagingBuffer<'a, T> {
    memory: Sink<'a, T>,
    region_len: usize,
    used_len: usize,
    /// The offset of each node, and of each run, in a region.
    nodes: &'a [usize],
    runs: &'a [usize],
}

impl<'a, T: Real> StagingBuffer<'a, T> {
    fn take_region(&mut self) -> Sink<'a, T> {
        self.used_len += self.region_len;
        self.memory.range(self.used_len - self.region_len, self.region_len)
    }
}

impl StridedInputs {
    /// Stages the inputs that need it, and returns the runs of each input. `lists` has two more entries than the
    /// inputs.
    fn load_inputs<'a, T: Real, Pass>(
        &self,
        batch: &BatchView<'a, T, Pass>,
        (isa, len): (Isa, usize),
        temporary: &'a mut Buffer,
        lists: &'a mut [Vec<usize>],
    ) -> (StagingBuffer<'a, T>, SmallVec<Rows<'a, T>, 8>) {
        let [nodes, runs, lists @ ..] = lists else { unreachable!("there are at least two lists") };
        let size = self.result_runs.size() * len;
        let region_count = self
            .inputs
            .iter()
            .flat_map(|input| input.stage_value.iter().chain(&input.unstage_gradient))
            .count();
        nodes.clear();
        nodes.make_room(batch.node_count());
        nodes.extend((0..batch.node_count()).map(|node| node * size).filter(|_| region_count > 0));
        let (region_len, runs) = (batch.node_count() * size, self.result_runs.spread(nodes, runs));
        let memory = temporary.scratch(region_count * region_len);
        let mut staging = StagingBuffer { memory, region_len, used_len: 0, nodes, runs };
        let load_input = |(input, list): (&InputAccess, &'a mut Vec<usize>)| {
            let rows = batch.operand(input.operand);
            let Some(stage_value) = &input.stage_value else { return rows.split(&input.runs, list) };
            let copy =
                RowsMut { data: staging.take_region(), starts: staging.nodes, write: Write::Overwrite };
            stage_value.run(isa, rows.skip(input.offset), copy);
            Rows { starts: staging.runs, ..copy.rows() }
        };
        let inputs = self.inputs.iter().zip(lists).map(load_input).collect();
        (staging, inputs)
    }

    pub fn forward<T: Real>(
        &self,
        (program, len): (&Program, usize),
        batch: &Forward<T>,
        context: &mut KernelContext,
    ) {
        let lists = get_list_slice(&mut context.lists, 3 + self.inputs.len());
        let [result_list, input_lists @ ..] = lists else { unreachable!("there are at least three lists") };
        let (_, inputs) = self.load_inputs(batch, (context.isa, len), &mut context.temporary, input_lists);
        let outputs = [batch.output().split(&self.result_runs, result_list)];
        let size = (outputs[0].starts.len(), len);
        program.run(context.isa, size, &(&inputs[..], &outputs[..]), &[], &mut context.registers);
    }

    pub fn backward<T: Real>(
        &self,
        (program, len): (&Program, usize),
        batch: &Backward<T>,
        context: &mut KernelContext,
    ) {
        let lists = get_list_slice(&mut context.lists, 4 + 2 * self.inputs.len());
        let [result_list, upstream_list, lists @ ..] = lists else {
            unreachable!("there are at least four lists")
        };
        let (target_lists, input_lists) = lists.split_at_mut(self.inputs.len());
        let (mut staging, mut inputs) =
            self.load_inputs(batch, (context.isa, len), &mut context.temporary, input_lists);
        let upstream = batch.gradient().split(&self.result_runs, upstream_list);
        inputs.extend([batch.output().split(&self.result_runs, result_list), upstream]);

        let no_target = RowsMut { data: Sink::default(), starts: &[], write: Write::Add };
        let mut targets: SmallVec<_, 8> =
            (0..batch.arity()).map(|operand| batch.target(operand).unwrap_or(no_target)).collect();
        for &(operand, size) in &self.untiled {
            targets[operand] = targets[operand].for_adding(size);
        }
        let mut outputs = SmallVec::<RowsMut<T>, 8>::new();
        for (input, list) in self.inputs.iter().zip(target_lists) {
            outputs.push(match input.unstage_gradient {
                Some(_) => {
                    RowsMut { data: staging.take_region(), starts: staging.runs, write: Write::Overwrite }
                }
                None => targets[input.operand].split(&input.runs, list),
            });
        }
        program.run(
            context.isa,
            (upstream.starts.len(), len),
            &(&inputs[..], &outputs[..]),
            &[],
            &mut context.registers,
        );

        for (input, staged) in self.inputs.iter().zip(&outputs) {
            if let Some(unstage_gradient) = &input.unstage_gradient {
                let staged = Rows { starts: staging.nodes, ..staged.rows() };
                unstage_gradient.run(context.isa, staged, targets[input.operand].skip(input.offset));
            }
        }
    }
}

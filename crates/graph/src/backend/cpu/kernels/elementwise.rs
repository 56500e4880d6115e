//! The kernel of an elementwise formula: a compiled program for each pass.

use std::cell::OnceCell;
use std::cmp::Ordering;

use lockgrad_kernels::pointwise::{Bound, Operands, Port, Program, Terms};
use lockgrad_kernels::{Real, Rows, RowsMut};

use super::strided_inputs::{InputAccess, StridedInputs};
use crate::backend::cpu::{Backward, Forward, Kernel, KernelContext};
use crate::ir::{BackwardMode, Formula, Input, TensorType, aligned_stride};

pub(in crate::backend::cpu) struct ElementwiseKernel {
    formula: Formula,
    /// Where the programs read the inputs, the outputs and the outputs' gradients.
    ports: Vec<Port>,
    /// Where they write the gradient of each input that needs one.
    gradient_ports: Vec<Option<Port>>,
    forward: Program,
    /// By [`BackwardMode`]. Each is compiled on first use.
    backward: [OnceCell<Program>; 3],
    /// The number of elements in a contiguous run.
    run_len: usize,
    /// `None` if the programs can use the rows of the batch directly.
    strided: Option<StridedInputs>,
}

impl ElementwiseKernel {
    pub fn new(formula: &Formula, operands: &[&TensorType]) -> Self {
        let (inputs, result_runs, run_len) = InputAccess::plan(&formula.inputs, &formula.layout, operands);
        let is_tiled: Vec<bool> =
            (0..operands.len()).map(|index| is_tiled(formula, index, operands[index])).collect();
        let is_direct = result_runs.rank() == 0
            && inputs
                .iter()
                .all(|input| !input.is_staged() && (!input.needs_gradient || is_tiled[input.operand]));
        // Otherwise each input has rows of its own.
        let get_port = |(index, input): (usize, &InputAccess)| {
            input.get_port(if is_direct { input.operand } else { index })
        };
        let mut ports: Vec<Port> = inputs.iter().enumerate().map(get_port).collect();
        let gradient_ports = inputs
            .iter()
            .zip(&ports)
            .map(|(input, &port)| input.needs_gradient.then(|| input.get_gradient_port(port)))
            .collect();
        let stride = aligned_stride(formula.layout.size());
        let list_output_ports = |operand| {
            (0..formula.outputs.len())
                .map(move |index| Port { offset: index * stride, ..Port::dense(operand) })
        };
        let result = if is_direct { operands.len() } else { inputs.len() };
        ports.extend(list_output_ports(result).chain(list_output_ports(result + 1)));

        let mut terms = Terms::default();
        let stores: Vec<_> = list_output_ports(0).zip(formula.build_outputs(&mut terms)).collect();
        let forward = Program::new(&terms, &ports, &stores);
        let untiled = (0..operands.len()).filter(|&index| !is_tiled[index]);
        let untiled = untiled.map(|index| (index, operands[index].layout.size())).collect();
        let strided = (!is_direct).then_some(StridedInputs { inputs, result_runs, untiled });
        let (formula, backward) = (formula.clone(), Default::default());
        ElementwiseKernel { formula, ports, gradient_ports, forward, backward, run_len, strided }
    }

    pub fn is_small(&self) -> bool {
        self.strided.is_none()
            && self.formula.layout.size() > 0
            && self.forward.is_short(self.run_len)
            && self.get_backward_program(BackwardMode::Gradient).is_short(self.run_len)
    }

    #[inline(never)]
    pub fn bind_forward<'a, T: Real>(&'a self, group: &Forward<'a, T>) -> Bound<'a, T> {
        self.forward.bind(self.run_len, group)
    }

    #[inline(never)]
    pub fn bind_backward<'a, T: Real>(&'a self, group: &Backward<'a, T>) -> Bound<'a, T> {
        self.get_backward_program(BackwardMode::Gradient).bind(self.run_len, group)
    }

    #[inline]
    fn get_backward_program(&self, mode: BackwardMode) -> &Program {
        self.backward[mode as usize].get_or_init(|| {
            let mut terms = Terms::default();
            let gradients = self.gradient_ports.iter().zip(self.formula.build_gradients(&mut terms, mode));
            let stores: Vec<_> = gradients.filter_map(|(&port, gradient)| Some((port?, gradient))).collect();
            Program::new(&terms, &self.ports, &stores)
        })
    }

    fn run_mode<T: Real>(&self, mode: BackwardMode, batch: &Backward<T>, context: &mut KernelContext) {
        let program = self.get_backward_program(mode);
        match &self.strided {
            None => program.run(
                context.isa,
                (batch.node_count(), self.run_len),
                batch,
                &[],
                &mut context.registers,
            ),
            Some(strided) => strided.backward((program, self.run_len), batch, context),
        }
    }
}

/// Whether the inputs from operand `index` contain each of its elements once, so that they can overwrite its gradient.
fn is_tiled(formula: &Formula, index: usize, operand: &TensorType) -> bool {
    let mut inputs: Vec<&Input> = formula.inputs.iter().filter(|input| input.operand == index).collect();
    inputs.sort_by_key(|input| input.offset);
    let extend = |end, input: &&Input| {
        (input.offset == end && input.layout.is_dense()).then(|| end + input.layout.size())
    };
    inputs.iter().try_fold(0, extend) == Some(operand.layout.size())
}

impl Kernel for ElementwiseKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        match &self.strided {
            None => self.forward.run(
                context.isa,
                (batch.node_count(), self.run_len),
                batch,
                &[],
                &mut context.registers,
            ),
            Some(strided) => strided.forward((&self.forward, self.run_len), batch, context),
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.run_mode(BackwardMode::Gradient, batch, context);
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.run_mode(BackwardMode::Curvature, batch, context);
    }

    fn loss_curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.run_mode(BackwardMode::LossCurvature, batch, context);
    }

    fn count_staged_elements(&self) -> usize {
        let inputs = self.strided.iter().flat_map(|strided| &strided.inputs);
        self.formula.layout.size() * inputs.filter(|input| input.is_staged()).count()
    }
}

impl<'a, T: Real> Operands<'a, T> for Forward<'a, T> {
    #[inline(always)]
    fn input(&self, index: usize) -> Rows<'a, T> {
        self.operand(index)
    }

    #[inline(always)]
    fn output(&self, _: usize) -> RowsMut<'a, T> {
        self.output()
    }
}

/// The inputs are the operands, then the output, and then its gradient.
impl<'a, T: Real> Operands<'a, T> for Backward<'a, T> {
    #[inline(always)]
    fn input(&self, index: usize) -> Rows<'a, T> {
        match index.cmp(&self.arity()) {
            Ordering::Less => self.operand(index),
            Ordering::Equal => self.output(),
            Ordering::Greater => self.gradient(),
        }
    }

    /// A bound program has no write modes: it gets them with each run.
    #[inline(always)]
    fn output(&self, index: usize) -> RowsMut<'a, T> {
        self.get_gradient_rows(index, self.pass.write_modes.get(index).copied().flatten().unwrap_or_default())
    }
}

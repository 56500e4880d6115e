//! The ways to run a sample, which must differ in rounding only.

use lockgrad::ndarray::ArrayD;
use lockgrad::{Block, Fault, Graph, Isa, Mode, Padding, Parameter, Precision, Settings, Threads, Var};

use crate::inputs::{EXAMPLE_COUNT, Inputs, generate_seed};
use crate::samples::{MAX_OPERANDS, Sample};

/// An example's result and its upstream gradient.
type SeededResult<'g> = (Var<'g>, ArrayD<f64>);

#[derive(Clone, Copy, Debug)]
pub enum Execution {
    /// Node by node on one thread: the reference.
    Plain,
    Batched,
    Fused,
    Recomputed,
    Threaded,
    /// Dead values and gradients share memory, as on a large tape.
    MemoryReuse,
    /// The gradients are recorded as nodes.
    GradientNodes,
    /// The operands' axes lie in memory in reverse order.
    Transposed,
    /// Each element of an operand is followed in memory by a NaN.
    Gapped,
    InstructionSet(Isa),
}

impl Execution {
    /// Returns all but `Plain`.
    pub fn list_optimized() -> Vec<Execution> {
        use Execution::*;
        let narrower_sets = Isa::available().into_iter().skip(1).map(InstructionSet);
        [Batched, Fused, Recomputed, Threaded, MemoryReuse, GradientNodes, Transposed, Gapped]
            .into_iter()
            .chain(narrower_sets)
            .collect()
    }

    /// Returns a view with the same elements as `operand`, in this execution's layout.
    fn arrange_operand(self, operand: Var) -> Var {
        let rank = operand.shape().unwrap().len();
        match self {
            Execution::Transposed => {
                let order: Vec<usize> = (0..rank).rev().collect();
                operand.permute(&order).contiguous().permute(&order)
            }
            Execution::Gapped => {
                let shape = [operand.shape().unwrap(), &[1]].concat();
                operand.reshape(&shape).pad(&[0, 1], Padding::Constant(f64::NAN)).select(rank, 0)
            }
            // Unlike a leaf, a computed operand is freed if the op's gradient does not read it.
            Execution::MemoryReuse => -(-operand),
            _ => operand,
        }
    }
}

/// The results of each example, and the derivatives for each array of the inputs.
#[derive(Clone)]
pub struct Outcome {
    pub values: Vec<ArrayD<f64>>,
    pub gradients: Vec<ArrayD<f64>>,
    /// Empty for a recomputed block or a custom gradient, which have none.
    pub curvatures: Vec<ArrayD<f64>>,
}

/// Runs one sample in one way. It keeps its graph, so later runs meet used memory and cached plans.
pub struct Runner<'a> {
    sample: &'a Sample,
    pub execution: Execution,
    graph: Graph,
    block: Block<MAX_OPERANDS, 1>,
}

impl<'a> Runner<'a> {
    pub fn new(sample: &'a Sample, execution: Execution, precision: Precision) -> Self {
        let mut graph = Graph::with(Settings {
            mode: Mode::Train { seed: 1 },
            precision,
            batching: !matches!(execution, Execution::Plain),
            fusion: matches!(execution, Execution::Fused | Execution::Recomputed),
            isa: if let Execution::InstructionSet(isa) = execution { isa } else { Isa::default() },
        });
        graph.set_threads(&Threads::new(if matches!(execution, Execution::Threaded) { 3 } else { 1 }));
        if let Execution::MemoryReuse = execution {
            graph.force_memory_reuse();
        }
        let (function, operand_count) = (sample.function, sample.operands.len());
        // The negation gives an elementwise op something to fuse with.
        let block = Block::new("sample", move |operands: [Var; MAX_OPERANDS]| {
            [-function(&operands[..operand_count])]
        });
        let block = if matches!(execution, Execution::Recomputed) { block.recomputed() } else { block };
        Runner { sample, execution, graph, block }
    }

    /// Returns the leaf of each array of `inputs`, and each example's result with its upstream gradient.
    fn record(&mut self, inputs: &Inputs) -> (Vec<Var<'_>>, Vec<SeededResult<'_>>, Vec<Parameter>) {
        // A graph that has had to recompute a value would retain it from then on.
        if let Execution::MemoryReuse = self.execution {
            *self = Runner::new(self.sample, self.execution, self.graph.settings().precision);
        }
        self.graph.clear();
        let (g, mut parameters) = (&self.graph, Vec::new());
        let mut record_leaves = |arrays: &Vec<ArrayD<f64>>| match &arrays[..] {
            [shared] => vec![g.parameter(parameters.push_mut(Parameter::new("operand", shared).unwrap()))],
            all => all.iter().map(|array| g.variable(array)).collect(),
        };
        let leaves: Vec<Vec<Var>> = inputs.operands.iter().map(&mut record_leaves).collect();
        let record_example = |example: usize| {
            g.begin_example(0, example as u64);
            let [result] = self.block.call(std::array::from_fn(|index| {
                let leaves = &leaves[index % leaves.len()];
                self.execution.arrange_operand(leaves[example % leaves.len()])
            }));
            let shape = result.shape().unwrap_or_else(|error| panic!("{}: {error}", self.sample.source));
            (result, generate_seed(example, shape))
        };
        let results = (0..=EXAMPLE_COUNT).map(record_example).collect();
        (leaves.concat(), results, parameters)
    }

    pub fn run(&mut self, inputs: &Inputs) -> Outcome {
        let execution = self.execution;
        let (leaves, results, _parameters) = self.record(inputs);
        let g = leaves[0].graph();
        let gradients = if let Execution::GradientNodes = execution {
            read_values(record_gradients(&leaves, &results))
        } else {
            g.backward_from(&Vec::from_iter(results.iter().map(|(result, seed)| (*result, seed.view()))))
                .unwrap();
            leaves.iter().map(|leaf| leaf.grad_as().unwrap()).collect()
        };
        let values = read_values(results.iter().map(|result| result.0).collect());
        let squares: Vec<_> = results.iter().map(|(result, seed)| (*result, seed * seed)).collect();
        let curvatures = match g.backward_curvature_from(&Vec::from_iter(
            squares.iter().map(|(result, seed)| (*result, seed.view())),
        )) {
            Ok(()) => leaves.iter().map(|leaf| leaf.curvature_as().unwrap()).collect(),
            Err(error) if matches!(error.fault(), Fault::MissingPass(_)) => Vec::new(),
            Err(error) => panic!("{error}"),
        };
        Outcome { values, gradients, curvatures }
    }

    /// Returns the derivative of each example's result along `directions`, which has an array for each of the inputs.
    pub fn multiply_jacobian(&mut self, inputs: &Inputs, directions: &[ArrayD<f64>]) -> Vec<ArrayD<f64>> {
        let (leaves, results, _parameters) = self.record(inputs);
        let directions =
            leaves.iter().zip(directions).map(|(&leaf, direction)| (leaf, leaf.graph().constant(direction)));
        let directions = Vec::from_iter(directions);
        read_values(results.iter().map(|result| result.0.jvp(&directions)).collect())
    }

    /// Returns the Hessian of `Σ seed·result` times `directions`, which has an array for each of the inputs.
    pub fn multiply_hessian(&mut self, inputs: &Inputs, directions: &[ArrayD<f64>]) -> Vec<ArrayD<f64>> {
        let (leaves, results, _parameters) = self.record(inputs);
        let g = leaves[0].graph();
        let directions = directions.iter().map(|direction| g.constant(direction));
        let seeds: Vec<_> = record_gradients(&leaves, &results).into_iter().zip(directions).collect();
        read_values(g.gradients(&seeds, &leaves))
    }
}

fn record_gradients<'g>(leaves: &[Var<'g>], results: &[SeededResult<'g>]) -> Vec<Var<'g>> {
    let g = leaves[0].graph();
    g.gradients(&Vec::from_iter(results.iter().map(|(result, seed)| (*result, g.constant(seed)))), leaves)
}

fn read_values(nodes: Vec<Var>) -> Vec<ArrayD<f64>> {
    nodes[0].graph().evaluate(nodes.iter().copied()).unwrap();
    nodes.iter().map(|node| node.value_as().unwrap()).collect()
}

//! Generates seeded random programs that mix ops, attributes, shared operands, dead branches and a user's node.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lockgrad::ndarray::{ArrayD, ArrayViewD, ArrayViewMutD};
use lockgrad::{Call, Custom, Fault, Float, Graph, Mode, Node, Parameter, Shapes, Var};
use rand::RngExt;
pub use rand::rngs::Xoshiro256PlusPlus as Rng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use crate::steps;

pub const PARAMETERS: usize = 3;
pub const INPUTS: usize = 4;
pub const OUTPUTS: usize = 3;

struct Step {
    op: &'static str,
    args: Vec<usize>,
    attrs: Value,
}

/// Its values are the parameters, the inputs, and then the results of the steps.
pub struct Program {
    steps: Vec<Step>,
    pub outputs: [usize; OUTPUTS],
    /// The op `custom`, and the number of its forward and backward calls.
    custom: Custom,
    pub call_counts: Arc<[AtomicUsize; 2]>,
}

/// Negation, which counts its forward and backward calls.
struct CountingNode(Arc<[AtomicUsize; 2]>);

impl Node for CountingNode {
    fn shapes(&self, inputs: &[&[usize]]) -> Result<Shapes, Fault> {
        Ok(Shapes::of([inputs[0]]))
    }

    fn forward<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]) {
        self.0[0].fetch_add(1, Ordering::Relaxed);
        outputs[0] -= &inputs[0];
    }

    fn backward<T: Float>(&self, call: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        self.0[1].fetch_add(1, Ordering::Relaxed);
        gradients[0] -= &call.gradients[0];
    }

    fn curvature<T: Float>(&self, call: &Call<T>, curvatures: &mut [ArrayViewMutD<T>]) -> Result<(), Fault> {
        curvatures[0] += &call.gradients[0];
        Ok(())
    }

    fn record_backward<'g>(
        &self,
        _: &[Var<'g>],
        _: &[Var<'g>],
        gradients: &[Var<'g>],
    ) -> Option<Vec<Var<'g>>> {
        Some(vec![-gradients[0]])
    }
}

/// The parameters, and then each example's inputs. The last input of each example is a constant.
#[derive(Clone)]
pub struct Data(pub Vec<ArrayD<f64>>);

impl Data {
    pub fn random(rng: &mut Rng, n: usize, examples: usize) -> Self {
        let inputs = [vec![n], vec![n], vec![2, n], vec![n]];
        let shapes = [vec![n, n], vec![n], vec![4, n]]
            .into_iter()
            .chain(inputs.into_iter().cycle().take(examples * INPUTS));
        let reach = 2.0 / (n as f64).sqrt();
        Data(
            shapes
                .map(|shape| ArrayD::from_shape_simple_fn(shape, || rng.random_range(-reach..reach)))
                .collect(),
        )
    }

    pub fn is_constant(index: usize) -> bool {
        index >= PARAMETERS && (index - PARAMETERS) % INPUTS == INPUTS - 1
    }

    pub fn parameters(&self) -> Vec<Parameter> {
        self.0[..PARAMETERS].iter().map(|array| Parameter::new("parameter", array).unwrap()).collect()
    }

    pub fn leaves<'g>(&self, g: &'g Graph, parameters: &[Parameter]) -> Vec<Var<'g>> {
        let leaf = |(index, array)| match parameters.get(index) {
            Some(parameter) => g.parameter(parameter),
            None if Data::is_constant(index) => g.constant(array),
            None => g.variable(array),
        };
        self.0.iter().enumerate().map(leaf).collect()
    }
}

/// Some steps that may or may not fit the first `known` values.
fn propose(rng: &mut Rng, n: usize, known: usize) -> Vec<Step> {
    let mut value =
        || if rng.random() { known - 1 - rng.random_range(0..4) } else { rng.random_range(0..known) };
    let [a, b, c] = [value(), value(), value()];
    let [i, j, k] = [(); 3].map(|()| rng.random_range(0..3usize));
    let (weight, bias, table, none) = (0, 1, 2, || Value::Null);
    let mut pick = |ops: &[&'static str]| *ops.choose(rng).unwrap();
    let step = |op, args: &[usize], attrs| Step { op, args: args.to_vec(), attrs };
    let mut choices = vec![
        step(pick(&["pmult", "psub", "pdot", "padd"]), &[a, b], none()),
        step(pick(&["add", "sub", "mul"]), &[a, b], none()),
        step(pick(&["add", "mul"]), &[a, a], none()),
        step(pick(&["tanh", "sigmoid", "relu", "neg"]), &[a], none()),
        step(pick(&["tanh", "sigmoid", "half_merge", "detach"]), &[a], none()),
        step(pick(&["add", "mul", "rsub"]), &[a], json!({"other": i as f64 - 0.75})),
        step("padd", &[a, b, c, a], none()),
        step("custom", &[a], none()),
        step("dropout", &[a], none()),
        step("selection", &[a], json!({"start": i, "len": n / (j + 1)})),
        step("chead", &[a], json!({"len": n + i * 2})),
        step("concat", &[a, b], json!({"distance": i as isize - 1})),
        step("unconcat", &[a], json!({"widths": [n / 2, n - n / 2]})),
        step(pick(&["cat", "stack"]), &[a, b], json!({"axis": i})),
        step("select", &[a], json!({"axis": i, "index": j})),
        step("narrow", &[a], json!({"axis": i, "start": j, "len": k})),
        step("transpose", &[a], json!({"axes": [i, j]})),
        step("permute", &[a], json!({"axes": [i, j, k]})),
        step("windows", &[a], json!({"axis": i, "size": 2, "step": j})),
        step(pick(&["reshape", "broadcast_to"]), &[a], json!({"shape": [i, j, n]})),
        step("embedding", &[[table, a][k % 2]], json!({"indices": [i, j]})),
        step("linear", &[a, weight, [bias, b][k % 2]], none()),
        step("linear", &[a, [table, b][k % 2]], none()),
        step("matmul", &[[a, b], [weight, a], [a, weight]][k], none()),
        step(
            pick(&["sum", "mean", "max", "min", "logsumexp"]),
            &[a],
            json!({"axes": [i], "keepdim": j == 0}),
        ),
        step(pick(&["softmax", "log_softmax"]), &[a], json!({"axis": i})),
        step(
            "cross_entropy",
            &[a],
            json!({"target": &[i, j][..1 + k % 2], "label_smoothing": 0.25 * j as f64}),
        ),
        step("reshape", &[a], json!({"shape": &[[n, 1, 2], [1, 2, n], [2, 2, n]][k]})),
        step("broadcast_to", &[a], json!({"shape": [2 + i, 2, n]})),
        step("merge", &[a, b], json!({"axis": i, "groups": [[1, 0], [0, 0]]})),
        step("unfold", &[a], json!({"kernel": [1, 2], "stride": [1, j], "pads": [0, k, 1, 0]})),
        step("fold", &[a], json!({"output_size": [2, n], "kernel": [2, 1]})),
        step(
            "flat_merge",
            &[a, b],
            json!({"windows": [[1, 2], [1, 1]], "strides": [[[1, 1], [1, 1]], [[1, 1], [j, 2]]], "policy": "pad"}),
        ),
        step("conv1d", &[a, b], json!({"padding": [i], "stride": [j]})),
        step(pick(&["max_pool2d", "avg_pool2d"]), &[a], json!({"kernel_size": [1, 2], "stride": [1, j]})),
        step("interpolate", &[a], json!({"size": [i, n], "mode": "bilinear"})),
        step("pad", &[a], json!({"pad": [i, j], "mode": pick(&["constant", "replicate"])})),
        step(pick(&["batch_norm", "group_norm"]), &[a], json!({"num_groups": 1, "eps": 0.25})),
        step(
            pick(&["mse_loss", "binary_cross_entropy_with_logits"]),
            &[a, b],
            json!({"reduction": pick(&["mean", "none"])}),
        ),
        step(
            pick(&["huber_loss", "kl_div"]),
            &[a, b],
            json!({"reduction": "sum", "log_target": true, "delta": 0.3}),
        ),
        step("multi_margin_loss", &[a], json!({"target": &[i, j][..1 + k % 2], "p": 2, "margin": 0.7})),
        step("ctc_loss", &[a], json!({"target": [1 + i]})),
        step("crf_nll", &[a, weight, bias, b], json!({"tags": [i, j]})),
        step(pick(&["sin", "cos", "erf", "silu", "elu", "softplus"]), &[a], none()),
        step("gelu", &[a], json!({"approximate": pick(&["none", "tanh"])})),
        step(
            pick(&["abs", "leaky_relu", "clamp", "pow"]),
            &[a],
            json!({"min": -0.3, "max": 0.4, "exponent": 1 + i}),
        ),
        step(pick(&["maximum", "minimum", "logaddexp"]), &[a, b], none()),
        step("where", &[a, b], json!({"condition": {"shape": [2, 1], "data": [i % 2, j % 2]}})),
        step(pick(&["var", "prod", "flip"]), &[a], json!({"axes": [i], "correction": 0})),
        step(
            pick(&["cumsum", "topk", "index_select"]),
            &[a],
            json!({"axis": i, "k": j, "indices": [j, k, j]}),
        ),
        step("tile", &[a], json!({"reps": [i, j]})),
        step("gather", &[a], json!({"axis": k % 2, "index": {"shape": [1, 2], "data": [i, j]}})),
        step("scatter_add", &[a, b], json!({"axis": k % 2, "index": {"shape": [1, 2], "data": [i, j]}})),
        step("layer_norm", &[a, [bias, b][k % 2], c], json!({"normalized_shape": [n], "eps": 0.25})),
        step("rms_norm", &[a, bias], json!({"normalized_shape": [n], "eps": 0.25})),
        step("scaled_dot_product_attention", &[a, b, [a, b, c][k]], json!({"is_causal": i == 0})),
    ];
    // These need a positive operand.
    let (unary, choice) = (pick(&["log", "sqrt", "exp"]), rng.random_range(0..choices.len() + 2));
    match choice.checked_sub(choices.len()) {
        None => vec![choices.swap_remove(choice)],
        Some(0) => vec![step("sigmoid", &[a], none()), step(unary, &[known], none())],
        Some(_) => vec![step("sigmoid", &[a], none()), step("div", &[b, known], none())],
    }
}

impl Program {
    /// Returns a program whose values on `data` are of moderate size, without the `excluded_ops`.
    pub fn random(rng: &mut Rng, n: usize, data: &Data, excluded_ops: &[&str]) -> Self {
        let call_counts = Arc::<[AtomicUsize; 2]>::default();
        let custom = Custom::new("custom", CountingNode(call_counts.clone()));
        let (mut program, mut known) =
            (Program { steps: Vec::new(), outputs: [0; OUTPUTS], custom, call_counts }, PARAMETERS + INPUTS);
        let (mut g, parameters, length) = (Graph::new(), data.parameters(), rng.random_range(3..25));
        while program.steps.len() < length {
            let before = program.steps.len();
            program.steps.extend(propose(rng, n, known));
            g.clear();
            let values = program.record(&data.leaves(&g, &parameters)[..PARAMETERS + INPUTS], &mut drop);
            let tame = |value: &Var| {
                value.elements().is_ok_and(|all| all.len() < 4000 && all.iter().all(|x| x.abs() < 6.0))
            };
            if values[known..].iter().all(tame)
                && !program.steps[before..].iter().any(|step| excluded_ops.contains(&step.op))
            {
                known = values.len();
            } else {
                program.steps.truncate(before);
            }
        }
        program.outputs = [known - 1, known - rng.random_range(1..4), rng.random_range(0..known)];
        program
    }

    /// All the values, each of which is also shown to `visit` as it is recorded.
    pub fn record<'g>(&self, leaves: &[Var<'g>], visit: &mut dyn FnMut(Var<'g>)) -> Vec<Var<'g>> {
        let mut values = leaves.to_vec();
        for Step { op, args, attrs } in &self.steps {
            let args: Vec<Var> = args.iter().map(|&arg| values[arg]).collect();
            let results = match *op {
                "custom" => vec![self.custom.apply([args[0]])],
                "dropout" => vec![args[0].dropout(0.25)],
                _ => steps::record(leaves[0].graph(), op, &args, attrs)
                    .unwrap_or_else(|error| panic!("{error}")),
            };
            // A dead branch, whose NaN must stay where it is. In inference it would keep every value from being freed.
            if leaves[0].graph().settings().mode != Mode::Infer {
                visit((results[0] * 0.0 - 1.0).log() * results[0]);
            }
            visit(results[0]);
            values.extend(results);
        }
        values
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.steps.iter().try_for_each(|Step { op, args, attrs }| writeln!(f, "{op}{args:?} {attrs}"))?;
        write!(f, "outputs {:?}", self.outputs)
    }
}

//! Correct functions pass at kinks, ties and masks, when saturated, and at large and small scales.

use lockgrad::ndarray::ArrayD;
use lockgrad::{Custom, CustomGradient, Gradcheck, Graph, Pointwise, Var};
use rand::{RngExt, SeedableRng};

use crate::arrays::{Rng, random};
use crate::closure_node::{make_node, map_indices};

/// Returns the indices that sort `values`. Ties are ordered by a hash of the index, as an unstable sort may order them.
fn argsort(values: &[f64]) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..values.len()).collect();
    indices.sort_by(|&a, &b| values[a].total_cmp(&values[b]).then((a * 7 % 5).cmp(&(b * 7 % 5))));
    indices
}

fn make_sort() -> Custom {
    make_node(
        |x| argsort(&x[0]).into_iter().map(|index| x[0][index]).collect(),
        |context| {
            let mut gradient = vec![0.0; context.upstream.len()];
            argsort(&context.inputs[0])
                .into_iter()
                .zip(&context.upstream)
                .for_each(|(index, &g)| gradient[index] = g);
            vec![gradient]
        },
    )
}

/// `softmax(x + mask)`, where the mask is a constant.
fn make_masked_softmax() -> Custom {
    make_node(
        |x| {
            let logits = map_indices(x[0].len(), |i| x[0][i] + x[1][i]);
            let max = logits.iter().copied().fold(f64::MIN, f64::max);
            let sum: f64 = logits.iter().map(|logit| (logit - max).exp()).sum();
            logits.iter().map(|logit| (logit - max).exp() / sum).collect()
        },
        |context| {
            let (y, g) = (&context.output, &context.upstream);
            let mean: f64 = y.iter().zip(g).map(|(y, g)| y * g).sum();
            vec![map_indices(y.len(), |i| y[i] * (g[i] - mean))]
        },
    )
}

struct CustomNodes {
    sort: Custom,
    masked_softmax: Custom,
    /// Functions whose textbook formulas cancel when they saturate.
    activations: [Pointwise<1>; 6],
    maximum: Pointwise<2>,
    gated_product: CustomGradient<2, 1>,
}

impl CustomNodes {
    fn new() -> Self {
        CustomNodes {
            sort: make_sort(),
            masked_softmax: make_masked_softmax(),
            activations: [
                Pointwise::derived("gelu", |[x]| 0.5 * x * (1.0 + (x / 2f64.sqrt()).erf())),
                Pointwise::new("tanh", |[x]| x.tanh(), |_, y| [1.0 - y * y]),
                Pointwise::new("swish", |[x]| x * x.sigmoid(), |[x], y| [y + x.sigmoid() * (1.0 - y)]),
                Pointwise::derived("sech_squared", |[x]| x * (1.0 - x.tanh() * x.tanh())),
                Pointwise::derived("hard_swish", |[x]| {
                    x * (x + 3.0).maximum(x.constant(0.0)).minimum(x.constant(6.0))
                }),
                Pointwise::new("sigmoid", |[x]| x.sigmoid(), |_, y| [y * (1.0 - y)]),
            ],
            maximum: Pointwise::derived("maximum", |[a, b]| a.maximum(b)),
            gated_product: CustomGradient::new(
                "gated_product",
                |[a, b]| [a.sigmoid() * b],
                |[a, b], _, [g]| [g * b * a.sigmoid() * (-a).sigmoid(), g * a.sigmoid()],
            ),
        }
    }
}

const MODEL_COUNT: u64 = 16;

/// Records one of the models on a square matrix `w`, a vector `x` and a constant `mask` of the same length.
fn record_model<'g>(seed: u64, nodes: &CustomNodes, [w, x, mask]: [Var<'g>; 3]) -> Var<'g> {
    let (g, len): (&Graph, _) = (x.graph(), x.shape().unwrap()[0]);
    let activation = &nodes.activations[(seed / MODEL_COUNT) as usize % nodes.activations.len()];
    match seed % MODEL_COUNT {
        0 => w.matmul(w.matmul(x).relu()).relu().cross_entropy(0),
        1 => (w.matmul(x) + mask).log_softmax(0),
        2 => nodes.masked_softmax.apply([x, mask]) * x,
        3 => g.concat([nodes.sort.apply([w.flatten()]), nodes.sort.apply([x.relu()])]),
        4 => activation.apply([x]),
        5 => activation.apply([w.matmul(x)]).pdot(x),
        6 => nodes.maximum.apply([w, x]).abs().max(1),
        7 => nodes.gated_product.call([w.matmul(x), x])[0],
        8 => g.concat([x.softmax(0).sum(..).flatten() - 1.0, x - x.mean(..), w.psub(w).sum(0)]),
        9 => (w + x).layer_norm(&[len], None, None, 1e-5).gelu(),
        10 => (x * x + mask) * w.tanh(),
        11 => w.clamp(-1.0, 1.0).matmul(x.sigmoid()).huber_loss(x, 1.0, lockgrad::Reduction::Mean),
        12 => (w.matmul(w.t()) + mask).softmax(1).matmul(w).silu(),
        13 => g.concat([w.prod(0), w.logsumexp(1), w.var(0, 0), x.minimum(w.min(0))]),
        14 => (0..4).fold(x, |state, _| (w.matmul(state) / len as f64 + x).tanh()),
        _ => g.concat([x.leaky_relu(0.1) * x.greater(-x), w.norm(1), (x * x + 1e-8).log()]),
    }
}

/// `LOCKGRAD_SEEDS` sets the number of seeds, and `LOCKGRAD_FIRST_SEED` the first.
#[test]
fn correct_models_pass_for_every_seed() {
    let read_variable =
        |name, default: u64| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (first_seed, nodes) = (read_variable("LOCKGRAD_FIRST_SEED", 0), CustomNodes::new());
    let mut failures = Vec::new();
    for seed in first_seed..first_seed + read_variable("LOCKGRAD_SEEDS", 500) {
        let rng = &mut Rng::seed_from_u64(seed);
        let len = rng.random_range(2..6);
        let scale = [1e-9, 1e-4, 0.1, 1.0, 1.0, 3.0, 10.0, 40.0, 1e3, 1e6][rng.random_range(0..10)];
        // Integers are exactly on kinks and ties, and a small jitter moves them just beside those.
        let jitter = [0.0, 1e-12, 1e-7, 1.0, 1.0][rng.random_range(0..5)];
        let [w, x]: [ArrayD<f64>; 2] = [&[len, len][..], &[len]]
            .map(|shape| random(rng, shape).mapv(|x| ((2.0 * x).round() + jitter * x) * scale));
        let mask_value = [-1e4, -1e9, -1e30, f32::MIN.into()][rng.random_range(0..4)];
        let mask = map_indices(len, |index| if index == len - 1 { mask_value } else { 0.0 });
        let settings = Gradcheck { seed, second_order: seed % 7 == 0 && seed % MODEL_COUNT > 3 };
        let result =
            settings.run([&w, &x], |g, [w, x]| record_model(seed, &nodes, [w, x, g.constant(&mask)]));
        if let Err(error) = result {
            let model = seed % MODEL_COUNT;
            failures.push(format!("seed {seed}, model {model}, scale {scale:e}, jitter {jitter:e}: {error}"));
        }
    }
    assert!(failures.is_empty(), "{} false alarms:\n{}", failures.len(), failures.join("\n"));
}

//! The gradient check catches each kind of wrong node and blames the right one, and passes correct ones.

use std::sync::Mutex;

use lockgrad::ndarray::{Array1, Array2, ArrayD, ArrayViewD, ArrayViewMutD, Axis, Ix1, Ix2};
use lockgrad::prelude::*;
use lockgrad::{
    Call, Check, Custom, CustomGradient, Error, Fault, Float, Gradcheck, Mismatch, Node, Pointwise, Result,
    Shapes,
};
use rand::{RngExt, SeedableRng};

use crate::arrays::{Rng, for_each_seed, random};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    Sign,
    Factor,
    TransposedIndex,
    TailElement,
    MissingTerm,
    ForgottenInput,
    IgnoredGradient,
    IgnoredSecondOutput,
    Overwriting,
    NotANumber,
    OnlyForNegatives,
    StaleState,
    SpentState,
    BatchedForward,
    BatchedBackward,
    UnsquaredCurvature,
    SinglePrecision,
    RecordedBackward,
    DetachedInRecordedBackward,
}

/// `y = tanh(W·x) + x[0]`, and as a second output `x·x`. It saves the tanh.
struct Planted {
    flaw: Flaw,
    stash: Mutex<Vec<f64>>,
}

fn planted(flaw: Flaw) -> Custom {
    Custom::new("planted", Planted { flaw, stash: Mutex::default() })
}

fn vector<T: Float>(array: &ArrayViewD<T>) -> Array1<T> {
    array.view().into_dimensionality::<Ix1>().unwrap().to_owned()
}

fn matrix<T: Float>(array: &ArrayViewD<T>) -> Array2<T> {
    array.view().into_dimensionality::<Ix2>().unwrap().to_owned()
}

fn outer<T: Float>(a: &Array1<T>, b: &Array1<T>) -> Array2<T> {
    Array2::from_shape_fn((a.len(), b.len()), |(i, j)| a[i] * b[j])
}

impl Node for Planted {
    fn shapes(&self, inputs: &[&[usize]]) -> Result<Shapes, Fault> {
        Ok(Shapes::of([inputs[1], &[1]]).saving(inputs[1]))
    }

    fn forward<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]) {
        let (w, x) = (matrix(&inputs[0]), vector(&inputs[1]));
        let rounded =
            |z: T| if self.flaw == Flaw::SinglePrecision { T::of(f64::from(z.wide() as f32)) } else { z };
        let tanh = w.dot(&x).mapv(|z| rounded(z.tanh()));
        outputs[0].assign(&(&tanh + x[0]));
        outputs[1][0] = x.dot(&x);
        outputs[2].assign(&tanh);
        *self.stash.lock().unwrap() = tanh.iter().map(|tanh| tanh.wide()).collect();
    }

    fn backward<T: Float>(&self, call: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        let (w, x, mut dy) = (matrix(&call.inputs[0]), vector(&call.inputs[1]), vector(&call.gradients[0]));
        let (mut tanh, mut stash) = (vector(&call.outputs[2]), self.stash.lock().unwrap());
        match self.flaw {
            Flaw::StaleState => tanh = stash.iter().map(|&tanh| T::of(tanh)).collect(),
            Flaw::SpentState if stash.is_empty() => tanh.fill(T::zero()),
            Flaw::IgnoredGradient => dy.fill(T::one()),
            _ => {}
        }
        stash.retain(|_| self.flaw != Flaw::SpentState);
        let dz = &dy * &tanh.mapv(|tanh| T::one() - tanh * tanh);
        let (mut dw, mut dx) = (outer(&dz, &x), w.t().dot(&dz));
        match self.flaw {
            Flaw::Overwriting => dx[0] = dy.sum(),
            Flaw::MissingTerm => {}
            _ => dx[0] += dy.sum(),
        }
        if self.flaw != Flaw::IgnoredSecondOutput {
            dx.scaled_add(T::of(2.0) * call.gradients[1][0], &x);
        }
        match self.flaw {
            Flaw::Sign => dx = -dx,
            Flaw::Factor => dw *= T::of(1.001),
            Flaw::TransposedIndex => dw = outer(&x, &dz),
            Flaw::TailElement => dw[[x.len() - 1; 2]] = T::zero(),
            Flaw::ForgottenInput => dw.fill(T::zero()),
            Flaw::NotANumber => dx[1] = T::nan(),
            Flaw::OnlyForNegatives => {
                dx.zip_mut_with(&x, |dx, &x| *dx *= if x < T::zero() { T::of(0.9) } else { T::one() })
            }
            _ => {}
        }
        gradients[0].assign(&dw);
        gradients[1].assign(&dx);
    }

    fn curvature<T: Float>(&self, call: &Call<T>, curvatures: &mut [ArrayViewMutD<T>]) -> Result<(), Fault> {
        let (w, x, h) = (matrix(&call.inputs[0]), vector(&call.inputs[1]), vector(&call.gradients[0]));
        let slope = vector(&call.outputs[2]).mapv(|tanh| T::one() - tanh * tanh);
        let mut jacobian = w * slope.view().insert_axis(Axis(1));
        jacobian.column_mut(0).mapv_inplace(|slope| slope + T::one());
        let squares = if self.flaw == Flaw::UnsquaredCurvature { jacobian } else { jacobian.pow2() };
        curvatures[0].assign(&outer(&(&h * slope.pow2()), &x.pow2()));
        curvatures[1].assign(&(squares.t().dot(&h) + x.pow2() * T::of(4.0) * call.gradients[1][0]));
        Ok(())
    }

    fn forward_batch<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]) {
        for call in 0..inputs[0].len_of(Axis(0)) {
            let weights =
                inputs[0].index_axis(Axis(0), if self.flaw == Flaw::BatchedForward { 0 } else { call });
            let mut outputs: Vec<_> =
                outputs.iter_mut().map(|all| all.index_axis_mut(Axis(0), call)).collect();
            self.forward(&[weights, inputs[1].index_axis(Axis(0), call)], &mut outputs);
        }
    }

    fn backward_batch<T: Float>(&self, batch: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        for call in 0..batch.inputs[0].len_of(Axis(0)) - usize::from(self.flaw == Flaw::BatchedBackward) {
            let mut gradients: Vec<_> =
                gradients.iter_mut().map(|all| all.index_axis_mut(Axis(0), call)).collect();
            self.backward(&batch.at(call), &mut gradients);
        }
    }

    fn record_backward<'g>(
        &self,
        inputs: &[Var<'g>],
        outputs: &[Var<'g>],
        gradients: &[Var<'g>],
    ) -> Option<Vec<Var<'g>>> {
        let (&[w, x], n) = (inputs, inputs[1].shape().ok()?[0]) else { return None };
        // Reading the value cuts it off from what it depends on, which only a second derivative shows.
        let y = if self.flaw == Flaw::DetachedInRecordedBackward {
            x.graph().constant(&outputs[0].value_as::<f64>().ok()?)
        } else {
            outputs[0]
        };
        let tanh = y - x.select(0, 0);
        let dz = gradients[0] * (if self.flaw == Flaw::RecordedBackward { 2.0 } else { 1.0 } - tanh * tanh);
        let dx = dz.matmul(w) + gradients[0].sum(..).reshape(&[1]).chead(n) + 2.0 * x * gradients[1];
        Some(vec![dz.reshape(&[n, 1]) * x, dx])
    }
}

const FLAWS: [(Flaw, Check); 19] = [
    (Flaw::Sign, Check::Gradient),
    (Flaw::Factor, Check::Gradient),
    (Flaw::TransposedIndex, Check::Gradient),
    (Flaw::TailElement, Check::Gradient),
    (Flaw::MissingTerm, Check::Gradient),
    (Flaw::ForgottenInput, Check::Gradient),
    (Flaw::IgnoredGradient, Check::Gradient),
    (Flaw::IgnoredSecondOutput, Check::Gradient),
    (Flaw::Overwriting, Check::Gradient),
    (Flaw::NotANumber, Check::Gradient),
    (Flaw::OnlyForNegatives, Check::Gradient),
    (Flaw::StaleState, Check::BatchedGradient),
    (Flaw::SpentState, Check::Accumulation),
    (Flaw::BatchedForward, Check::BatchedValue),
    (Flaw::BatchedBackward, Check::BatchedGradient),
    (Flaw::UnsquaredCurvature, Check::Curvature),
    (Flaw::SinglePrecision, Check::Smoothness),
    (Flaw::RecordedBackward, Check::RecordedGradient),
    (Flaw::DetachedInRecordedBackward, Check::SecondOrder),
];

const THOROUGH: Gradcheck = Gradcheck { seed: 0, second_order: true };

/// Both outputs of `node`. It is called from one line, which an error must name.
fn both<'g>(node: &Custom, w: Var<'g>, x: Var<'g>) -> Var<'g> {
    w.graph().concat(node.call::<2, 2>([w, x]))
}
const LINE: u32 = line!() - 2;

fn mismatch(error: &Error) -> &Mismatch {
    let Fault::Mismatch(mismatch) = error.fault() else { panic!("{error}") };
    mismatch
}

fn assert_blamed(outcome: Result<lockgrad::Checked>, flaw: Flaw, check: Check) {
    let error = outcome.err().unwrap_or_else(|| panic!("{flaw:?} was not caught"));
    let blamed = (error.op(), error.location().file(), error.location().line(), mismatch(&error).check);
    assert_eq!(blamed, ("planted", file!(), LINE, check), "{flaw:?}: {error}");
}

#[test]
fn each_flaw_is_caught_and_blamed_in_a_small_and_in_a_large_node() {
    let rng = &mut Rng::seed_from_u64(1);
    for n in [4, 60] {
        let (w, x) = (random(rng, &[n, n]) / (n as f64).sqrt(), random(rng, &[n]));
        let check = |flaw| {
            let node = planted(flaw);
            THOROUGH.run([&w, &x], |_, [w, x]| both(&node, w, x))
        };
        check(Flaw::None).unwrap();
        FLAWS.into_iter().for_each(|(flaw, expected)| assert_blamed(check(flaw), flaw, expected));
        let error = check(Flaw::TailElement).unwrap_err();
        let Mismatch { tensor, element, got, expected, .. } = mismatch(&error);
        assert_eq!((tensor.as_str(), &element[..], *got), ("operand 0", &[n - 1, n - 1][..], 0.0));
        assert!(expected.abs() > 1e-3, "{error}");
    }
}

#[test]
fn each_flaw_is_caught_and_blamed_when_buried_in_a_model() -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let (words, lstm) = (Embedding::new(parameters, "words", 9, 5)?, Lstm::new(parameters, "lstm", 5, 6)?);
    let (mix, output) =
        (parameters.add("mix", &[6, 6], Init::XavierUniform)?, Linear::new(parameters, "output", 7, 3)?);
    let (before, innocent) = (mix.value(), planted(Flaw::None));
    let softsign = Pointwise::derived("softsign", |[x]| x / (1.0 + x.abs()));
    let check = |flaw| {
        let (node, mix) = (planted(flaw), mix.clone());
        let innocent = (innocent.clone(), softsign.clone());
        let block = Block::new("head", move |[h]| {
            let w = h.graph().parameter(&mix);
            let [h, _] = innocent.0.call([w, innocent.1.apply([h])]);
            [both(&node, w * (2.0 + h.mean(..)), h - 0.5).relu().dropout(0.2)]
        });
        THOROUGH.run([], |g, []| {
            let states = lstm.run([1, 5, 2, 5].map(|word| words.lookup(g, word)));
            g.padd(states.into_iter().map(|state| output.apply(block.call([state])[0]).cross_entropy(1)))
        })
    };
    assert_eq!(check(Flaw::None)?.elements, parameters.elements());
    FLAWS.into_iter().for_each(|(flaw, expected)| assert_blamed(check(flaw), flaw, expected));
    assert_eq!(mix.value(), before);
    Ok(())
}

#[test]
fn wrong_slopes_and_custom_gradients_are_blamed_by_name() {
    let x = [0.3, -1.2, 2.0];
    let slope = Pointwise::new("swish", |[x]| x * x.sigmoid(), |[x], _| [x.sigmoid()]);
    let block = Block::new("fused", move |[x]| [slope.apply([x.tanh()]).exp()]);
    assert_eq!(gradcheck([&x], |_, [x]| block.call([x])[0]).unwrap_err().op(), "swish");
    let square = CustomGradient::new("square", |[x]| [x * x], |[x], _, [gradient]| [gradient * x]);
    assert_eq!(gradcheck([&x], |_, [x]| square.call([x])[0]).unwrap_err().op(), "square");
}

#[test]
fn a_flaw_that_only_a_late_node_meets_is_still_blamed() {
    let capped = Pointwise::new("capped", |[x]| x * x, |[x], _| [(x - 20.0).if_positive(x, 2.0 * x)]);
    let error =
        gradcheck([&[1.0]], |g, [x]| g.padd((1..30).map(|scale| capped.apply([x * scale])))).unwrap_err();
    assert!(error.op() == "capped" && mismatch(&error).is_blamed, "{error}");
}

#[test]
fn a_number_that_was_read_from_the_graph_is_caught_although_no_node_is_guilty() {
    let error = gradcheck([&[1.0, 2.0]], |_, [x]| x / x.sum(..).scalar().unwrap()).unwrap_err();
    assert!(
        !mismatch(&error).is_blamed
            && mismatch(&error).tensor == "input 0"
            && error.location().file() == file!(),
        "{error}"
    );
    assert_eq!(gradcheck_model(|g| g.scalar(1.0)).unwrap_err().fault(), &Fault::NothingToCheck);
}

/// The greatest of each pair of neighbours. The first of equals wins.
struct PairMax;

impl Node for PairMax {
    fn shapes(&self, inputs: &[&[usize]]) -> Result<Shapes, Fault> {
        Ok(Shapes::of([&[inputs[0][0] - 1]]))
    }

    fn forward<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]) {
        (0..outputs[0].len()).for_each(|i| outputs[0][i] = inputs[0][i].max(inputs[0][i + 1]));
    }

    fn backward<T: Float>(&self, call: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        for (i, &gradient) in call.gradients[0].iter().enumerate() {
            gradients[0][i + usize::from(call.inputs[0][i + 1] > call.inputs[0][i])] += gradient;
        }
    }
}

#[test]
fn correct_nodes_raise_no_alarm_over_a_thousand_seeds_kinks_included() {
    let (node, pair_max) = (planted(Flaw::None), Custom::new("pair_max", PairMax));
    let leaky = Pointwise::derived("leaky", |[x]| x.if_positive(x, 0.1 * x).abs());
    let (mut seed, mut kinks) = (0, 0);
    for_each_seed(std::env::var("LOCKGRAD_SEEDS").map_or(1000, |count| count.parse().unwrap()), |rng, _| {
        let (n, scale) = (rng.random_range(2..6), 10f64.powi(rng.random_range(-3..3)));
        // Whole numbers lie exactly on kinks and ties, and the others just beside them.
        let rounding = [0.0, 1e-7, 1e-9, 1.0][rng.random_range(0..4)];
        let mut values =
            |shape: &[usize]| random(rng, shape).mapv(|x| ((2.0 * x).round() + rounding * x) * scale);
        let (w, x): (ArrayD<f64>, _) = (values(&[n, n]), values(&[n]));
        seed += 1;
        let checked =
            Gradcheck { seed, second_order: seed % 10 == 2 }.run([&w, &x], |g, [w, x]| match seed % 5 {
                0 => g.concat([pair_max.apply([x.relu()]), leaky.apply([x]), x.relu() - (-x).relu()]),
                1 => g.concat([
                    w.reshape(&[1, n, n]).max_pool2d(Window::new(2)).flatten(),
                    w.max(0).dropout(0.5),
                    x.min(..).flatten(),
                ]),
                2 => both(&node, w / scale, leaky.apply([x / scale])),
                3 => (w.matmul(x).relu() - x.detach() * x).log_softmax(0) + x.tanh().with_gradient_of(-x),
                _ => pair_max.apply([w.linear(w, x).relu().flatten()]).sigmoid() * x.pdot(x),
            });
        kinks += checked.unwrap().kinks;
    });
    assert!(kinks > 500, "only {kinks} kinks were met");
}

#[test]
fn a_model_of_a_million_parameters_is_checked_along_a_few_directions() -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let layers =
        [Linear::new(parameters, "first", 1000, 1000)?, Linear::new(parameters, "second", 1000, 10)?];
    let x = random(&mut Rng::seed_from_u64(1), &[4, 1000]);
    let checked = gradcheck_model(|g| {
        layers[1].apply(layers[0].apply(g.constant(&x)).relu()).cross_entropy([0, 3, 9, 3])
    })?;
    assert!(checked.elements > 1_000_000 && checked.directions < 100, "{checked}");
    Ok(())
}

#[test]
fn flaws_are_caught_at_any_scale_beside_masks_and_in_narrow_branches() {
    let wrong: [(Pointwise<1>, Vec<f64>); 8] = [
        (Pointwise::new("beside a mask", |[x]| x.tanh(), |_, y| [1.0 - y]), vec![0.3, -1e9, -1e9, -1e9]),
        (Pointwise::new("huge", |[x]| 1.0 / x, |_, y| [y * y]), vec![1e7, 3e7]),
        (Pointwise::new("tiny", |[x]| x * x * x, |[x], _| [-x * x]), vec![1e-7]),
        (Pointwise::new("offset", |[x]| x * x + 1e6, |[x], _| [2.1 * x]), vec![0.5, 1.0]),
        (Pointwise::new("dwarfed", |[x]| x.exp(), |[x], y| [x.if_positive(y, -y)]), vec![25.0, -1.0]),
        (
            Pointwise::new("near zero", |[x]| x.exp(), |[x], y| [(x.abs() - 1e-4).if_positive(y, -y)]),
            vec![5e-5, 1.0],
        ),
        (
            Pointwise::new(
                "clamped",
                |[x]| x.log(),
                |[x], _| [1.0 / (x - 1e-6).if_positive(x, x.constant(1e-6))],
            ),
            vec![1e-7, 0.5],
        ),
        (
            Pointwise::new("at zero", |[x]| x.tanh(), |[x], y| [x.abs().if_positive(1.0 - y * y, x)]),
            vec![0.0, 1.0],
        ),
    ];
    for (function, x) in wrong {
        let error = gradcheck([&x], |_, [x]| function.apply([x]))
            .err()
            .unwrap_or_else(|| panic!("{function:?} passed"));
        assert!(
            format!("{function:?}").contains(error.op()) && mismatch(&error).check == Check::Gradient,
            "{error}"
        );
    }
}

#[test]
fn masks_edges_of_domains_and_cancellation_raise_no_alarm() -> Result<()> {
    gradcheck([&[0.3, -0.5, 1.0]], |g, [x]| {
        let masked = x + g.constant(&[0.0, 0.0, f64::NEG_INFINITY]);
        g.concat([masked.log_softmax(0), masked.with_gradient_of(masked * 2.0).softmax(0)])
    })?;
    let acosh = Pointwise::derived("acosh", |[x]| (x + (x * x - 1.0).sqrt()).log());
    gradcheck([&[1.0 + 1e-6, 2.0]], |_, [x]| acosh.apply([x]))?;
    gradcheck([&[1.0 + 1e-8]], |_, [x]| (x - 1.0).log())?;
    gradcheck([&[1e-6, 2e-6]], |_, [x]| x.exp() - 1.0 - x)?;
    gradcheck([&[0.3, -0.5, 1.0]], |_, [x]| x.softmax(0).sum(..) - 1.0)?;
    assert_eq!(gradcheck([&[-1.0]], |_, [x]| x.log().tanh()).unwrap_err().op(), "log");
    Ok(())
}

/// Picks the element of a vector at an index. Its batched backward pass uses the first call's index for all.
struct Pick;

impl Node for Pick {
    fn shapes(&self, _: &[&[usize]]) -> Result<Shapes, Fault> {
        Ok(Shapes::of([&[1]]))
    }

    fn forward<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]) {
        outputs[0][0] = inputs[0][inputs[1][0].wide() as usize];
    }

    fn backward<T: Float>(&self, call: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        gradients[0][call.inputs[1][0].wide() as usize] = call.gradients[0][0];
    }

    fn backward_batch<T: Float>(&self, batch: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        let index = batch.inputs[1][[0, 0]].wide() as usize;
        gradients[0].index_axis_mut(Axis(1), index).assign(&batch.gradients[0].index_axis(Axis(1), 0));
    }
}

#[test]
fn a_batched_form_that_mixes_up_its_constants_is_blamed() {
    let pick = Custom::new("pick", Pick);
    let error = gradcheck([&[1.0, 2.0]], |g, [x]| {
        g.concat([0.0, 1.0].map(|index| pick.apply([x, g.constant(&[index])])))
    })
    .unwrap_err();
    assert_eq!((error.op(), mismatch(&error).check), ("pick", Check::BatchedGradient));
}

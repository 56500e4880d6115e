//! The curvature pass, against squared Jacobians and Hessians, and the optimizer that uses it.

#[path = "support/arrays.rs"]
mod arrays;

use approx::assert_relative_eq;
use arrays::{for_each_seed, random};
use lockgrad::ndarray::{ArrayD, arr1};
use lockgrad::nn::Sampling;
use lockgrad::prelude::*;
use lockgrad::{Activation, CrossEntropy, Fault, Interpolation, Padding};

type Function = for<'g> fn(&[Var<'g>]) -> Var<'g>;

/// The reference cases have no curvature for these, or none in such a layout.
const OPS: &[(&[&[usize]], Function)] = &[
    (&[&[3, 5, 2, 2], &[5], &[5]], |x| x[0].batch_norm(x[1], x[2], 1e-3).output),
    (&[&[6, 3], &[3], &[3]], |x| x[0].batch_norm(x[1], x[2], 1e-3).output),
    (&[&[2, 6, 3], &[6], &[6]], |x| x[0].group_norm(2, x[1], x[2], 1e-3)),
    (&[&[9, 2, 2], &[9]], |x| x[0].group_norm2d(3, x[1], None, 1e-3)),
    (&[&[9, 3, 3], &[18, 1, 2, 2], &[18]], |x| {
        x[0].conv2d(x[1], x[2], Window::new(2).padding([1, 0]).groups(9))
    }),
    (&[&[7, 2, 3]], |x| x[0].interpolate([5, 4], Interpolation::Bilinear { align_corners: false })),
    (&[&[7, 2, 3]], |x| x[0].pad(&[2, 2, 1, 1], Padding::Reflect)),
    (&[&[2, 7]], |x| x[0].avg_pool1d(Window::new(3).padding(1))),
    (&[&[2, 30, 30], &[3, 2, 2, 3], &[3]], |x| x[0].conv2d(x[1], x[2], Window::new([2, 3]).stride([3, 1]))),
    (&[&[2, 19]], |x| x[0].prod(1)),
    (&[&[3, 9]], |x| x[0].clamp(-2.0, 0.25).max(0)),
    (&[&[20]], |x| x[0].activate(&Activation::new(|x| x * x * x, |x, _| 3.0 * x * x))),
];

#[test]
fn curvature_from_given_values_is_the_squared_jacobian() {
    let mut ops = OPS.iter().cycle();
    for_each_seed(3 * OPS.len() as u64, |rng, g| {
        let (shapes, op) = ops.next().unwrap();
        let inputs: Vec<Var> = shapes.iter().map(|shape| g.variable(&random(rng, shape))).collect();
        let y = op(&inputs);
        let given = random(rng, y.shape().unwrap()).abs();
        let mut wants: Vec<ArrayD<f64>> = shapes.iter().map(|&shape| ArrayD::zeros(shape)).collect();
        for (index, &weight) in given.iter().enumerate() {
            g.zero_grad();
            y.flatten().select(0, index).backward().unwrap();
            for (want, input) in wants.iter_mut().zip(&inputs) {
                *want += &(input.grad_as::<f64>().unwrap().pow2() * weight);
            }
        }
        g.backward_curvature_from(&[(y, given.view())]).unwrap();
        for (want, input) in wants.iter().zip(&inputs) {
            assert_relative_eq!(&input.curvature_as().unwrap(), want, epsilon = 1e-10, max_relative = 1e-9);
        }
    });
}

/// Each takes scores `[4, 3]`.
const LOSSES: &[for<'g> fn(Var<'g>) -> Var<'g>] = &[
    |scores| scores.cross_entropy([2, 0, 1, 1]),
    |scores| scores.graph().padd((0..4).map(|row| scores.select(0, row).cross_entropy(row % 3))) / 4.0,
    |scores| {
        let weight = Some(scores.graph().constant(&[0.5, 2.0, 1.25]));
        let options =
            CrossEntropy { weight, ignore_index: Some(9), label_smoothing: 0.25, reduction: Reduction::None };
        scores.cross_entropy_with([2, 9, 0, 1], options).pdot(scores.graph().constant(&[1.0, 2.0, 3.0, 4.0]))
    },
    |scores| scores.mse_loss(scores.graph().full(&[4, 3], 0.5), Reduction::Mean) * 3.0 + scores.sum(..),
    |scores| {
        let block =
            Block::new("loss", |[x]| [(x * 2.0).mse_loss(x.graph().zeros(&[4, 3]), Reduction::None) * 0.5]);
        block.call([scores])[0].sum(..) + scores.cross_entropy([0; 4])
    },
];

#[test]
fn from_a_loss_one_linear_layer_gets_the_diagonal_of_the_hessian() {
    const STEP: f64 = 1e-5;
    let mut losses = LOSSES.iter().cycle();
    for_each_seed(2 * LOSSES.len() as u64, |rng, g| {
        let (loss, x, values) =
            (losses.next().unwrap(), g.constant(&random(rng, &[4, 5])), random(rng, &[3, 5]));
        let slope = |index: [usize; 2], step: f64| {
            let mut moved = values.clone();
            moved[index] += step;
            let weight = g.variable(&moved);
            loss(x.linear(weight, None)).backward().unwrap();
            weight.grad_as::<f64>().unwrap()[index]
        };
        let bend = |index| (slope(index, STEP) - slope(index, -STEP)) / (2.0 * STEP);
        let want = ArrayD::from_shape_fn(values.shape(), |at| bend([at[0], at[1]]));

        let parameter = Parameter::new("weight", &values).unwrap();
        let (weight, total) = (g.parameter(&parameter), loss(x.linear(g.parameter(&parameter), None)));
        total.backward().unwrap();
        let gradient = weight.grad_as::<f64>().unwrap();
        total.backward_curvature().unwrap();
        assert_relative_eq!(weight.curvature_as::<f64>().unwrap(), want, epsilon = 1e-7);
        assert_eq!(weight.grad_as::<f64>().unwrap(), gradient, "the gradient is not counted twice");
        total.backward().unwrap();
        assert_relative_eq!(weight.grad_as::<f64>().unwrap(), gradient * 2.0, epsilon = 1e-12);
    });
}

#[test]
fn a_value_without_a_loss_node_has_no_curvature_to_give() {
    let g = Graph::new();
    let x = g.variable(&[1.0, 2.0]);
    assert_eq!(x.pdot(x).backward_curvature().unwrap_err().fault(), &Fault::NoLossNode);
    x.pdot(x).backward().expect("the tape is not spoilt");
}

#[test]
fn sdlm_divides_by_the_mean_curvature_of_its_latest_sample() -> lockgrad::Result<()> {
    for threads in [1, 3] {
        let weight = Parameter::new("weight", &arr1(&[1.0f64]))?;
        let optimizer = Sdlm { sampling: Sampling { size: 5, every: 9 }, ..Sdlm::new(0.1) };
        let mut trainer = Trainer::new(optimizer).with_threads(threads);
        // The loss (w·x)² has the curvature 2x². Each batch comes with the examples that its step should average.
        let steps: [(&[f64], &[f64]); 5] = [
            (&[1.0, 2.0, 3.0], &[1.0, 2.0, 3.0]),
            (&[0.5, 4.0], &[1.0, 2.0, 3.0, 0.5, 4.0]),
            (&[1.0, 1.0, 2.0, 2.0], &[1.0, 2.0, 3.0, 0.5, 4.0]),
            (&[3.0], &[1.0, 2.0, 3.0, 0.5, 4.0]),
            (&[1.0, 0.5, 1.5, 2.0], &[3.0, 1.0, 0.5, 1.5, 2.0]),
        ];
        let (mut want, curvature) = (1.0, |xs: &[f64]| 2.0 * arr1(xs).pow2().mean().unwrap());
        for (batch, sample) in steps {
            trainer.step(batch, |g, &x| {
                (g.parameter(&weight) * g.scalar(x)).mse_loss(g.zeros(&[1]), Reduction::Sum)
            })?;
            want -= 0.1 * want * curvature(batch) / (curvature(sample) + 0.02);
            assert_relative_eq!(weight.value_as::<f64>()[0], want, max_relative = 1e-5);
        }
    }
    Ok(())
}

#[test]
fn sdlm_refuses_to_step_without_curvature() -> lockgrad::Result<()> {
    let (mut g, weight) = (Graph::new(), Parameter::new("weight", &[1.0f32])?);
    (g.parameter(&weight) * 2.0).backward()?;
    assert!(
        Optimizer::new(Sdlm::new(0.1)).step(g.finish()).unwrap_err().to_string().contains("no curvature")
    );
    assert_eq!(weight.value()[0], 1.0);
    Ok(())
}

#[test]
fn terms_without_a_loss_node_add_nothing_and_squares_never_cancel() -> lockgrad::Result<()> {
    let g = Graph::new();
    let w = g.variable(&[0.0, 1.0]);
    (w.mse_loss(g.zeros(&[2]), Reduction::Sum) + w.sqrt().sum(..) + w.pdot(g.constant(&[1e20, 1.0])))
        .backward_curvature()?;
    assert_eq!(w.curvature()?, arr1(&[2.0, 2.0]).into_dyn());

    // Wide enough for Winograd's method, with only the top row lit.
    let image =
        ArrayD::from_shape_fn(
            vec![24, 16, 16],
            |at| if at[1] == 0 { (at[0] * at[2] % 251) as f32 } else { 0.0 },
        );
    let weight = g.variable(&ArrayD::<f32>::ones(vec![24, 24, 3, 3]));
    let given = ArrayD::from_shape_fn(image.shape(), |at| (at[0] + 3 * at[1] + 7 * at[2]) as f32 / 13.0);
    g.backward_curvature_from(&[(
        g.constant(&image).conv2d(weight, None, Window::new(3).padding(1)),
        given.view(),
    )])?;
    assert!(weight.curvature()?.indexed_iter().all(|(at, &h)| if at[2] == 2 { h == 0.0 } else { h >= 0.0 }));
    Ok(())
}

#[test]
fn sdlm_keeps_its_weights_finite_and_does_not_depend_on_the_threads() -> lockgrad::Result<()> {
    let weight = Parameter::new("weight", &lockgrad::ndarray::array![[1e-20f32]])?;
    let trainer = |threads| Trainer::new(Sdlm::new(0.01)).with_threads(threads);
    fn squared<'g>(x: Var<'g>) -> Var<'g> {
        x.flatten().mse_loss(x.graph().full(&[1], 2.0), Reduction::Sum)
    }
    let error = trainer(1)
        .step(&[1e22], |g, &x| squared(g.constant(&[x]).linear(g.parameter(&weight), None).tanh()))
        .unwrap_err();
    assert!(error.to_string().contains("not finite") && weight.value()[[0, 0]] == 1e-20, "{error}");
    trainer(1).step(&[()], |g, ()| squared(g.parameter(&weight)) * -0.01)?;
    assert_relative_eq!(weight.value()[[0, 0]], -0.02);
    trainer(2).step(
        &[true, false],
        |g, &has_loss| if has_loss { squared(g.parameter(&weight)) } else { g.scalar(0.0) },
    )?;
    Ok(())
}

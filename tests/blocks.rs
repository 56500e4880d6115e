//! Blocks and activations of one's own. tests/random_graphs.rs also runs whole random programs as blocks.

use approx::assert_relative_eq;
use lockgrad::ndarray::{Array1, array};
use lockgrad::prelude::*;
use lockgrad::{Activation, Fault, Mode, Result};

#[test]
fn a_cell_is_one_node_and_its_calls_batch() -> Result<()> {
    let cell = Block::new("cell", |[gates, memory]| {
        let [keep, new] = gates.chunks();
        let memory = keep.sigmoid() * memory + (1.0 - keep.sigmoid()) * new.tanh();
        [memory.tanh(), memory]
    });
    let g = Graph::new();
    let outputs = [0.0, 1.0, 2.0].map(|memory| cell.call([g.constant(&[0.0; 4]), g.constant(&[memory; 2])]));
    g.evaluate(outputs.into_iter().flatten())?;
    assert_eq!(g.batches(), [("cell", 3)]);
    assert_relative_eq!(outputs[2][0].elements()?, &[1f32.tanh(); 2][..]);
    Ok(())
}

#[test]
fn blocks_from_one_closure_keep_their_own_captures() -> Result<()> {
    let [double, triple] = [2.0, 3.0].map(|factor| Block::new("scale", move |[x]| [x * factor]));
    let g = Graph::new();
    let x = g.constant(&[1.0]);
    assert_eq!([double.call([x])[0].scalar()?, triple.call([x])[0].scalar()?], [2.0, 3.0]);
    Ok(())
}

#[test]
fn a_block_may_hold_parameters_constants_and_other_blocks() -> Result<()> {
    let weight = Parameter::new("weight", &array![[1.0f32, 2.0]])?;
    let (captured, square) = (weight.clone(), Block::new("square", |[x]| [x * x]));
    let block = Block::new("layer", move |[x]| {
        let g = x.graph();
        square.call([(x + g.constant(&[1.0, 0.0])).linear(g.parameter(&captured), None)])
    });
    let mut g = Graph::new();
    // The second tape replays the first one's trace, and must see the new weight.
    for (loss, gradient) in [(16.0, array![[16.0, 8.0]]), (4.0, array![[8.0, 4.0]])] {
        let [y] = block.call([g.constant(&[1.0, 1.0])]);
        y.backward()?;
        assert_eq!((y.scalar()?, g.parameter(&weight).grad()?), (loss, gradient.into_dyn()));
        g.clear();
        weight.set(&array![[0.0, 2.0]])?;
    }
    Ok(())
}

#[test]
fn an_unused_output_leaks_no_nan() -> Result<()> {
    let block = Block::new("pair", |[x]| [x * 2.0, (x - 1.0).sqrt()]);
    let g = Graph::new();
    let x = g.variable(&[0.0, 1.0]);
    block.call([x])[0].sum(..).backward()?;
    assert_eq!(x.grad()?, array![2.0, 2.0].into_dyn());
    Ok(())
}

#[test]
fn dropout_in_a_block_follows_the_mode_and_draws_as_it_would_outside() -> Result<()> {
    let (block, ones) = (Block::new("noisy", |[x]| [x.dropout(0.5) * 2.0]), Array1::<f32>::ones(64));
    let (mut inside, outside) = (Graph::training(7), Graph::training(7));
    for _ in 0..2 {
        assert_eq!(
            block.call([inside.constant(&ones)])[0].value()?,
            (outside.constant(&ones).dropout(0.5) * 2.0).value()?
        );
    }
    inside.set_mode(Mode::Evaluate);
    assert_eq!(block.call([inside.constant(&ones)])[0].elements()?, [2.0; 64]);
    Ok(())
}

#[test]
fn a_block_cannot_read_values() {
    let block = Block::new("peek", |[x]| [x * x.scalar().unwrap_or(0.0)]);
    let g = Graph::new();
    assert_eq!(*block.call([g.constant(&[1.0])])[0].scalar().unwrap_err().fault(), Fault::ReadInBlock);
}

#[test]
fn activate_is_tanh_by_default_and_takes_any_function() -> Result<()> {
    let elu =
        Activation::new(|x| x.if_positive(x, x.exp() - 1.0), |x, y| x.if_positive(x.constant(1.0), y + 1.0));
    let inputs = Array1::<f32>::linspace(-3.0, 3.0, 37);
    let elu_by_hand = |x: f32| if x > 0.0 { (x, 1.0) } else { (x.exp_m1(), x.exp()) };
    let tanh_by_hand = |x: f32| (x.tanh(), x.cosh().powi(-2));
    let g = Graph::new();
    for (activation, by_hand) in
        [(elu, &elu_by_hand as &dyn Fn(f32) -> (f32, f32)), (Activation::default(), &tanh_by_hand)]
    {
        let x = g.variable(&inputs);
        let y = x.activate(&activation);
        y.sum(..).backward()?;
        assert_relative_eq!(y.value()?, inputs.mapv(|x| by_hand(x).0).into_dyn(), epsilon = 1e-6);
        assert_relative_eq!(x.grad()?, inputs.mapv(|x| by_hand(x).1).into_dyn(), epsilon = 1e-6);
    }
    Ok(())
}

#[test]
fn an_infinite_gradient_does_not_cross_the_flat_side_of_relu() -> Result<()> {
    let g = Graph::new();
    let x = g.variable(&[-1.0, 4.0]);
    x.relu().sqrt().sum(..).backward()?;
    assert_eq!(x.grad()?, array![0.0, 0.25].into_dyn());
    Ok(())
}

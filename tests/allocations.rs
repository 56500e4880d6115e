//! A warm training step makes no heap allocation for each node.

use allocation_counter::measure;
use lockgrad::prelude::*;

#[test]
fn a_warm_step_allocates_as_often_for_a_long_example_as_for_a_short_one() -> lockgrad::Result<()> {
    let parameters = &mut Parameters::new(1);
    let (words, lstm) =
        (Embedding::new(parameters, "words", 50, 20)?, Lstm::new(parameters, "lstm", 20, 24)?);
    let output = Linear::new(parameters, "output", 48, 5)?;
    let mut trainer = Trainer::new(Adam::new(0.01)).with_threads(1);
    let mut allocations = |len: usize| {
        let step = || {
            let losses = trainer.step(&[len, len / 2, len], |g, &len| {
                let (mut state, mut loss) = (None, g.scalar(0.0));
                for position in 0..len {
                    let x = words.lookup(g, position % 50).dropout(0.1) + g.constant(&[0.5; 20]);
                    let next = lstm.step(x, state);
                    state = Some(next);
                    let features =
                        g.stack([next.hidden * 0.5, next.memory.relu()], 1).softmax(0).reshape(&[48]);
                    loss = loss
                        + output.apply(features).cross_entropy(position % 5)
                        + features.selection(1, 9).max(..);
                }
                loss
            });
            losses.unwrap();
        };
        measure(step).count_total
    };
    assert!(allocations(2000) > 100, "a cold step does allocate");
    // The second tape of one length is copied, in case more follow.
    allocations(20);
    allocations(20);
    let (short, long) = (allocations(20), allocations(2000));
    assert_eq!(long, short);
    assert!(short < 30, "{short} allocations");
    Ok(())
}

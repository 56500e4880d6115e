//! A binary Tree-LSTM on the Stanford Sentiment Treebank, with a loss at every node.

use lockgrad::Fault;
use lockgrad::data::trees::{self, Under};
use lockgrad::prelude::*;

use crate::protocol::{Tensors, run};
use crate::{Options, Variant};

fn leaf_cell<'g>([gates]: [Var<'g>; 1]) -> [Var<'g>; 2] {
    let [input, output, update] = gates.chunks();
    let memory = input.sigmoid() * update.tanh();
    [output.sigmoid() * memory.tanh(), memory]
}

fn inner_cell<'g>([gates, left, right]: [Var<'g>; 3]) -> [Var<'g>; 2] {
    let [input, output, update, keep_left, keep_right] = gates.chunks();
    let memory = input.sigmoid() * update.tanh() + keep_left.sigmoid() * left + keep_right.sigmoid() * right;
    [output.sigmoid() * memory.tanh(), memory]
}

pub fn race(options: &Options) -> anyhow::Result<()> {
    let mut words = Vocabulary::new();
    let trees = trees::read(options.data.join("sst/train.txt"))?.into_iter();
    let trees = trees.map(|tree| tree.try_map(|label| label.parse::<usize>(), |word| words.add(word)));
    let trees = trees.collect::<Result<Vec<_>, _>>()?;

    let mut tensors = Tensors::default();
    let embedding = tensors.embedding(words.len(), 128)?;
    let (leaf, inner, output) =
        (tensors.linear(384, 128)?, tensors.linear(640, 256)?, tensors.linear(5, 128)?);
    let (leaf_block, inner_block) = (Block::new("leaf", leaf_cell), Block::new("inner", inner_cell));
    let plain = options.variant == Variant::Plain;

    run(options, (&tensors, Sgd::new(0.01)), &trees, |g, tree| {
        let mut losses = Vec::with_capacity(tree.size());
        tree.fold(|&label, under: Under<usize, [Var; 2]>| {
            let [hidden, memory] = match under {
                Under::Word(&word) => {
                    let operands = [leaf.apply(embedding.lookup(g, word))];
                    if plain { leaf_cell(operands) } else { leaf_block.call(operands) }
                }
                Under::Children(&[[left, left_memory], [right, right_memory]]) => {
                    let operands = [inner.apply(g.concat([left, right])), left_memory, right_memory];
                    if plain { inner_cell(operands) } else { inner_block.call(operands) }
                }
                Under::Children(_) => {
                    [g.refuse("tree-lstm", Fault::Argument("a tree is not binary".into()), &[]); 2]
                }
            };
            losses.push(output.apply(hidden).cross_entropy(label));
            [hidden, memory]
        });
        g.padd(losses)
    })
}

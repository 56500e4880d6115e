//! The workloads of benches/race/README.md in burn, on its Flex backend.

#[path = "../../common.rs"]
mod common;

use burn::module::Param;
use burn::nn::{Linear, loss::CrossEntropyLossConfig};
use burn::optim::{AdamConfig, GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::activation::{self, relu, softmax};
use burn::tensor::module::{self, layer_norm};
use common::{Args, CONTEXT, ConvShape, Forest, GELU, Images, Packed, Sentences, Text, Weights, WordTable};
use std::convert::Infallible;

fn main() {
    common::launch(|args| match args.workload.as_str() {
        "tree-lstm" => tree_lstm(args),
        "tagger" => tagger(args),
        "node-chain" => node_chain(args),
        "mlp" | "lenet" | "convnet" => vision(args),
        "char-lstm" => char_lstm(args),
        "transformer" => transformer(args),
        _ => common::unsupported(args),
    })
}

fn device() -> Device {
    Device::flex().autodiff()
}

fn floats<const D: usize>(values: Vec<f32>, shape: [usize; D]) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values, shape), &device())
}

fn indices(values: &[u32]) -> Tensor<1, Int> {
    Tensor::from_data(TensorData::new(values.iter().map(|&v| v as i32).collect(), [values.len()]), &device())
}

fn rows(x: Tensor<2>, which: &[u32]) -> Tensor<2> {
    x.select(0, indices(which))
}

fn param<const D: usize>(values: Vec<f32>, shape: [usize; D]) -> Param<Tensor<D>> {
    Param::from_tensor(floats(values, shape))
}

fn tensor<const D: usize>(w: &mut Weights, shape: [usize; D]) -> Param<Tensor<D>> {
    param(w.values(&shape), shape)
}

fn linear(w: &mut Weights, outputs: usize, inputs: usize) -> Linear {
    Linear { weight: param(w.transposed(outputs, inputs), [inputs, outputs]), bias: Some(tensor(w, [outputs])) }
}

/// Splits axis 1 by repeated halving, because the gradient of every `narrow` is as large as its source.
fn split(x: Tensor<3>, sizes: &[usize]) -> Vec<Tensor<3>> {
    if sizes.len() == 1 {
        return vec![x];
    }
    let (left, right) = sizes.split_at(sizes.len() / 2);
    let middle = left.iter().sum();
    let mut parts = split(x.clone().narrow(1, 0, middle), left);
    parts.extend(split(x.narrow(1, middle, right.iter().sum()), right));
    parts
}

/// From this many elements on, a few operations around `exp` cost less than the library's `sigmoid`, which
/// branches on the sign of each element, and less than its `tanh`.
const LARGE: usize = 1024;

/// `1 / (1 + exp(x))`.
fn falling<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    (x.exp() + 1.0).recip()
}

fn sigmoid<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if x.shape().num_elements() < LARGE { activation::sigmoid(x) } else { falling(-x) }
}

fn tanh<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if x.shape().num_elements() < LARGE { x.tanh() } else { falling(x * -2.0) * 2.0 - 1.0 }
}

/// The same function as `gelu_approximate`, which calls `powf` and `tanh` in both passes.
fn gelu(x: Tensor<2>) -> Tensor<2> {
    x.clone() * falling(x.clone() * (x.clone() * x * -GELU[1] - GELU[0]))
}

fn cross_entropy(scores: Tensor<2>, labels: &[u32]) -> Tensor<1> {
    CrossEntropyLossConfig::new().init(&device()).forward(scores, indices(labels))
}

/// The new `h` and `c` of an LSTM whose four gates lie along `axis`.
fn lstm_cell<const D: usize>(gates: Tensor<D>, axis: usize, old: Option<Tensor<D>>) -> (Tensor<D>, Tensor<D>) {
    let size = gates.dims()[axis] / 4;
    let gate = |n| gates.clone().narrow(axis, n * size, size);
    let mut c = sigmoid(gate(0)) * tanh(gate(2));
    if let Some(old) = old {
        c = c + sigmoid(gate(1)) * old;
    }
    (sigmoid(gate(3)) * tanh(c.clone()), c)
}

/// Both directions run together: tensors are `[direction, row, feature]`.
#[derive(Module, Debug)]
struct BiLstm {
    input: Param<Tensor<3>>,
    recurrent: Param<Tensor<3>>,
    bias: Param<Tensor<3>>,
}

impl BiLstm {
    fn new(w: &mut Weights, hidden: usize, inputs: usize) -> Self {
        let [input, recurrent, bias] = w.bilstm(hidden, inputs).map(|(values, shape)| param(values, shape));
        Self { input, recurrent, bias }
    }

    fn forward(&self, x: Tensor<2>, packed: &Packed) -> Tensor<2> {
        let x = rows(x, &packed.inputs).reshape([2, packed.inputs.len() as i32 / 2, -1]);
        let steps = split(x.matmul(self.input.val()) + self.bias.val(), &packed.sizes);
        let (mut states, mut cell) = (Vec::<Tensor<3>>::new(), None);
        for (mut gates, &running) in steps.into_iter().zip(&packed.sizes) {
            let shrink = |x: Tensor<3>| if x.dims()[1] == running { x } else { x.narrow(1, 0, running) };
            if let Some(h) = states.last() {
                gates = shrink(h.clone()).matmul(self.recurrent.val()) + gates;
            }
            let (h, c) = lstm_cell(gates, 2, cell.map(shrink));
            states.push(h);
            cell = Some(c);
        }
        rows(Tensor::cat(states, 1).flatten(0, 1), &packed.outputs).reshape([packed.outputs.len() as i32 / 2, -1])
    }
}

/// Convolution, max-pooling and ReLU on `[channel * y * x, batch]`, as a matrix product over gathered patches,
/// which trains faster than `conv2d` and `max_pool2d`.
#[derive(Module, Debug)]
struct Conv {
    weight: Param<Tensor<2>>,
    bias: Param<Tensor<1>>,
    /// Rows of the input once a row of zeros has been put before it.
    patches: Tensor<1, Int>,
}

impl Conv {
    fn new(w: &mut Weights, shape: &ConvShape) -> Self {
        let weight = tensor(w, [shape.outputs, shape.inputs * shape.kernel * shape.kernel]);
        let patches: Vec<_> = shape.patches().iter().map(|row| row.map_or(0, |row| row + 1)).collect();
        Self { weight, bias: tensor(w, [shape.outputs]), patches: indices(&patches) }
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let ([outputs, patch], [_, batch]) = (self.weight.dims().map(|n| n as i32), x.dims());
        let padded = Tensor::cat(vec![Tensor::zeros([1, batch], &device()), x], 0);
        let patches = padded.select(0, self.patches.clone()).reshape([patch, -1]);
        let pooled = self.weight.val().matmul(patches).reshape([outputs, 4, -1]).max_dim(1);
        relu(pooled + self.bias.val().reshape([outputs, 1, 1])).reshape([-1, batch as i32])
    }
}

#[derive(Module, Debug)]
struct Norm {
    gain: Param<Tensor<1>>,
    bias: Param<Tensor<1>>,
}

impl Norm {
    fn new(size: usize) -> Self {
        Self { gain: param(vec![1.0; size], [size]), bias: param(vec![0.0; size], [size]) }
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        layer_norm(x, self.gain.val(), Some(self.bias.val()), 1e-5)
    }
}

/// Runs the race on a `step` that consumes the model and returns the updated one, as burn's optimizers do.
fn race<M>(args: &Args, count: usize, model: M, mut step: impl FnMut(M, &[usize]) -> (M, f32)) {
    let mut slot = Some(model);
    let Ok(()) = common::race::<Infallible>(args, count, |batch| {
        let (model, loss) = step(slot.take().expect("a model"), batch);
        slot = Some(model);
        Ok(loss)
    });
}

/// Trains a model that returns its scores and their labels.
fn race_adam<M: Module>(args: &Args, count: usize, model: M, forward: impl Fn(&M, &[usize]) -> (Tensor<2>, Vec<u32>)) {
    let mut adam = AdamConfig::new().with_epsilon(1e-8).init();
    race(args, count, model, |model, batch| {
        let (scores, labels) = forward(&model, batch);
        let loss = cross_entropy(scores, &labels);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        (adam.step(common::ADAM_RATE, model, gradients), loss.into_scalar())
    })
}

/// One SGD step on the model that `scores` applies to the embeddings of `words`.
fn sparse_step<M: Module>(
    model: M,
    table: &mut WordTable,
    (words, labels, batch): (&[u32], &[u32], usize),
    scores: impl FnOnce(&M, Tensor<2>) -> Tensor<2>,
) -> (M, f32) {
    let x = floats(table.rows(words), [words.len(), WordTable::WIDTH]).require_grad();
    let loss = cross_entropy(scores(&model, x.clone()), labels) * (labels.len() as f64 / batch as f64);
    let mut gradients = loss.backward();
    let gradient = x.grad_remove(&mut gradients).expect("a gradient").into_data();
    table.descend(words, gradient.as_slice().expect("f32 values"));
    let gradients = GradientsParams::from_grads(gradients, &model);
    (SgdConfig::new().init().step(common::SGD_RATE, model, gradients), loss.into_scalar())
}

fn tree_lstm(args: &Args) {
    let ((trees, words), w) = (common::read_trees(args), &mut Weights::default());
    let mut table = WordTable::new(w, words);
    let model = (linear(w, 384, 128), linear(w, 640, 256), linear(w, 5, 128));
    let cell = |gates: Tensor<2>, kept: Option<Tensor<2>>| {
        let gate = |n: usize| gates.clone().narrow(1, 128 * n, 128);
        let mut c = sigmoid(gate(0)) * tanh(gate(2));
        if let Some(kept) = kept {
            c = c + kept.clone().narrow(1, 0, 128) + kept.narrow(1, 128, 128);
        }
        [sigmoid(gate(1)) * tanh(c.clone()), c]
    };
    race(args, trees.len(), model, |model, batch| {
        let forest = Forest::new(&trees, batch);
        sparse_step(model, &mut table, (&forest.words, &forest.labels, batch.len()), |(leaf, inner, output), x| {
            let mut pool = cell(leaf.forward(x), None);
            let mut states = vec![pool[0].clone()];
            for level in &forest.levels {
                let [h, c] = pool.clone().map(|x| rows(x, &level.children).reshape([-1, 256]));
                let gates = inner.forward(h);
                let new = cell(gates.clone(), Some(sigmoid(gates.narrow(1, 384, 256)) * c));
                states.push(new[0].clone());
                for (old, new) in pool.iter_mut().zip(new) {
                    *old = if level.waiting.is_empty() {
                        new
                    } else {
                        Tensor::cat(vec![rows(old.clone(), &level.waiting), new], 0)
                    };
                }
            }
            output.forward(Tensor::cat(states, 0))
        })
    })
}

fn tagger(args: &Args) {
    let ((sentences, words), w) = (common::read_sentences(args), &mut Weights::default());
    let mut table = WordTable::new(w, words);
    let (bytes, spelling, context) = (tensor(w, [256, 20]), BiLstm::new(w, 32, 20), BiLstm::new(w, 50, 192));
    let model = (bytes, spelling, context, linear(w, 32, 100), linear(w, 17, 32));
    race(args, sentences.len(), model, |model, batch| {
        let text = Sentences::new(&sentences, batch);
        sparse_step(model, &mut table, (&text.words, &text.tags, batch.len()), |model, x| {
            let (bytes, spelling, context, hidden, output) = model;
            let x = Tensor::cat(vec![x, spelling.forward(bytes.val(), &text.spelling)], 1);
            output.forward(hidden.forward(context.forward(x, &text.context)).tanh())
        })
    })
}

fn node_chain(args: &Args) {
    let (w, mut sgd) = (&mut Weights::default(), SgdConfig::new().init());
    race(args, 1, [(); 4].map(|()| tensor(w, [16])), |model, _| {
        let [a, b, c, start] = model.each_ref().map(Param::val);
        let h = (0..2500).fold(start, |h, _| (h * a.clone() + b.clone()).tanh() - c.clone());
        let loss = h.clone().dot(h);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        (sgd.step(common::SGD_RATE, model, gradients), loss.into_scalar())
    })
}

fn vision(args: &Args) {
    let (images, (shapes, widths), w) = (Images::read(args), common::vision_shapes(args), &mut Weights::default());
    let convs: Vec<_> = shapes.iter().map(|shape| Conv::new(w, shape)).collect();
    let linears: Vec<_> = widths.windows(2).map(|pair| linear(w, pair[1], pair[0])).collect();
    race_adam(args, images.count(), (convs, linears), |(convs, linears), batch| {
        let (pixels, labels) = images.batch(batch);
        let x = floats(pixels, [batch.len(), 784]).transpose();
        let x = linears[0].forward(convs.iter().fold(x, |x, conv| conv.forward(x)).transpose());
        (linears[1..].iter().fold(x, |x, layer| layer.forward(relu(x))), labels)
    })
}

fn char_lstm(args: &Args) {
    let (text, w) = (Text::read(args), &mut Weights::default());
    let table = tensor(w, [text.symbols, 64]);
    let lstm = (tensor(w, [1024, 64]), tensor(w, [1024, 256]), tensor(w, [1024]));
    let model = (table, lstm, linear(w, text.symbols, 256));
    race_adam(args, text.count(), model, |(table, (wx, wh, bias), output), batch| {
        let [inputs, targets] = text.by_time(batch);
        // Projecting the small table once leaves each step a look-up, done as a product with one-hot columns.
        let projected = wx.val().matmul(table.val().transpose()) + bias.val().unsqueeze_dim(1);
        // States are `[feature, batch]`, which spares the matrix product from repacking `wh` at every step.
        let (mut states, mut cell) = (Vec::<Tensor<2>>::new(), None);
        for ids in inputs.chunks(batch.len()) {
            let one_hot =
                (0..text.symbols as u32).flat_map(|symbol| ids.iter().map(move |&id| f32::from(id == symbol)));
            let mut gates = projected.clone().matmul(floats(one_hot.collect(), [text.symbols, ids.len()]));
            if let Some(h) = states.last() {
                gates = wh.val().matmul(h.clone()) + gates;
            }
            let (h, c) = lstm_cell(gates, 0, cell);
            states.push(h);
            cell = Some(c);
        }
        (output.forward(Tensor::cat(states, 1).transpose()), targets)
    })
}

fn transformer(args: &Args) {
    let (text, w) = (Text::read(args), &mut Weights::default());
    let (table, positions) = (tensor(w, [text.symbols, 128]), tensor(w, [CONTEXT, 128]));
    let blocks = [(); 4].map(|()| {
        let attention = (Norm::new(128), linear(w, 384, 128), linear(w, 128, 128));
        (attention, (Norm::new(128), linear(w, 512, 128), linear(w, 128, 512)))
    });
    let model = (table, positions, blocks, Norm::new(128), linear(w, text.symbols, 128));
    let mask = floats(common::causal_mask(), [1, 1, CONTEXT, CONTEXT]);
    race_adam(args, text.count(), model, |(table, positions, blocks, last, output), batch| {
        let [inputs, targets] = text.by_example(batch);
        let times: Vec<_> = (0..inputs.len()).map(|n| (n % CONTEXT) as u32).collect();
        let mut x = rows(table.val(), &inputs) + rows(positions.val(), &times);
        for ((norm1, qkv, merge), (norm2, up, down)) in blocks {
            let y = norm1.forward(x.clone());
            // Slicing the weight has a smaller gradient than slicing the product.
            let [q, k, v] = [0, 128, 256].map(|start| {
                let bias = qkv.bias.as_ref().map(|bias| bias.val().narrow(0, start, 128));
                let third = module::linear(y.clone(), qkv.weight.val().narrow(1, start, 128), bias);
                third.reshape([batch.len(), CONTEXT, 4, 32]).swap_dims(1, 2)
            });
            // With gradients `module::attention` is these same operations and a few more.
            let scores = (q / 32f64.sqrt()).matmul(k.transpose()) + mask.clone();
            x = x + merge.forward(softmax(scores, 3).matmul(v).swap_dims(1, 2).reshape([-1, 128]));
            x = x.clone() + down.forward(gelu(up.forward(norm2.forward(x))));
        }
        (output.forward(last.forward(x)), targets)
    })
}

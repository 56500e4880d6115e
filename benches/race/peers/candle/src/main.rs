//! The workloads of benches/race/README.md in candle.

#[path = "../../common.rs"]
mod common;

use candle_core::{D, DType, Device::Cpu, Result, Shape, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, SGD, loss::cross_entropy, ops::sigmoid};
use common::{Args, CONTEXT, ConvShape, Forest, GELU, Images, Packed, Sentences, Text, Weights, WordTable};

fn main() -> Result<()> {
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

/// Makes the parameters and remembers them for the optimizer.
#[derive(Default)]
struct Params {
    weights: Weights,
    vars: Vec<Var>,
}

impl Params {
    fn var(&mut self, values: Vec<f32>, shape: impl Into<Shape>) -> Result<Tensor> {
        let var = Var::from_vec(values, shape, &Cpu)?;
        self.vars.push(var.clone());
        Ok(var.into_inner())
    }

    fn tensor(&mut self, shape: &[usize]) -> Result<Tensor> {
        let values = self.weights.values(shape);
        self.var(values, shape)
    }

    fn linear(&mut self, outputs: usize, inputs: usize) -> Result<Linear> {
        let (weight, bias) = (self.weights.transposed(outputs, inputs), self.weights.values(&[outputs]));
        Ok(Linear { weight: self.var(weight, (inputs, outputs))?, bias: self.var(bias, (1, outputs))? })
    }

    fn conv(&mut self, shape: &ConvShape) -> Result<Conv> {
        let weight = self.tensor(&[shape.outputs, shape.inputs * shape.kernel * shape.kernel])?;
        let bias = self.weights.values(&[shape.outputs]);
        // `index_select` reads the largest index as a row of zeros.
        let patches = Tensor::from_iter(shape.patches().into_iter().map(|row| row.unwrap_or(u32::MAX)), &Cpu)?;
        Ok(Conv { weight, bias: self.var(bias, (shape.outputs, 1, 1))?, patches })
    }

    fn bilstm(&mut self, hidden: usize, inputs: usize) -> Result<BiLstm> {
        let [wx, wh, bias] = self.weights.bilstm(hidden, inputs).map(|(values, shape)| self.var(values, &shape));
        Ok(BiLstm { input: Linear { weight: wx?, bias: bias? }, recurrent: wh? })
    }

    fn norm(&mut self, size: usize) -> Result<Norm> {
        Ok(Norm { gain: self.var(vec![1.0; size], (1, size))?, bias: self.var(vec![0.0; size], (1, size))? })
    }
}

fn indices(values: &[u32]) -> Result<Tensor> {
    Tensor::new(values, &Cpu)
}

fn rows(x: &Tensor, which: &[u32]) -> Result<Tensor> {
    x.index_select(&indices(which)?, 0)
}

/// One row repeated for each row of `x`. The gradient of `broadcast_as` would cost two divisions an element.
fn repeat(row: &Tensor, x: &Tensor) -> Result<Tensor> {
    row.index_select(&Tensor::zeros(x.dim(D::Minus2)?, DType::U32, &Cpu)?, D::Minus2)
}

/// Splits axis 1 by repeated halving, because the gradient of every `narrow` is as large as its source.
fn split(x: Tensor, sizes: &[usize]) -> Result<Vec<Tensor>> {
    if sizes.len() == 1 {
        return Ok(vec![x]);
    }
    let (left, right) = sizes.split_at(sizes.len() / 2);
    let middle = left.iter().sum();
    let mut parts = split(x.narrow(1, 0, middle)?, left)?;
    parts.extend(split(x.narrow(1, middle, right.iter().sum())?, right)?);
    Ok(parts)
}

struct Linear {
    weight: Tensor,
    bias: Tensor,
}

impl Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.matmul(&self.weight)? + repeat(&self.bias, x)?
    }
}

/// The new `h` and `c` of an LSTM whose four gates lie along `axis`.
fn lstm_cell(gates: &Tensor, axis: usize, old: Option<Tensor>) -> Result<(Tensor, Tensor)> {
    let gates = gates.chunk(4, axis)?;
    let mut c = (sigmoid(&gates[0])? * tanh(&gates[2])?)?;
    if let Some(old) = old {
        c = (c + (sigmoid(&gates[1])? * old)?)?;
    }
    Ok(((sigmoid(&gates[3])? * tanh(&c)?)?, c))
}

/// Both directions run together: tensors are `[direction, row, feature]`.
struct BiLstm {
    input: Linear,
    recurrent: Tensor,
}

impl BiLstm {
    fn forward(&self, x: &Tensor, packed: &Packed) -> Result<Tensor> {
        let x = rows(x, &packed.inputs)?.reshape((2, (), x.dim(1)?))?;
        let (mut states, mut cell) = (Vec::<Tensor>::new(), None::<Tensor>);
        for (mut gates, &running) in split(self.input.forward(&x)?, &packed.sizes)?.into_iter().zip(&packed.sizes) {
            if let Some(h) = states.last() {
                gates = (gates + h.narrow(1, 0, running)?.matmul(&self.recurrent)?)?;
            }
            let (h, c) = lstm_cell(&gates, 2, cell.map(|c| c.narrow(1, 0, running)).transpose()?)?;
            states.push(h);
            cell = Some(c);
        }
        rows(&Tensor::cat(&states, 1)?.flatten_to(1)?, &packed.outputs)?.reshape((packed.outputs.len() / 2, ()))
    }
}

/// Convolution, max-pooling and ReLU on `[channel * y * x, batch]`, as a matrix product over gathered patches.
/// The gradient of `conv2d` runs in scalar loops, and that of `max_pool2d` is wrong: a quarter of the true
/// value where a 2×2 window has one maximum, four times it where all four elements tie.
struct Conv {
    weight: Tensor,
    bias: Tensor,
    patches: Tensor,
}

impl Conv {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (outputs, patch) = self.weight.dims2()?;
        let patches = x.index_select(&self.patches, 0)?.reshape((patch, ()))?;
        let windows = self.weight.matmul(&patches)?.reshape((outputs, 4, ()))?;
        let pooled = windows.gather(&windows.argmax_keepdim(1)?, 1)?;
        pooled.broadcast_add(&self.bias)?.relu()?.reshape(((), x.dim(1)?))
    }
}

/// `candle_nn::LayerNorm` has no gradient, and neither has `softmax_last_dim`.
struct Norm {
    gain: Tensor,
    bias: Tensor,
}

impl Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.broadcast_sub(&x.mean_keepdim(1)?)?;
        let scale = (x.sqr()?.mean_keepdim(1)? + 1e-5)?.sqrt()?.recip()?;
        (x.broadcast_mul(&scale)? * repeat(&self.gain, &x)?)? + repeat(&self.bias, &x)?
    }
}

fn softmax(x: &Tensor) -> Result<Tensor> {
    let e = x.broadcast_sub(&x.detach().max_keepdim(D::Minus1)?)?.exp()?;
    e.broadcast_mul(&e.sum_keepdim(D::Minus1)?.recip()?)
}

/// libm's `tanh` is so much slower than its `exp` that on larger tensors two more operations pay.
fn tanh(x: &Tensor) -> Result<Tensor> {
    if x.elem_count() < 512 { x.tanh() } else { sigmoid(&(x * 2.0)?)?.affine(2.0, -1.0) }
}

/// The same function as `Tensor::gelu`, whose gradient calls `powf` twice and `tanh` once for each element.
fn gelu(x: &Tensor) -> Result<Tensor> {
    x * sigmoid(&(x * x.sqr()?.affine(GELU[1], GELU[0])?)?)?
}

/// One SGD step on the model that `scores` applies to the embeddings of `words`.
fn sparse_step(
    sgd: &mut SGD,
    table: &mut WordTable,
    (words, labels, batch): (&[u32], &[u32], usize),
    scores: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<f32> {
    let x = Var::from_vec(table.rows(words), (words.len(), WordTable::WIDTH), &Cpu)?;
    let loss = (cross_entropy(&scores(&x)?, &indices(labels)?)? * (labels.len() as f64 / batch as f64))?;
    let gradients = loss.backward()?;
    sgd.step(&gradients)?;
    table.descend(words, &gradients.get(&x).expect("a gradient").flatten_all()?.to_vec1()?);
    loss.to_scalar()
}

/// Trains a model that returns its scores and their labels.
fn race_adam(
    args: &Args,
    count: usize,
    params: Params,
    model: impl Fn(&[usize]) -> Result<(Tensor, Vec<u32>)>,
) -> Result<()> {
    let settings = ParamsAdamW { lr: common::ADAM_RATE, weight_decay: 0.0, ..Default::default() };
    let mut adam = AdamW::new(params.vars, settings)?;
    common::race(args, count, |batch| {
        let (scores, labels) = model(batch)?;
        let loss = cross_entropy(&scores, &indices(&labels)?)?;
        adam.backward_step(&loss)?;
        loss.to_scalar()
    })
}

fn tree_lstm(args: &Args) -> Result<()> {
    let (trees, words) = common::read_trees(args);
    let mut p = Params::default();
    let mut table = WordTable::new(&mut p.weights, words);
    let (leaf, inner, output) = (p.linear(384, 128)?, p.linear(640, 256)?, p.linear(5, 128)?);
    let mut sgd = SGD::new(p.vars, common::SGD_RATE)?;
    let cell = |gates: &Tensor, kept: Option<Tensor>| -> Result<[Tensor; 2]> {
        let gate = |n: usize| gates.narrow(1, 128 * n, 128);
        let mut c = (sigmoid(&gate(0)?)? * tanh(&gate(2)?)?)?;
        if let Some(kept) = kept {
            c = (c + kept.narrow(1, 0, 128)? + kept.narrow(1, 128, 128)?)?;
        }
        Ok([(sigmoid(&gate(1)?)? * tanh(&c)?)?, c])
    };
    common::race(args, trees.len(), |batch| {
        let forest = Forest::new(&trees, batch);
        sparse_step(&mut sgd, &mut table, (&forest.words, &forest.labels, batch.len()), |x| {
            let mut pool = cell(&leaf.forward(x)?, None)?;
            let mut states = vec![pool[0].clone()];
            for level in &forest.levels {
                let [h, c] = pool.each_ref().map(|x| rows(x, &level.children)?.reshape(((), 256)));
                let gates = inner.forward(&h?)?;
                let new = cell(&gates, Some((sigmoid(&gates.narrow(1, 384, 256)?)? * c?)?))?;
                states.push(new[0].clone());
                for (old, new) in pool.iter_mut().zip(new) {
                    *old = if level.waiting.is_empty() {
                        new
                    } else {
                        Tensor::cat(&[rows(old, &level.waiting)?, new], 0)?
                    };
                }
            }
            output.forward(&Tensor::cat(&states, 0)?)
        })
    })
}

fn tagger(args: &Args) -> Result<()> {
    let (sentences, words) = common::read_sentences(args);
    let mut p = Params::default();
    let mut table = WordTable::new(&mut p.weights, words);
    let (bytes, spelling, context) = (p.tensor(&[256, 20])?, p.bilstm(32, 20)?, p.bilstm(50, 192)?);
    let (hidden, output) = (p.linear(32, 100)?, p.linear(17, 32)?);
    let mut sgd = SGD::new(p.vars, common::SGD_RATE)?;
    common::race(args, sentences.len(), |batch| {
        let text = Sentences::new(&sentences, batch);
        sparse_step(&mut sgd, &mut table, (&text.words, &text.tags, batch.len()), |x| {
            let x = Tensor::cat(&[x, &spelling.forward(&bytes, &text.spelling)?], 1)?;
            output.forward(&hidden.forward(&context.forward(&x, &text.context)?)?.tanh()?)
        })
    })
}

fn node_chain(args: &Args) -> Result<()> {
    let mut p = Params::default();
    let (a, b, c, start) = (p.tensor(&[16])?, p.tensor(&[16])?, p.tensor(&[16])?, p.tensor(&[16])?);
    let mut sgd = SGD::new(p.vars, common::SGD_RATE)?;
    common::race(args, 1, |_| {
        let h = (0..2500).try_fold(start.clone(), |h, _| h.mul(&a)?.add(&b)?.tanh()?.sub(&c))?;
        let loss = h.sqr()?.sum_all()?;
        sgd.backward_step(&loss)?;
        loss.to_scalar()
    })
}

fn vision(args: &Args) -> Result<()> {
    let (images, (convs, widths)) = (Images::read(args), common::vision_shapes(args));
    let mut p = Params::default();
    let convs = convs.iter().map(|shape| p.conv(shape)).collect::<Result<Vec<_>>>()?;
    let linears = widths.windows(2).map(|w| p.linear(w[1], w[0])).collect::<Result<Vec<_>>>()?;
    race_adam(args, images.count(), p, |batch| {
        let (pixels, labels) = images.batch(batch);
        let mut x = Tensor::from_vec(pixels, (batch.len(), 784), &Cpu)?;
        if !convs.is_empty() {
            x = convs.iter().try_fold(x.t()?.contiguous()?, |x, conv| conv.forward(&x))?.t()?;
        }
        let scores = linears[1..].iter().try_fold(linears[0].forward(&x)?, |x, layer| layer.forward(&x.relu()?))?;
        Ok((scores, labels))
    })
}

fn char_lstm(args: &Args) -> Result<()> {
    let text = Text::read(args);
    let mut p = Params::default();
    let table = p.tensor(&[text.symbols, 64])?;
    let (wx, wh, bias) = (p.tensor(&[1024, 64])?, p.tensor(&[1024, 256])?, p.tensor(&[1024])?);
    let output = p.linear(text.symbols, 256)?;
    race_adam(args, text.count(), p, |batch| {
        let [inputs, targets] = text.by_time(batch);
        // Projecting the small table once leaves each step a look-up.
        let projected = table.matmul(&wx.t()?)?.broadcast_add(&bias)?;
        // States are `[feature, batch]`, which spares the matrix product from repacking `wh` at every step.
        let (mut states, mut cell) = (vec![], None);
        for ids in inputs.chunks(batch.len()) {
            let mut gates = rows(&projected, ids)?.t()?;
            if let Some(h) = states.last() {
                gates = (wh.matmul(h)? + gates)?;
            }
            let (h, c) = lstm_cell(&gates, 0, cell)?;
            states.push(h);
            cell = Some(c);
        }
        Ok((output.forward(&Tensor::cat(&states, 1)?.t()?)?, targets))
    })
}

fn transformer(args: &Args) -> Result<()> {
    let text = Text::read(args);
    let mut p = Params::default();
    let (table, positions) = (p.tensor(&[text.symbols, 128])?, p.tensor(&[CONTEXT, 128])?);
    let mut blocks = vec![];
    for _ in 0..4 {
        let attention = (p.norm(128)?, p.linear(384, 128)?, p.linear(128, 128)?);
        blocks.push((attention, (p.norm(128)?, p.linear(512, 128)?, p.linear(128, 512)?)));
    }
    let (last, output) = (p.norm(128)?, p.linear(text.symbols, 128)?);
    let mask = Tensor::from_vec(common::causal_mask(), (CONTEXT, CONTEXT), &Cpu)?;
    race_adam(args, text.count(), p, |batch| {
        let [inputs, targets] = text.by_example(batch);
        let times: Vec<_> = (0..inputs.len()).map(|n| (n % CONTEXT) as u32).collect();
        let mut x = (rows(&table, &inputs)? + rows(&positions, &times)?)?;
        for ((norm1, qkv, merge), (norm2, up, down)) in &blocks {
            let y = norm1.forward(&x)?;
            // Slicing the weight has a smaller gradient than slicing the product.
            let heads = |n: usize| {
                let (weight, bias) = (qkv.weight.narrow(1, 128 * n, 128)?, qkv.bias.narrow(1, 128 * n, 128)?);
                let third = Linear { weight: weight.contiguous()?, bias }.forward(&y)?;
                third.reshape(((), CONTEXT, 4, 32))?.transpose(1, 2)?.contiguous()
            };
            let scores = (heads(0)? / 32f64.sqrt())?.matmul(&heads(1)?.t()?)?.broadcast_add(&mask)?;
            let mixed = softmax(&scores)?.matmul(&heads(2)?)?.transpose(1, 2)?.reshape(((), 128))?;
            x = (x + merge.forward(&mixed)?)?;
            x = (&x + down.forward(&gelu(&up.forward(&norm2.forward(&x)?)?)?)?)?;
        }
        Ok((output.forward(&last.forward(&x)?)?, targets))
    })
}

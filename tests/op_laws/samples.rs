//! The table of ops. Every public op needs a sample here, under its own name; add one for each kernel that it can choose.

use std::sync::LazyLock;

use lockgrad::ndarray::array;
use lockgrad::{
    Activation, Attention, Axes, CrossEntropy, CustomGradient, FlatMerge, Interpolation, Margin, Mask,
    Padding, Pool, Reduction, Var, Window,
};

/// The most operands of a sample.
pub const MAX_OPERANDS: usize = 4;

/// The values that an operand may take.
#[derive(Clone, Copy, PartialEq)]
pub enum Domain {
    Real,
    Positive,
}

pub struct Sample {
    /// The public method that it tests.
    pub op: &'static str,
    pub source: &'static str,
    pub operands: Vec<(&'static [usize], Domain)>,
    pub function: for<'g> fn(&[Var<'g>]) -> Var<'g>,
}

macro_rules! domain {
    () => {
        Domain::Real
    };
    (positive) => {
        Domain::Positive
    };
}

/// Each line is `op(operand: shape, ..) => expression;`, with `positive` after the shape of an operand that must be so.
macro_rules! samples {
    ($($op:ident($($operand:ident: [$($extent:literal),*] $($domain:ident)?),+) => $body:expr;)*) => {
        vec![$(Sample {
            op: stringify!($op),
            source: concat!(stringify!($body), " of", $(" ", stringify!([$($extent),*])),+),
            operands: vec![$((&[$($extent),*], domain!($($domain)?))),+],
            function: |operands| {
                let &[$($operand),+] = operands else { panic!("got {} operands", operands.len()) };
                $body
            },
        }),*]
    };
}

static SOFTSIGN: LazyLock<Activation> =
    LazyLock::new(|| Activation::new(|x| x / (1.0 + x.abs()), |_, y| (1.0 - y.abs()) * (1.0 - y.abs())));

static SINE: LazyLock<CustomGradient<1, 1>> =
    LazyLock::new(|| CustomGradient::new("sine", |[x]| [x.sin()], |[x], _, [gradient]| [gradient * x.cos()]));

/// Joins the results of an op that has several.
fn join_results<'g>(results: impl IntoIterator<Item = Var<'g>>) -> Var<'g> {
    let results: Vec<Var> = results.into_iter().map(Var::flatten).collect();
    results[0].graph().concat(results)
}

/// A constant of shape `[3, 5]` that is 0 in a few elements of the first two rows, and in all of the last.
fn build_mask(like: Var) -> Var {
    like.graph().constant(&array![
        [1.0, 0.0, 1.0, 1.0, 0.0],
        [0.0, 1.0, 1.0, 1.0, 1.0],
        [0.0, 0.0, 0.0, 0.0, 0.0]
    ])
}

fn build_weighted_options(like: Var) -> CrossEntropy {
    let weight = Some(like.graph().constant(&[2.0, 0.0, 1.0, 0.5, 1.0]));
    CrossEntropy { weight, ignore_index: Some(9), label_smoothing: 0.25, ..CrossEntropy::default() }
}

/// Lengths of 19 have whole vectors and a tail on every instruction set.
pub fn list_small_samples() -> Vec<Sample> {
    samples! {
        tanh(x: [19]) => x.tanh();
        sigmoid(x: [3, 19]) => x.sigmoid();
        relu(x: [3, 19]) => x.relu();
        exp(x: [19]) => x.exp();
        log(x: [19] positive) => x.log();
        sqrt(x: [19] positive) => x.sqrt();
        abs(x: [19]) => x.abs();
        sin(x: [19]) => x.sin();
        cos(x: [19]) => x.cos();
        erf(x: [19]) => x.erf();
        silu(x: [19]) => x.silu();
        gelu(x: [19]) => x.gelu();
        gelu_tanh(x: [19]) => x.gelu_tanh();
        leaky_relu(x: [19]) => x.leaky_relu(0.125);
        elu(x: [19]) => x.elu(1.5);
        softplus(x: [19]) => x.softplus(5.0);
        activate(x: [19]) => x.activate(&SOFTSIGN);
        dropout(x: [2, 3, 19]) => x.dropout(0.25);
        neg(x: [19]) => -x;
        add(a: [3, 19], b: [19]) => a + b;
        sub(a: [3, 1], b: [3, 19]) => a - b;
        mul(a: [3, 19], b: []) => a * b;
        mul(a: [19]) => a * a;
        div(a: [3, 19], b: [19] positive) => a / b;
        pmult(a: [19], b: [19]) => a.pmult(b);
        psub(a: [19], b: [19]) => a.psub(b);
        padd(a: [19], b: [19]) => a.padd(b);
        padd(a: [2, 5], b: [2, 5]) => a.graph().padd([a, b, a, a, b, a, b, b, a, b]);
        pdot(a: [19], b: [19]) => a.pdot(b);
        pow(a: [19] positive, b: [19]) => a.pow(b);
        powf(x: [19]) => x.powf(3.0);
        powf(x: [19] positive) => x.powf(-2.0);
        powf(x: [19] positive) => x.powf(0.75);
        maximum(a: [3, 19], b: [19]) => a.maximum(b);
        minimum(a: [3, 19], b: [19]) => a.minimum(b);
        logaddexp(a: [3, 19], b: [19]) => a.logaddexp(b);
        clamp(x: [19]) => x.clamp(-0.5, 0.25);
        greater(a: [19], b: [19]) => a.greater(b);
        if_else(a: [3, 5], b: [5]) => build_mask(a).if_else(a, b);
        with_gradient_of(x: [19]) => x.tanh().with_gradient_of((2.0 * x).sigmoid() * 2.0);
        call(x: [2, 5]) => SINE.call([x])[0];

        sum(x: [3, 19]) => x.sum(..);
        sum(x: [3, 4, 19]) => x.sum([0, 1]);
        mean(x: [3, 19]) => x.mean(Axes::from(1).keepdim());
        mean(x: [3, 19]) => x.mean(0);
        prod(x: [3, 5]) => x.prod(1);
        prod(x: [5, 3]) => x.prod(0);
        max(x: [3, 19]) => x.max(1);
        max(x: [3, 19]) => x.max(0);
        min(x: [3, 19]) => x.min(..);
        min(x: [3, 19]) => x.min(0);
        logsumexp(x: [3, 19]) => x.logsumexp(1);
        logsumexp(x: [3, 19]) => x.logsumexp(0);
        softmax(x: [3, 19]) => x.softmax(1);
        softmax(x: [3, 19]) => x.softmax(0);
        log_softmax(x: [3, 19]) => x.log_softmax(1);
        var(x: [3, 19]) => x.var(1, 1);
        var(x: [7, 3]) => x.var(0, 0);
        std(x: [3, 19]) => x.std(1, 1);
        std(x: [3, 2, 7]) => x.std([0, 2], 0);
        norm(x: [3, 19]) => x.norm(1);
        norm(x: [3, 19]) => x.norm(0);
        normalize(x: [3, 19]) => x.normalize(1);
        cosine_similarity(a: [3, 19], b: [1, 19]) => a.cosine_similarity(b, 1);
        cumsum(x: [3, 19]) => x.cumsum(1);
        cumsum(x: [3, 19]) => x.cumsum(0);
        topk(x: [3, 19]) => x.topk(4, 1, true).values;
        topk(x: [19, 3]) => x.topk(18, 0, false).values;

        linear(x: [19], weight: [7, 19], bias: [7]) => x.linear(weight, bias);
        linear(x: [2, 40], weight: [70, 40]) => x.linear(weight, None);
        linear(x: [2, 9, 5], weight: [19, 5], bias: [19]) => x.linear(weight, bias);
        matmul(a: [7, 5], b: [5, 19]) => a.matmul(b);
        matmul(a: [7, 19], b: [19]) => a.matmul(b);
        matmul(a: [19], b: [19, 7]) => a.matmul(b);
        matmul(a: [2, 1, 3, 4], b: [3, 4, 5]) => a.matmul(b);
        attention(q: [2, 3, 4], k: [2, 5, 4], v: [2, 5, 3]) => q.attention(k, v, Mask::None);
        attention(q: [5, 4], k: [5, 4], v: [5, 3]) => q.attention(k, v, Mask::Causal);
        attention(q: [35, 4], k: [38, 4], v: [38, 3]) => q.attention(k, v, Mask::CausalAfter(1));
        attention(q: [3, 4], k: [5, 4], v: [5, 3]) => q.attention(k, v, Mask::Allowed(build_mask(q)));
        attention(q: [3, 4], k: [5, 4], v: [5, 3], bias: [3, 5]) => q.attention(k, v, Mask::Added(bias));
        attention(q: [3, 4], k: [5, 4], v: [5, 3]) => q.attention(k, v, Attention { dropout: 0.25, ..Mask::Causal.into() });
        split_heads(x: [3, 6]) => x.split_heads(2);
        join_heads(x: [2, 3, 4]) => x.join_heads();

        layer_norm(x: [3, 19], weight: [19], bias: [19]) => x.layer_norm(&[19], weight, bias, 1e-5);
        layer_norm(x: [2, 3, 5]) => x.layer_norm(&[3, 5], None, None, 1e-12);
        rms_norm(x: [3, 19], weight: [19]) => x.rms_norm(&[19], weight, 1e-5);
        batch_norm(x: [7, 19], weight: [19], bias: [19]) => x.batch_norm(weight, bias, 1e-5).output;
        batch_norm(x: [3, 2, 17, 17]) => x.batch_norm(None, None, 1e-5).output;
        group_norm(x: [2, 6, 5], weight: [6], bias: [6]) => x.group_norm(2, weight, bias, 1e-5);
        group_norm2d(x: [3, 17, 17], weight: [3]) => x.group_norm2d(1, weight, None, 1e-5);

        cross_entropy(x: [19]) => x.cross_entropy(3);
        cross_entropy(x: [3, 5]) => x.cross_entropy([4, 0, 2]);
        cross_entropy_with(x: [4, 5]) => x.cross_entropy_with([4, 9, 1, 2], build_weighted_options(x));
        cross_entropy_with(x: [3, 5]) => x.cross_entropy_with([4, 0, 2], CrossEntropy { reduction: Reduction::None, ..CrossEntropy::default() });
        mse_loss(x: [3, 5], target: [3, 5]) => x.mse_loss(target, Reduction::Mean);
        huber_loss(x: [19], target: [19]) => x.huber_loss(target, 0.5, Reduction::None);
        binary_cross_entropy_with_logits(x: [3, 5], target: [3, 5] positive, weight: [5] positive) =>
            x.binary_cross_entropy_with_logits(target, weight, Reduction::None);
        kl_div(x: [3, 5], target: [3, 5] positive) => x.kl_div(target, Reduction::BatchMean);
        kl_div_log_target(x: [3, 5], target: [5]) => x.kl_div_log_target(target, Reduction::None);
        multi_margin_loss(x: [3, 5]) => x.multi_margin_loss([4, 0, 2], Margin::default());
        crf_nll(x: [4, 3], transitions: [3, 3], start: [3], end: [3]) => x.crf_nll(transitions, [start, end], &[2, 0, 0, 1]);
        ctc_loss(x: [11, 4]) => x.log_softmax(1).ctc_loss(&[1, 1, 3], 0);

        transpose(x: [2, 3, 5]) => x.transpose(0, 2);
        t(x: [3, 19]) => x.t();
        permute(x: [2, 3, 5]) => x.permute(&[1, 2, 0]);
        windows(x: [2, 7]) => x.windows(1, 3, 2);
        reshape(x: [4, 5]) => x.reshape(&[2, 10]);
        flatten(x: [4, 5]) => x.flatten();
        broadcast_to(x: [3, 1]) => x.broadcast_to(&[2, 3, 19]);
        contiguous(x: [19, 9]) => x.t().contiguous();
        detach(a: [5], b: [5]) => a + (b.detach() - b.detach());
        diagonal(x: [4, 5]) => x.diagonal();
        select(x: [4, 5]) => x.select(0, 2);
        select(x: [4, 5]) => x.select(1, 3);
        unbind(x: [3, 5]) => join_results(x.unbind(1));
        narrow(x: [4, 19]) => x.narrow(1, 2, 9);
        selection(x: [19]) => x.selection(3, 11);
        chunks(x: [18]) => join_results(x.chunks::<3>().into_iter().rev());
        unconcat(x: [9]) => join_results(x.unconcat(&[3, 4], 2).into_iter().rev());
        chead(x: [5]) => x.chead(19);
        chead(x: [19]) => x.chead(5);
        half_merge(x: [38]) => x.half_merge();
        concat(a: [19], b: [3]) => a.graph().concat([a, b, a]);
        concat_padded(a: [19], b: [3]) => a.graph().concat_padded([a, b], -2);
        cat(a: [2, 3], b: [2, 5]) => a.graph().cat([a, b], 1);
        merge(a: [2, 3], b: [4, 3]) => a.graph().merge([a, b], 0);
        merge_groups(a: [2, 3], b: [4, 3]) => join_results(a.graph().merge_groups(&[a, b], 0, &[vec![1, 0], vec![0, 0]]));
        interlace(a: [2], b: [3]) => join_results(a.graph().interlace(&[a, a, b, b], 2));
        stack(a: [2, 3], b: [2, 3]) => a.graph().stack([a, b], 1);
        flip(x: [3, 19]) => x.flip(&[0, 1]);
        tile(x: [2, 3]) => x.tile(&[2, 3]);
        embedding(table: [5, 19]) => table.embedding([3, 0, 3]);
        index_select(x: [3, 5]) => x.index_select(1, &[4, 0, 4]);
        gather(x: [2, 5]) => x.gather(1, &array![[4, 4, 0], [1, 2, 3]]);
        scatter_add(x: [2, 5], source: [2, 3]) => x.scatter_add(1, &array![[4, 4, 0], [1, 2, 3]], source);

        conv1d(x: [3, 9], weight: [19, 3, 3], bias: [19]) => x.conv1d(weight, bias, Window::new(3).stride(2).padding(1));
        conv2d(x: [2, 3, 5, 5], weight: [9, 3, 2, 2], bias: [9]) => x.conv2d(weight, bias, Window::new(2).dilation(2));
        conv2d(x: [1, 12, 12], weight: [2, 1, 3, 3], bias: [2]) => x.conv2d(weight, bias, Window::new(3).padding(1));
        conv2d(x: [5, 4, 4], weight: [5, 1, 3, 3]) => x.conv2d(weight, None, Window::new(3).padding(1).groups(5));
        conv2d(x: [4, 4, 4], weight: [6, 2, 3, 3]) => x.conv2d(weight, None, Window::new(3).groups(2));
        conv2d(x: [5, 3, 3], weight: [19, 5, 1, 1]) => x.conv2d(weight, None, 1);
        conv2d(x: [24, 7, 7], weight: [24, 24, 3, 3]) => x.conv2d(weight, None, Window::new(3).padding(1));
        conv_transpose2d(x: [3, 3, 3], weight: [3, 2, 3, 3], bias: [2]) => x.conv_transpose2d(weight, bias, Window::new(3).stride(2));
        max_pool1d(x: [3, 9]) => x.max_pool1d(Window::new(3).padding(1));
        max_pool2d(x: [19, 4, 4]) => x.max_pool2d(2);
        max_pool2d(x: [2, 3, 5, 5]) => x.max_pool2d(Window::new(3).stride(2).padding(1));
        avg_pool1d(x: [3, 9]) => x.avg_pool1d(3);
        avg_pool2d(x: [7, 5, 5]) => x.avg_pool2d(Pool { window: Window::new(3).padding(1), count_include_pad: false });
        adaptive_avg_pool2d(x: [2, 5, 7]) => x.adaptive_avg_pool2d([2, 3]);
        adaptive_avg_pool2d(x: [2, 5, 7]) => x.adaptive_avg_pool2d(1);
        interpolate(x: [2, 3, 4]) => x.interpolate([5, 7], Interpolation::Nearest);
        interpolate(x: [7, 3, 4]) => x.interpolate([5, 7], Interpolation::Bilinear { align_corners: false });
        pad(x: [3, 5]) => x.pad(&[2, -1, 0, 1], Padding::Constant(0.5));
        pad(x: [2, 3, 5]) => x.pad(&[2, 1, 1, 2], Padding::Reflect);
        unfold(x: [2, 4, 5]) => x.unfold(Window::new(2).padding(1));
        unfold_padded(x: [2, 4, 5]) => x.unfold_padded(Window::new(3).stride(2).padding(1), 0.5);
        fold(x: [8, 12]) => x.fold([4, 5], 2);
        flat_merge(a: [2, 5, 5], b: [1, 4, 4]) => a.graph().flat_merge(&FlatMerge::new([2, 1]), [a, b]);
    }
}

/// These are large enough for their kernels to use several threads, packed weights and several tiles.
pub fn list_large_samples() -> Vec<Sample> {
    samples! {
        mul(a: [9, 1001], b: [1001]) => (a * b).tanh();
        linear(x: [100, 130], weight: [150, 130], bias: [150]) => x.linear(weight, bias);
        matmul(a: [150, 130], b: [130, 140]) => a.matmul(b);
        conv2d(x: [2, 24, 15, 15], weight: [25, 24, 3, 3], bias: [25]) => x.conv2d(weight, bias, Window::new(3).padding(1));
        conv2d(x: [2, 2, 40, 40], weight: [3, 2, 5, 5], bias: [3]) => x.conv2d(weight, bias, 5);
        conv2d(x: [2, 19, 24, 24], weight: [19, 1, 3, 3]) => x.conv2d(weight, None, Window::new(3).groups(19));
        max_pool2d(x: [4, 9, 24, 24]) => x.max_pool2d(2);
        interpolate(x: [4, 9, 12, 12]) => x.interpolate(25, Interpolation::Bilinear { align_corners: true });
        unfold(x: [4, 3, 16, 16]) => x.unfold(3);
        batch_norm(x: [4, 9, 24, 24], weight: [9], bias: [9]) => x.batch_norm(weight, bias, 1e-5).output;
    }
}

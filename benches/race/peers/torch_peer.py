"""PyTorch, batched by hand, with its fused LSTM, attention and Adam.

benches/race/README.md lists the variants.
"""

import sys
from collections import Counter
from collections.abc import Callable, Sequence

import common
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Layer = Sequence[Tensor]
Model = Callable[[Tensor], Tensor]
OfBatch = Callable[[np.ndarray], Tensor]  # takes the numbers of the examples
Workload = tuple[
    int, OfBatch, bool
]  # how many examples, the loss, and whether the shapes are fixed
Inference = tuple[int, OfBatch]
PLAIN = ["", "eager", "float64"]

args = common.arguments()
torch.set_num_threads(args.threads)
torch.set_flush_denormal(True)
DTYPE = torch.float64 if args.variant == "float64" else torch.float32
TRAINING = not args.workload.startswith("infer-")
parameters: list[Tensor] = []


def parameter(array: np.ndarray) -> Tensor:
    parameters.append(torch.tensor(array, dtype=DTYPE, requires_grad=TRAINING))
    return parameters[-1]


weights = common.Weights(parameter)


def lstm(x: Tensor, layer: Layer) -> Tensor:
    """All states for `x` of shape [time, batch, features]."""
    wx, wh, bias = layer
    zero = x.new_zeros(1, x.shape[1], wh.shape[1])
    return torch.lstm(
        x,
        (zero, zero),
        [wx, wh, bias, torch.zeros_like(bias)],
        True,
        1,
        0.0,
        TRAINING,
        False,
        False,
    )[0]


def tree_lstm() -> Workload:
    trees, words = common.read_trees(args.data)
    table, leaf, inner = (
        weights.tensor(words, 128),
        weights.linear(384, 128),
        weights.linear(640, 256),
    )
    output = weights.linear(5, 128)

    def loss(indices: np.ndarray) -> Tensor:
        sizes = [len(trees[n]) for n in indices]
        rows = np.concatenate([trees[n] for n in indices])
        base = np.repeat(np.cumsum(sizes) - sizes, sizes)
        order = np.argsort(rows[:, 0], kind="stable")
        place = np.argsort(order)
        leaves, *levels = np.split(order, np.cumsum(np.bincount(rows[:, 0]))[:-1])
        i, o, u = F.linear(
            F.embedding(torch.from_numpy(rows[leaves, 2]), table, sparse=True), *leaf
        ).chunk(3, 1)
        c = i.sigmoid() * u.tanh()
        state = torch.zeros(len(rows), 2, 128, dtype=DTYPE)
        state[: len(leaves)] = torch.stack([o.sigmoid() * c.tanh(), c], 1)
        done = len(leaves)
        for level in levels:
            children = torch.from_numpy(place[rows[level, 2:] + base[level, None]].ravel())
            h, c = state.index_select(0, children).view(-1, 2, 2, 128).unbind(2)
            i, o, u, f = F.linear(h.flatten(1), *inner).split([128, 128, 128, 256], 1)
            c = i.sigmoid() * u.tanh() + (f.sigmoid().view(-1, 2, 128) * c).sum(1)
            state[done : done + len(level)] = torch.stack([o.sigmoid() * c.tanh(), c], 1)
            done += len(level)
        labels = torch.from_numpy(rows[order, 1])
        return F.cross_entropy(F.linear(state[:, 0], *output), labels, reduction="sum") / len(
            indices
        )

    return len(trees), loss, False


def tagger_model() -> tuple[list[list[tuple[int, bytes, int]]], int, OfBatch]:
    """The sentences, their count, and the scores of every word of a batch."""
    sentences, words = common.read_sentences(args.data)
    table, letters = weights.tensor(words, 128), weights.tensor(256, 20)
    spelling = weights.lstm(32, 20), weights.lstm(32, 20)
    context = weights.lstm(50, 192), weights.lstm(50, 192)
    hidden, output = weights.linear(32, 100), weights.linear(17, 32)

    def bilstm(x: Tensor, lengths: np.ndarray, layers: Sequence[Layer]) -> list[Tensor]:
        """Each direction's states, in its reading order; `x` holds the sequences end to end."""
        starts = np.cumsum(lengths) - lengths
        time = np.minimum(np.arange(lengths.max())[:, None], lengths - 1)
        orders = starts + time, starts + lengths - 1 - time
        return [
            lstm(F.embedding(torch.from_numpy(o), x), layer)
            for o, layer in zip(orders, layers, strict=True)
        ]

    def spell(forms: list[bytes]) -> Tensor:
        lengths = np.array([len(form) for form in forms])
        x = F.embedding(
            torch.from_numpy(np.frombuffer(b"".join(forms), np.uint8).astype(np.int64)), letters
        )
        return torch.cat(
            [s[lengths - 1, np.arange(len(forms))] for s in bilstm(x, lengths, spelling)], 1
        )

    def scores(indices: np.ndarray) -> Tensor:
        ids, forms, _ = zip(*(token for n in indices for token in sentences[n]), strict=True)
        # Buckets by length keep one long word from padding the whole batch.
        bucket = np.digitize([len(form) for form in forms], [5, 11] if len(forms) > 100 else [])
        spelt = torch.cat(
            [
                spell([f for f, b in zip(forms, bucket, strict=True) if b == k])
                for k in np.unique(bucket)
            ]
        )
        spelt = spelt.index_select(
            0, torch.from_numpy(np.argsort(np.argsort(bucket, kind="stable")))
        )
        x = torch.cat([F.embedding(torch.tensor(ids), table, sparse=True), spelt], 1)
        lengths = np.array([len(sentences[n]) for n in indices])
        forward, backward = bilstm(x, lengths, context)
        column = np.repeat(np.arange(len(indices)), lengths)
        time = np.concatenate([np.arange(n) for n in lengths])
        h = torch.cat([forward[time, column], backward[lengths[column] - 1 - time, column]], 1)
        return F.linear(F.linear(h, *hidden).tanh(), *output)

    return sentences, len(sentences), scores


def tagger() -> Workload:
    sentences, _, scores = tagger_model()

    def loss(indices: np.ndarray) -> Tensor:
        tags = torch.tensor([tag for n in indices for _, _, tag in sentences[n]])
        return F.cross_entropy(scores(indices), tags, reduction="sum") / len(indices)

    return len(sentences), loss, False


def node_chain() -> Workload:
    a, b, c, start = (weights.tensor(16) for _ in range(4))

    def loss(_: np.ndarray) -> Tensor:
        h = start
        for _ in range(2500):
            h = (h * a + b).tanh() - c
        return h.dot(h)

    return 1, loss, False


def classifier(inputs: np.ndarray, targets: np.ndarray, model: Model) -> Workload:
    inputs, targets = torch.from_numpy(inputs), torch.from_numpy(targets)
    inputs = inputs.to(DTYPE) if inputs.is_floating_point() else inputs

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x).flatten(0, -2), y.flatten())

    loss = torch.compile(loss) if args.variant == "compile" else loss
    return len(inputs), lambda indices: loss(inputs[indices], targets[indices]), True


def vision(convs: list[tuple[int, ...]], linears: list[tuple[int, int]]) -> Model:
    convs = [(weights.conv(o, i, k), padding) for o, i, k, padding in convs]
    linears = [weights.linear(o, i) for o, i in linears]

    def model(x: Tensor) -> Tensor:
        for layer, padding in convs:
            # Pooling first gives the same values and leaves the ReLU a quarter of the work.
            x = F.max_pool2d(
                F.conv2d(x, *layer, padding=padding).contiguous(memory_format=torch.channels_last),
                2,
            ).relu()
        x = x.flatten(1)
        for layer in linears[:-1]:
            x = F.linear(x, *layer).relu()
        return F.linear(x, *linears[-1])

    for (kernel, _), _ in convs:
        kernel.data = kernel.data.to(memory_format=torch.channels_last)
    return model


def train_vision(convs: list[tuple[int, ...]], linears: list[tuple[int, int]]) -> Workload:
    return classifier(*common.read_images(args.data), vision(convs, linears))


def char_lstm() -> Workload:
    inputs, targets, symbols = common.read_text(args.data)
    table, layer, output = (
        weights.tensor(symbols, 64),
        weights.lstm(256, 64),
        weights.linear(symbols, 256),
    )
    return classifier(
        inputs,
        targets,
        lambda x: F.linear(lstm(F.embedding(x.T, table), layer), *output).transpose(0, 1),
    )


def transformer() -> Workload:
    inputs, targets, symbols = common.read_text(args.data)
    table, positions = weights.tensor(symbols, 128), weights.tensor(64, 128)
    blocks = [
        (
            weights.norm(128),
            weights.linear(384, 128),
            weights.linear(128, 128),
            weights.norm(128),
            weights.linear(512, 128),
            weights.linear(128, 512),
        )
        for _ in range(4)
    ]
    last, output = weights.norm(128), weights.linear(symbols, 128)

    def model(ids: Tensor) -> Tensor:
        x = F.embedding(ids, table) + positions
        for norm1, qkv, merge, norm2, up, down in blocks:
            q, k, v = (
                F.linear(F.layer_norm(x, [128], *norm1), *qkv)
                .view(-1, 64, 3, 4, 32)
                .permute(2, 0, 3, 1, 4)
            )
            x = x + F.linear(
                F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2),
                *merge,
            )
            x = x + F.linear(
                F.gelu(F.linear(F.layer_norm(x, [128], *norm2), *up), approximate="tanh"), *down
            )
        return F.linear(F.layer_norm(x, [128], *last), *output)

    return classifier(inputs, targets, model)


def tagged_words() -> tuple[list[np.ndarray], int]:
    """Each sentence as rows (word, tag)."""
    sentences, words = common.read_sentences(args.data)
    return [np.array([(word, tag) for word, _, tag in s]) for s in sentences], words


def seq2seq() -> Workload:
    sentences, words = tagged_words()
    sources, targets = weights.tensor(words, 128), weights.tensor(words + 1, 128)
    encoder, decoder = weights.gru(128, 128), weights.gru(128, 128)
    combine, output = weights.linear(128, 256), weights.linear(words, 128)

    def loss(indices: np.ndarray) -> Tensor:
        # Both GRUs run on packed sequences, and only attention sees any padding.
        batch = sorted((sentences[n][:, 0] for n in indices), key=len, reverse=True)
        source, target = np.full((2, len(batch[0]) + 1, len(batch)), words)
        for column, ids in enumerate(batch):
            source[: len(ids), column], target[1 : len(ids) + 1, column] = ids, ids[::-1]
        source, target = torch.from_numpy(source[:-1]), torch.from_numpy(target)
        real = source != words
        sizes, places = real.sum(1), real.flatten().nonzero()[:, 0]

        def gru(ids: Tensor, table: Tensor, state: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
            x = F.embedding(ids[real], table, sparse=True)
            return torch.gru(x, sizes, state, layer, True, 1, 0.0, True, False)

        def padded(x: Tensor) -> Tensor:
            rows = x.new_zeros(real.numel(), 128).index_copy(0, places, x)
            return rows.view(*real.shape, 1, 128).permute(1, 2, 0, 3)

        memory, last = gru(source, sources, sources.new_zeros(1, len(batch), 128), encoder)
        states, _ = gru(target[:-1], targets, last, decoder)
        memory = padded(memory)
        seen = F.scaled_dot_product_attention(padded(states), memory, memory, real.T[:, None, None])
        seen = seen.permute(2, 0, 1, 3).reshape(-1, 128).index_select(0, places)
        scores = F.linear(F.linear(torch.cat([states, seen], 1), *combine).tanh(), *output)
        return F.cross_entropy(scores, target[1:][real], reduction="sum") / len(batch)

    return len(sentences), loss, False


def graph_net() -> Workload:
    sentences, words = tagged_words()
    edges = []
    for heads in common.read_heads(args.data):
        arcs = np.stack([np.flatnonzero(heads), heads[heads > 0] - 1])
        edges.append(np.concatenate([arcs, arcs[::-1]], 1))
    table = weights.tensor(words, 128)
    rounds = [(weights.linear(128, 128), weights.linear(128, 128)) for _ in range(3)]
    output = weights.linear(17, 128)

    def loss(indices: np.ndarray) -> Tensor:
        # The batch is one graph, with a component for each sentence.
        starts = np.cumsum([0] + [len(sentences[n]) for n in indices[:-1]])
        joined = [edges[n] + start for n, start in zip(indices, starts, strict=True)]
        senders, receivers = torch.from_numpy(np.concatenate(joined, 1))
        ids, tags = torch.from_numpy(np.concatenate([sentences[n] for n in indices]).T.copy())
        h = F.embedding(ids, table, sparse=True)
        for own, message in rounds:
            messages = F.linear(h, *message).index_select(0, senders)
            h = F.linear(h, *own).index_add_(0, receivers, messages).relu_()
        return F.cross_entropy(F.linear(h, *output), tags, reduction="sum") / len(indices)

    return len(sentences), loss, False


def separable() -> Workload:
    convs = [(weights.conv(32, 1, 3), 2, 1, 1)]
    for inputs, outputs, stride in (32, 64, 1), (64, 128, 2), (128, 128, 1):
        convs.append((weights.conv(inputs, 1, 3), stride, 1, inputs))
        convs.append((weights.conv(outputs, inputs, 1), 1, 0, 1))
    output = weights.linear(10, 128)

    def model(x: Tensor) -> Tensor:
        for layer, stride, padding, groups in convs:
            x = F.conv2d(x, *layer, stride, padding, 1, groups)
            x = x.contiguous(memory_format=torch.channels_last).relu_()
        return F.linear(x.mean((2, 3)), *output)

    for (kernel, _), *_ in convs:
        kernel.data = kernel.data.to(memory_format=torch.channels_last)
    return classifier(*common.read_images(args.data), model)


def infer_lenet() -> Inference:
    images, model = torch.from_numpy(common.read_images(args.data)[0]).to(DTYPE), vision(*LENET)
    if args.variant == "compile":
        model = torch.compile(model, options={"freezing": True})
    return len(images), lambda indices: model(images.index_select(0, torch.from_numpy(indices)))


def dense(outputs: int, inputs: int, gelu: bool = False) -> Model:
    """A linear layer for inference. The variant onednn packs its weight once, and fuses GELU."""
    weight, bias = weights.linear(outputs, inputs)
    if args.variant != "onednn":
        return lambda x: F.gelu(F.linear(x, weight, bias)) if gelu else F.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 13 * args.batch)  # the usual rows
    after = ("gelu", [], "none") if gelu else ("none", [], "")
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, *after)


def infer_minilm() -> Inference:
    sentences = [sentence[:, 0] for sentence in tagged_words()[0]]
    table, positions, first = (
        weights.tensor(30522, 384),
        weights.tensor(512, 384),
        weights.norm(384),
    )
    blocks = [
        (
            dense(1152, 384),
            dense(384, 384),
            weights.norm(384),
            dense(1536, 384, gelu=True),
            dense(384, 1536),
            weights.norm(384),
        )
        for _ in range(6)
    ]

    def attend(qkv: Tensor, groups: list[tuple[int, int]]) -> Tensor:
        parts = []
        for rows, (length, count) in zip(
            qkv.split([n * k for n, k in groups]), groups, strict=True
        ):
            q, k, v = rows.view(count, length, 3, 12, 32).permute(2, 0, 3, 1, 4)
            parts.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(-1, 384))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def predict(indices: np.ndarray) -> Tensor:
        # Nothing is padded: the words lie end to end, and sentences of one length attend together.
        order = np.argsort([len(sentences[n]) for n in indices])
        batch = [sentences[n] for n in indices[order]]
        lengths = [len(ids) for ids in batch]
        groups = list(Counter(lengths).items())
        x = F.embedding(torch.from_numpy(np.concatenate(batch)), table)
        x += F.embedding(
            torch.from_numpy(np.concatenate([np.arange(n) for n in lengths])), positions
        )
        x = F.layer_norm(x, [384], *first, 1e-12)
        for qkv, merge, norm1, up, down, norm2 in blocks:
            x = F.layer_norm(merge(attend(qkv(x), groups)).add_(x), [384], *norm1, 1e-12)
            x = F.layer_norm(down(up(x)).add_(x), [384], *norm2, 1e-12)
        sums = x.new_zeros(len(batch), 384).index_add_(
            0, torch.from_numpy(order.repeat(lengths)), x
        )
        return sums / torch.tensor([[len(sentences[n])] for n in indices])

    return len(sentences), predict


LENET = [(6, 1, 5, 2), (16, 6, 5, 0)], [(120, 400), (84, 120), (10, 84)]
TRAINING_WORKLOADS = {
    "tree-lstm": tree_lstm,
    "tagger": tagger,
    "node-chain": node_chain,
    "mlp": lambda: train_vision([], [(256, 784), (128, 256), (10, 128)]),
    "lenet": lambda: train_vision(*LENET),
    "convnet": lambda: train_vision([(32, 1, 3, 1), (64, 32, 3, 1)], [(128, 3136), (10, 128)]),
    "char-lstm": char_lstm,
    "transformer": transformer,
    "seq2seq": seq2seq,
    "graph-net": graph_net,
    "separable": separable,
}
INFERENCE_WORKLOADS = {
    "infer-tagger": lambda: tagger_model()[1:],
    "infer-lenet": infer_lenet,
    "infer-minilm": infer_minilm,
}
VARIANTS = {
    "infer-tagger": ["native"],
    "infer-lenet": ["compile", "native"],
    "infer-minilm": ["onednn"],
}


def race_training() -> None:
    count, loss_of, fixed_shape = TRAINING_WORKLOADS[args.workload]()
    if args.variant not in PLAIN + ["compile"] * fixed_shape:
        sys.exit(common.UNSUPPORTED)
    optimizer = (
        torch.optim.Adam(parameters, fused=True)
        if fixed_shape
        else torch.optim.SGD(parameters, lr=0.01)
    )

    def train(indices: np.ndarray) -> float:
        optimizer.zero_grad()
        loss = loss_of(indices)
        loss.backward()
        optimizer.step()
        return loss.item()

    common.race(
        args, count, train, lambda: [p.detach().numpy().astype(np.float64) for p in parameters]
    )


def race_inference() -> None:
    if args.variant not in PLAIN + VARIANTS.get(args.workload, []):
        sys.exit(common.UNSUPPORTED)
    torch.backends.mkldnn.enabled = args.variant != "native"
    count, predict = INFERENCE_WORKLOADS[args.workload]()
    with torch.inference_mode():
        common.race_inference(args, count, lambda indices: predict(indices).numpy())


if TRAINING:
    race_training()
else:
    race_inference()

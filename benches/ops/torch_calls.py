"""From the name of an op or a layer to PyTorch's fastest plain way to compute it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Call = Callable[..., Any]
KEYWORDS = {"axis": "dim", "axes": "dim", "len": "length", "kernel": "kernel_size"}
INDICES = {"target", "indices", "index", "tags"}


def crf_nll(x: Tensor, moves: Tensor, start: Tensor, end: Tensor, tags: Tensor) -> Tensor:
    first, *rows = x.unbind()
    alpha = start + first
    for row in rows:
        alpha = (alpha[:, None] + moves).logsumexp(0) + row
    path = x.gather(1, tags[:, None]).sum() + moves[tags[:-1], tags[1:]].sum()
    return (alpha + end).logsumexp(0) - (path + start[tags[:1]] + end[tags[-1:]])


def ctc_loss(x: Tensor, target: Tensor, blank: int) -> Tensor:
    x = x.view(-1, *x.shape[-2:]).transpose(0, 1)
    steps, count, _ = x.shape
    lengths = [steps] * count, [len(target)] * count
    return F.ctc_loss(x, target.expand(count, -1), *lengths, blank, "none")


def scatter_add(x: Tensor, source: Tensor, index: Tensor) -> Tensor:
    return x.scatter_add(1, index.view_as(x), source)


# Any other op is the function of that name in torch.nn.functional, or else in torch.
OPS: dict[str, Call] = {
    "rdiv": lambda x, other: other / x,
    "pmult": torch.mul,
    "psub": torch.sub,
    "padd": lambda a, b, c, d: (a + b).add_(c).add_(d),
    "pdot": lambda a, b: a.flatten().dot(b.flatten()) if a.is_contiguous() else (a * b).sum(),
    "if_else": lambda a, b, condition: torch.where(condition.bool(), a, b),
    "max": torch.amax,
    "min": torch.amin,
    "prod": lambda x, dim: x.prod(*dim),
    "std": lambda x: x.std(1),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=1),
    "topk": lambda x, k, dim: x.topk(k, dim).values,
    "layer_norm": lambda x, w, b, normalized_shape: torch.layer_norm(x, normalized_shape, w, b),
    "rms_norm": lambda x, w, normalized_shape, eps: torch.rms_norm(x, normalized_shape, w, eps),
    "batch_norm": lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
    "group_norm": lambda x, w, b, num_groups: torch.group_norm(x, num_groups, w, b),
    "transpose": lambda x, dim: x.transpose(*dim),
    "permute": lambda x, dim: x.permute(dim),
    "flip": lambda x, dim: x.flip(dim),
    "tile": lambda x, reps: x.tile(reps),
    "broadcast_to": lambda x, shape: x.expand(shape),
    "windows": lambda x, dim, size, step: x.unfold(dim, size, step),
    "contiguous": Tensor.contiguous,
    "cat": lambda *xs, dim: torch.cat(xs, dim),
    "merge": lambda *xs, dim: torch.cat(xs, dim),
    "stack": lambda *xs, dim: torch.stack(xs, dim),
    "embedding": lambda x, indices: F.embedding(indices, x, sparse=True),
    "index_select": lambda x, dim, indices: x.index_select(dim, indices),
    "gather": lambda x, index: x.gather(1, index.view_as(x)),
    "scatter_add": scatter_add,
    "context_windows": lambda x: F.pad(x, (0, 0, 1, 1)).unfold(-2, 3, 1).mT.flatten(-2),
    "selection": lambda x, start, length: x.narrow(-1, start, length),
    "chunks": lambda x: x.chunk(2, -1),
    "chead": lambda x, length: x.narrow(-1, 0, length),
    "half_merge": lambda x: x[..., ::2] + x[..., 1::2],
    "concat": lambda *xs: torch.cat(xs, -1),
    "unconcat": lambda x, widths: x.split(widths, -1),
    "interlace": lambda *xs, stride: [x for n in range(stride) for x in xs[n::stride]],
    "avg_pool1d": lambda x: F.avg_pool1d(x, 2),
    "flat_merge": lambda x, windows, strides: F.unfold(x, windows[0]),
    "crf_nll": crf_nll,
    "ctc_loss": ctc_loss,
}
LAYERS: dict[str, Callable[..., nn.Module]] = {
    "Embedding": partial(nn.Embedding, sparse=True),
    "EmbeddingBag": partial(nn.EmbeddingBag, sparse=True),
    "RmsNorm": partial(nn.RMSNorm, eps=1e-5),
    "BatchNorm": nn.BatchNorm2d,
    "Rnn": partial(nn.RNN, batch_first=True),
    "Gru": partial(nn.GRU, batch_first=True),
    "Lstm": partial(nn.LSTM, batch_first=True),
    "BiGru": partial(nn.GRU, batch_first=True, bidirectional=True),
    "BiLstm": partial(nn.LSTM, batch_first=True, bidirectional=True),
    "StackedLstm": partial(nn.LSTM, batch_first=True),
    "MultiheadAttention": partial(nn.MultiheadAttention, batch_first=True),
    "TransformerEncoderLayer": partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True),
    "TransformerDecoderLayer": partial(nn.TransformerDecoderLayer, dropout=0.0, batch_first=True),
}
OPTIMIZERS = {
    "Sgd": partial(torch.optim.SGD, fused=True),
    "Momentum": partial(torch.optim.SGD, momentum=0.9, fused=True),
    "Adagrad": partial(torch.optim.Adagrad, fused=True),
    "Adadelta": partial(torch.optim.Adadelta, foreach=True),
    "RmsProp": partial(torch.optim.RMSprop, foreach=True),
    "Adam": partial(torch.optim.Adam, fused=True),
    "AdamW": partial(torch.optim.AdamW, fused=True),
}


def layer(case: dict) -> nn.Module | None:
    make = LAYERS.get(case["op"]) or getattr(nn, case["op"], None)
    return make(*case["attrs"]["new"]) if make else None


def call(case: dict, module: nn.Module | None, copies: int = 1) -> Call:
    """The call of one node, or with the indices of `copies` nodes end to end."""
    attrs = {
        KEYWORDS.get(key, key): torch.tensor(value * copies)
        if key in INDICES and isinstance(value, list)
        else value
        for key, value in case["attrs"].items()
    }
    match module:
        case None:
            op = case["op"]
            return partial(OPS.get(op) or getattr(F, op, None) or getattr(torch, op), **attrs)
        case nn.Embedding() | nn.EmbeddingBag():
            return partial(module, attrs["indices"].view(copies, -1))
        case nn.RNNBase():
            return lambda x: module(x)[0]
        case nn.MultiheadAttention():
            return lambda x: module(x, x, x, need_weights=False)[0]
    return module

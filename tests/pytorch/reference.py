"""Writes the fixtures beside this file, or with --check, loads lockgrad's files into PyTorch.

A layer's fixture holds its state dict, and under "case." its inputs "in.N", its outputs "out.N",
and the gradients "grad.NAME" of the summed sines of those outputs. Weights and inputs are exact in
f32, and the results were computed in f64.
"""

import argparse
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from seqeval.metrics import f1_score, precision_score, recall_score
from torch import Tensor, nn

HERE = Path(__file__).parent


@dataclass
class Case:
    module: nn.Module
    shapes: list[tuple[int, ...]]
    run: Callable[..., list[Tensor]] = lambda module, *inputs: [module(*inputs)]


def recurrent(module: nn.Module, x: Tensor, *state: Tensor) -> list[Tensor]:
    """The outputs and the last states, from zeros and then from the given states."""
    results = []
    for start in (None, state if len(state) == 2 else state[0]):
        y, last = module(x, start)
        results += [y, *(last if isinstance(last, tuple) else [last])]
    return results


def future(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu(1)


def attention(
    module: nn.Module, x: Tensor, keys: Tensor, values: Tensor, added: Tensor, batch: Tensor
) -> list[Tensor]:
    padding = torch.tensor([[False, False, False], [False, False, True]])
    results = [
        module(x, x, x),
        module(x, x, x, attn_mask=future(3)),
        module(x, keys, values),
        module(x, keys, values, attn_mask=added),
        module(batch, batch, batch),
        module(batch, batch, batch, key_padding_mask=padding),
    ]
    return [y for y, _ in results]


def transformer(module: nn.Module, source: Tensor, target: Tensor) -> list[Tensor]:
    return [
        module.encoder(source, mask=future(source.shape[-2])),
        module(source, target, tgt_mask=future(target.shape[-2])),
        module(source, target),
    ]


def bags(module: nn.Module, values: Tensor) -> list[Tensor]:
    features, offsets = torch.tensor([1, 4, 1, 0, 2]), torch.tensor([0, 4, 4])
    pooled = [module[mode](features, offsets) for mode in ("sum", "mean", "max")]
    return [*pooled, module["sum"](features, offsets, per_sample_weights=values)]


def tied() -> nn.Module:
    module = nn.ModuleDict({"words": nn.Embedding(5, 3), "output": nn.Linear(3, 5)})
    module["output"].weight = module["words"].weight
    return module


def cases() -> dict[str, Case]:
    x, one_way, two_ways = (4, 2), (2, 3), (4, 3)
    shape: dict[str, Any] = {"dim_feedforward": 5, "dropout": 0.0, "batch_first": True}
    pre_norm: dict[str, Any] = {"norm_first": True, "activation": "gelu", "layer_norm_eps": 1e-3}
    modes = {mode: nn.EmbeddingBag(5, 3, mode=mode) for mode in ("sum", "mean", "max")}
    return {
        "rnn": Case(nn.RNN(2, 3, 2, bidirectional=True), [x, two_ways], recurrent),
        "rnn_relu": Case(nn.RNN(2, 3, 2, nonlinearity="relu", bias=False), [x, one_way], recurrent),
        "gru": Case(nn.GRU(2, 3, 2, bidirectional=True), [x, two_ways], recurrent),
        "gru_no_bias": Case(nn.GRU(2, 3, 2, bias=False), [x, one_way], recurrent),
        "lstm": Case(nn.LSTM(2, 3, 2, bidirectional=True), [x, two_ways, two_ways], recurrent),
        "lstm_no_bias": Case(nn.LSTM(2, 3, 2, bias=False), [x, one_way, one_way], recurrent),
        "attention": Case(
            nn.MultiheadAttention(6, 2, batch_first=True),
            [(3, 6), (5, 6), (5, 6), (3, 5), (2, 3, 6)],
            attention,
        ),
        "post_norm": Case(nn.Transformer(4, 2, 2, 2, **shape), [(5, 4), (3, 4)], transformer),
        "pre_norm": Case(
            nn.Transformer(4, 2, 2, 2, **shape, **pre_norm), [(2, 5, 4), (2, 3, 4)], transformer
        ),
        "layer_norm": Case(nn.LayerNorm(5), [(2, 3, 5)]),
        "rms_norm": Case(nn.RMSNorm(5, eps=torch.finfo(torch.float32).eps), [(3, 5)]),
        "bags": Case(nn.ModuleDict(modes), [(5,)], bags),
        "batch_norm": Case(nn.BatchNorm1d(3).eval(), [(4, 3, 2)]),
        "tied": Case(tied(), [], lambda m: [m["output"](m["words"](torch.tensor([3, 0, 3])))]),
    }


def draw(*shape: int) -> Tensor:
    return torch.rand(shape) * 2 - 1


def randomize(module: nn.Module) -> dict[str, Tensor]:
    """Ones and zeros, as norms and biases start, would hide mistakes."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(draw(*tensor.shape) + (1.5 if name.endswith("running_var") else 0))
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def save(name: str, weights: dict[str, Tensor], case: dict[str, Tensor]) -> None:
    tensors = weights | {f"case.{key}": value.detach().contiguous() for key, value in case.items()}
    save_file(tensors, HERE / f"{name}.safetensors")


def write_layer(name: str, case: Case) -> None:
    weights = randomize(case.module)
    inputs = {f"in.{i}": draw(*shape) for i, shape in enumerate(case.shapes)}
    wide = {key: x.double().requires_grad_() for key, x in inputs.items()}
    outputs = case.run(case.module.double(), *wide.values())
    torch.stack([y.sin().sum() for y in outputs]).sum().backward()
    leaves = wide | dict(case.module.named_parameters())
    gradients = {f"grad.{key}": leaf.grad for key, leaf in leaves.items()}
    save(name, weights, inputs | {f"out.{i}": y for i, y in enumerate(outputs)} | gradients)


def write_halves() -> None:
    for name, dtype in (("f16", torch.float16), ("bf16", torch.bfloat16)):
        weights = {"net.0.weight": draw(2, 3).to(dtype), "net.0.bias": draw(2).to(dtype)}
        save(name, weights, {key: value.float() for key, value in weights.items()})


def write_trajectories() -> None:
    """Eight steps with two groups, clipping, one cycle and running statistics."""
    for name, method in (("sgd", torch.optim.SGD), ("adamw", torch.optim.AdamW)):
        model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2))
        weights, x = randomize(model), draw(8, 5, 3)
        model.double()
        groups = [
            {"params": model[:2].parameters(), "weight_decay": 0.1},
            {"params": model[2].parameters(), "weight_decay": 0.0},
        ]
        optimizer = method(groups)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=8)
        clipped = 0
        for batch in x.double():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), torch.tensor([0, 1, 1, 0, 1])).backward()
            clipped += int(nn.utils.clip_grad_norm_(model.parameters(), 0.7) > 0.7)
            optimizer.step()
            cycle.step()
        assert 0 < clipped < 8, f"{name}: {clipped} steps were clipped, and only some should be"
        save(name, weights, {"in.0": x} | dict(model.state_dict()))


def write_spans() -> None:
    """Random tags, so most sequences break their scheme."""
    lines = []
    for places in ("BI", "I", "BIES"):
        tags = ["O", *(f"{place}-{kind}" for place in places for kind in ("PER", "NEW-LOC"))]
        for _ in range(4):
            truth = [random.choices(tags, k=random.randint(1, 9)) for _ in range(4)]
            guess = [[random.choice([tag, tag, random.choice(tags)]) for tag in s] for s in truth]
            scores = [score(truth, guess) for score in (precision_score, recall_score, f1_score)]
            lines.append(json.dumps([truth, guess, scores], separators=(",", ":")) + "\n")
    (HERE / "spans.jsonl").write_text("".join(lines))


def check(folder: Path) -> None:
    for name, case in cases().items():
        case.module.load_state_dict(load_file(folder / f"{name}.safetensors"), strict=True)
        ours = load_file(folder / f"{name}.results.safetensors")
        outputs = case.run(case.module, *(ours[f"in.{i}"] for i in range(len(case.shapes))))
        for i, y in enumerate(outputs):
            torch.testing.assert_close(ours[f"out.{i}"], y)
        worst = max((ours[f"out.{i}"] - y).abs().max().item() for i, y in enumerate(outputs))
        print(f"{name:14} {worst:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", type=Path, metavar="FOLDER", help="where tests/layers.rs saved")
    if folder := parser.parse_args().check:
        check(folder)
        return
    torch.manual_seed(1)
    random.seed(1)
    for name, case in cases().items():
        write_layer(name, case)
    write_halves()
    write_trajectories()
    write_spans()


if __name__ == "__main__":
    main()

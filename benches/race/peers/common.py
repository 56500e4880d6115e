"""The data, initial weights and timing loop of benches/race/README.md, for the Python peers."""

import argparse
import gzip
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

UNSUPPORTED = 3
T = TypeVar("T")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--variant", default="")
    return parser.parse_args()


def mix(x: np.ndarray) -> np.ndarray:
    z = x.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def signed_unit(x: np.ndarray) -> np.ndarray:
    return 2 * ((mix(x) >> np.uint64(40)) / 2.0**24) - 1


def batch_indices(step: int, batch: int, count: int) -> np.ndarray:
    return (mix(np.arange(step * batch, (step + 1) * batch)) % np.uint64(count)).astype(np.int64)


class Weights(Generic[T]):
    """Hands out the numbered tensors, each passed through `wrap`."""

    def __init__(self, wrap: Callable[[np.ndarray], T]) -> None:
        self.wrap, self.number = wrap, 0

    def tensor(self, *shape: int) -> T:
        self.number += 1
        fan = np.prod(shape[1:]) if len(shape) > 1 else shape[0]
        units = signed_unit((self.number << 32) | np.arange(np.prod(shape)))
        return self.wrap((units / np.sqrt(fan)).astype(np.float32).reshape(shape))

    def linear(self, outputs: int, inputs: int) -> tuple[T, T]:
        return self.tensor(outputs, inputs), self.tensor(outputs)

    def conv(self, outputs: int, inputs: int, kernel: int) -> tuple[T, T]:
        return self.tensor(outputs, inputs, kernel, kernel), self.tensor(outputs)

    def lstm(self, hidden: int, inputs: int) -> tuple[T, T, T]:
        return (
            self.tensor(4 * hidden, inputs),
            self.tensor(4 * hidden, hidden),
            self.tensor(4 * hidden),
        )

    def gru(self, hidden: int, inputs: int) -> list[T]:
        return [self.tensor(3 * hidden, *rest) for rest in ([inputs], [hidden], [], [])]

    def norm(self, size: int) -> tuple[T, T]:
        return self.wrap(np.ones(size, np.float32)), self.wrap(np.zeros(size, np.float32))


def read_trees(data: Path) -> tuple[list[np.ndarray], int]:
    """Each tree as rows (height, label, word or left child, right child), children first."""
    words, trees = {}, []
    for line in (data / "sst/train.txt").read_bytes().splitlines():
        rows, stack = [], []
        for token in re.findall(rb"[()]|[^ ()]+", line):
            if token == b"(":
                stack.append([])
            elif token != b")":
                stack[-1].append(token)
            else:
                label, *parts = stack.pop()
                if len(parts) == 1:
                    rows.append((0, int(label), words.setdefault(parts[0], len(words)), 0))
                else:
                    rows.append((1 + max(rows[p][0] for p in parts), int(label), *parts))
                if stack:
                    stack[-1].append(len(rows) - 1)
        trees.append(np.array(rows))
    return trees, len(words)


def read_sentences(data: Path) -> tuple[list[list[tuple[int, bytes, int]]], int]:
    """Each sentence as a list of (word, its bytes, tag)."""
    words, tags, sentences = {}, {}, []
    for block in (data / "ud/en_ewt-ud-dev.conllu").read_bytes().split(b"\n\n"):
        rows = [line.split(b"\t") for line in block.split(b"\n")]
        tokens = [
            (words.setdefault(r[1], len(words)), r[1], tags.setdefault(r[3], len(tags)))
            for r in rows
            if r[0].isdigit()
        ]
        if tokens:
            sentences.append(tokens)
    return sentences, len(words)


def read_heads(data: Path) -> list[np.ndarray]:
    """For each sentence, the head of each word, counted from 1, or 0 for the root."""
    blocks = (data / "ud/en_ewt-ud-dev.conllu").read_bytes().strip().split(b"\n\n")
    sentences = ([line.split(b"\t") for line in block.split(b"\n")] for block in blocks)
    return [np.array([int(r[6]) for r in rows if r[0].isdigit()]) for rows in sentences]


def read_images(data: Path) -> tuple[np.ndarray, np.ndarray]:
    def payload(name: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((data / "fashion-mnist" / name).read_bytes()), np.uint8, offset=header
        )

    images = payload("train-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / np.float32(255)
    return images, payload("train-labels-idx1-ubyte.gz", 8).astype(np.int64)


def read_text(data: Path) -> tuple[np.ndarray, np.ndarray, int]:
    symbols = {}
    text = np.array(
        [symbols.setdefault(b, len(symbols)) for b in (data / "shakespeare/input.txt").read_bytes()]
    )
    end = (len(text) - 1) // 64 * 64
    return text[:end].reshape(-1, 64), text[1 : end + 1].reshape(-1, 64), len(symbols)


def race(
    args: argparse.Namespace,
    count: int,
    train: Callable[[np.ndarray], float],
    snapshot: Callable[[], list[np.ndarray]] = list,
) -> None:
    """`train(indices)` takes one step and returns its loss; `snapshot()` copies the tensors."""
    before = snapshot()
    losses = [train(batch_indices(step, args.batch, count)) for step in range(10)]
    moved = [float(np.linalg.norm(new - old)) for new, old in zip(snapshot(), before, strict=True)]
    _, speed = run_from(10, args, count, train)
    results = {"loss_first": losses[0], "loss_tenth": losses[9], "moved": moved}
    print(json.dumps({"examples_per_s": speed} | results))


def race_inference(
    args: argparse.Namespace, count: int, predict: Callable[[np.ndarray], np.ndarray]
) -> None:
    """`predict(indices)` returns the outputs of those examples, in order."""
    steps = [predict(batch_indices(step, args.batch, count)).ravel() for step in range(10)]
    outputs = np.concatenate(steps).astype(np.float64)
    checksum = outputs @ signed_unit(np.arange(len(outputs)))
    step, _ = run_from(10, args, count, predict)  # untimed, so that kernels are compiled
    _, speed = run_from(step, args, count, predict)
    print(
        json.dumps({"examples_per_s": speed, "checksum": checksum, "norm": np.linalg.norm(outputs)})
    )


def run_from(
    first: int, args: argparse.Namespace, count: int, work: Callable[[np.ndarray], object]
) -> tuple[int, float]:
    """Takes steps until the time is up. Returns the next step, and the examples a second."""
    step, start = first, time.perf_counter()
    while step == first or time.perf_counter() - start < args.seconds:
        work(batch_indices(step, args.batch, count))
        step += 1
    return step, (step - first) * args.batch / (time.perf_counter() - start)

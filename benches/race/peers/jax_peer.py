"""JAX, with the whole step compiled by XLA. Fixed-shape workloads only."""

import os
import sys
from collections.abc import Callable
from typing import Any

import common
import numpy as np

args = common.arguments()
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
os.environ["JAX_PLATFORMS"] = "cpu"

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402

Tree = Any  # arrays, nested in tuples and lists
# The inputs, the targets, the initial parameters and the model.
Workload = tuple[np.ndarray, np.ndarray, Tree, Callable[[Tree, jax.Array], jax.Array]]

weights = common.Weights(jnp.asarray)


def linear(x: jax.Array, layer: Tree) -> jax.Array:
    return x @ layer[0].T + layer[1]


def norm(x: jax.Array, layer: Tree) -> jax.Array:
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * layer[
        0
    ] + layer[1]


def vision(convs: list[tuple[int, ...]], linears: list[tuple[int, int]]) -> Workload:
    def model(parameters: Tree, x: jax.Array) -> jax.Array:
        x = x.transpose(0, 2, 3, 1)
        for (kernel, bias), (*_, padding) in zip(parameters[0], convs, strict=True):
            x = (
                jax.lax.conv_general_dilated(
                    x,
                    kernel,
                    (1, 1),
                    [(padding, padding)] * 2,
                    dimension_numbers=("NHWC", "OIHW", "NHWC"),
                )
                + bias
            )
            x = jax.nn.relu(
                jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
            )
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        for layer in parameters[1][:-1]:
            x = jax.nn.relu(linear(x, layer))
        return linear(x, parameters[1][-1])

    parameters = (
        [weights.conv(o, i, k) for o, i, k, _ in convs],
        [weights.linear(o, i) for o, i in linears],
    )
    return *common.read_images(args.data), parameters, model


def char_lstm() -> Workload:
    inputs, targets, symbols = common.read_text(args.data)

    def model(parameters: Tree, ids: jax.Array) -> jax.Array:
        table, (wx, wh, bias), output = parameters

        def cell(state: Tree, projected: jax.Array) -> tuple[Tree, jax.Array]:
            i, f, g, o = jnp.split(projected + state[0] @ wh.T, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zero = jnp.zeros((len(ids), 256))
        return linear(
            jax.lax.scan(cell, (zero, zero), linear(table[ids.T], (wx, bias)))[1], output
        ).swapaxes(0, 1)

    return (
        inputs,
        targets,
        (weights.tensor(symbols, 64), weights.lstm(256, 64), weights.linear(symbols, 256)),
        model,
    )


def transformer() -> Workload:
    inputs, targets, symbols = common.read_text(args.data)

    def model(parameters: Tree, ids: jax.Array) -> jax.Array:
        table, positions, blocks, last, output = parameters
        x = (table[ids] + positions).reshape(-1, 128)
        for norm1, qkv, merge, norm2, up, down in blocks:
            q, k, v = linear(norm(x, norm1), qkv).reshape(-1, 64, 3, 4, 32).transpose(2, 0, 3, 1, 4)
            scores = jnp.where(jnp.tri(64, dtype=bool), q @ k.swapaxes(2, 3) / 32**0.5, -jnp.inf)
            x += linear((jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape), merge)
            x += linear(jax.nn.gelu(linear(norm(x, norm2), up)), down)
        return linear(norm(x, last), output).reshape(*ids.shape, -1)

    parameters = (
        weights.tensor(symbols, 128),
        weights.tensor(64, 128),
        [
            (
                weights.norm(128),
                weights.linear(384, 128),
                weights.linear(128, 128),
                weights.norm(128),
                weights.linear(512, 128),
                weights.linear(128, 512),
            )
            for _ in range(4)
        ],
        weights.norm(128),
        weights.linear(symbols, 128),
    )
    return inputs, targets, parameters, model


WORKLOADS = {
    "mlp": lambda: vision([], [(256, 784), (128, 256), (10, 128)]),
    "lenet": lambda: vision([(6, 1, 5, 2), (16, 6, 5, 0)], [(120, 400), (84, 120), (10, 84)]),
    "convnet": lambda: vision([(32, 1, 3, 1), (64, 32, 3, 1)], [(128, 3136), (10, 128)]),
    "char-lstm": char_lstm,
    "transformer": transformer,
}
if args.workload not in WORKLOADS:
    sys.exit(common.UNSUPPORTED)
inputs, targets, initial, model = WORKLOADS[args.workload]()


def loss_of(parameters: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(model(parameters, x)), y[..., None], -1).mean()


@lambda function: jax.jit(function, donate_argnums=0)
def adam_step(state: Tree, x: jax.Array, y: jax.Array) -> tuple[Tree, jax.Array]:
    parameters, mean, square, t = state
    loss, gradients = jax.value_and_grad(loss_of)(parameters, x, y)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
    square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, gradients)
    parameters = jax.tree.map(
        lambda p, m, v: p - 1e-3 / (1 - 0.9**t) * m / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8),
        parameters,
        mean,
        square,
    )
    return (parameters, mean, square, t + 1), loss


state = (
    initial,
    jax.tree.map(jnp.zeros_like, initial),
    jax.tree.map(jnp.zeros_like, initial),
    jnp.float32(1),
)


def train(indices: np.ndarray) -> float:
    global state
    state, loss = adam_step(state, inputs[indices], targets[indices])
    return float(loss)


common.race(args, len(inputs), train)

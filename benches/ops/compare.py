#!/usr/bin/env python3
"""Times the cases of `cargo bench --bench ops` in PyTorch too, and lists the ratios, worst first.

Run it from the project's root, on a quiet machine. The exit status is 1 if any results differ.
"""

import argparse
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
import torch_calls
from torch import Tensor, nn
from torch_calls import Call

# As in the race, this keeps glibc from handing PyTorch's memory back between calls.
MALLOC = {f"MALLOC_{name}_": str(2**32 - 1) for name in ("TRIM_THRESHOLD", "MMAP_THRESHOLD")}
Nodes = list[list[Tensor]]  # the operands of each call


def median(work: Callable[[], object], milliseconds: int) -> float:
    work()
    times, end = [], time.perf_counter() + milliseconds / 1000
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median_high(times)


def filled(shape: list[int], seed: int) -> Tensor:
    """The numbers of table.rs."""
    return ((torch.arange(math.prod(shape)) * 7919 + seed * 389) % 1009 / 504.5 - 1).view(shape)


def operands(case: dict) -> Nodes:
    def make(node: int, index: int, operand: dict) -> Tensor:
        x = filled(operand["shape"], index + 5 * node)
        x = x * 0.5 + 1 if operand["is_positive"] else x
        if case["is_strided"] and index == 0:
            moved = max(x.dim() - 3, 0)
            x = x.movedim(moved, -1).contiguous().movedim(-1, moved)
        return (x.double() if case["is_f64"] else x).requires_grad_(not operand["is_constant"])

    listed = list(enumerate(case["operands"]))
    first = [make(0, i, o) for i, o in listed]
    rest = range(1, case["nodes"])
    return [
        first,
        *([first[i] if o["is_weight"] else make(n, i, o) for i, o in listed] for n in rest),
    ]


def results(call: Call, nodes: Nodes) -> list[Tensor]:
    outputs = []
    for xs in nodes:
        y = call(*xs)
        outputs += [y] if isinstance(y, Tensor) else y
    return outputs


def squares(outputs: list[Tensor]) -> float:
    return sum(y.detach().double().square().sum().item() for y in outputs)


def seconds(
    case: dict, call: Call, nodes: Nodes, module: nn.Module | None, milliseconds: int
) -> float:
    leaves = list({id(x): x for xs in nodes for x in xs if x.requires_grad}.values())
    leaves += module.parameters() if module else []
    first = nodes[0]
    work = (lambda: call(*first)) if len(nodes) == 1 else (lambda: results(call, nodes))
    if case["pass"] == "forward":
        with torch.no_grad():
            return median(work, milliseconds)
    if case["pass"] == "backward":
        seeds = [torch.ones_like(y) for y in results(call, nodes)]
        return median(lambda: torch.autograd.grad(work(), leaves, seeds), milliseconds)

    def second() -> None:
        y = work().flatten()
        gradient = torch.autograd.grad(y.dot(y), first[0], create_graph=True)[0].flatten()
        torch.autograd.grad(gradient.dot(gradient), leaves, allow_unused=True)

    return median(second, milliseconds)


def batched(case: dict, nodes: Nodes, module: nn.Module | None) -> tuple[Call, Nodes] | None:
    """One call for all the nodes: the first way of joining them that gives the loop's results."""
    shared = [operand["is_weight"] for operand in case["operands"]]
    single = torch_calls.call(case, module)
    looped = results(single, nodes)
    each = len(looped) // len(nodes)
    want = torch.cat([y.flatten() for part in range(each) for y in looped[part::each]])
    ways = [
        (single, torch.stack),
        (single, torch.cat),
        (torch_calls.call(case, module, len(nodes)), torch.cat),
    ]
    if nodes[0]:
        ways.append(
            (
                torch.vmap(single, tuple(None if is_shared else 0 for is_shared in shared)),
                torch.stack,
            )
        )
    for call, join in ways:
        columns = zip(zip(*nodes, strict=True), shared, strict=True)
        xs = [
            c[0] if is_shared else join(c).detach().requires_grad_(c[0].requires_grad)
            for c, is_shared in columns
        ]
        try:
            got = torch.cat([y.flatten() for y in results(call, [xs])])
        except (AssertionError, IndexError, RuntimeError, ValueError):
            continue  # The op does not take its operands joined in this way.
        # A loss gives the mean over the batch.
        expected = want.mean()[None] if len(got) == 1 and len(want) == len(nodes) else want
        is_random = case["op"] == "dropout"
        if got.shape == expected.shape and (
            is_random or got.float().allclose(expected.float(), 1e-3, 1e-4)
        ):
            return call, [xs]
    return None


def peer(case: dict, milliseconds: int) -> dict:
    """PyTorch's times, looped and batched, and whether its results differ from lockgrad's."""
    if case.get("pass") not in ("forward", "backward", "second", "update"):
        return {}
    nodes, module = operands(case), None
    if case["pass"] == "update":
        for (x,) in nodes:
            x.grad = torch.ones_like(x)
        optimizer = torch_calls.OPTIMIZERS[case["op"]]([x for (x,) in nodes], lr=1e-3)
        return {"torch": median(optimizer.step, milliseconds)}
    if "new" in case["attrs"]:
        if (module := torch_calls.layer(case)) is None:
            return {}
        for parameter in module.parameters():
            parameter.data = filled(list(parameter.shape), 0) * 0.1
    call = torch_calls.call(case, module)
    agrees = math.isclose(squares(results(call, nodes)), case["squares"], rel_tol=1e-3)
    found = {
        "differs": not agrees and case["op"] != "dropout",
        "torch": seconds(case, call, nodes, module, milliseconds),
    }
    if len(nodes) > 1 and (joined := batched(case, nodes, module)):
        found["batched"] = seconds(case, *joined, module, milliseconds)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help="part of a name, such as conv2d or /many/"
    )
    parser.add_argument("--milliseconds", type=int, default=5, help="for each case and engine")
    parser.add_argument("--ours", default="cargo bench --quiet --bench ops --")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    command = [*shlex.split(args.ours), "--json", str(args.milliseconds), args.filter]
    plain = {key: value for key, value in os.environ.items() if key not in MALLOC}
    rows = []
    for line in subprocess.check_output(command, env=plain, text=True).splitlines():
        case = json.loads(line)
        row = {"name": case["name"], "ours": case["seconds"]} | peer(case, args.milliseconds)
        row["ratio"] = min(row.get(key, math.inf) for key in ("torch", "batched")) / row["ours"]
        rows.append(row)
    print(f"{'µs':54}{'lockgrad':>11}{'PyTorch':>11}{'batched':>11}{'ratio':>8}")
    for row in sorted(rows, key=lambda row: row["ratio"]):
        times = (
            f"{row[key] * 1e6:.2f}" if key in row else "" for key in ("ours", "torch", "batched")
        )
        ratio = f"{row['ratio']:8.2f}" if "torch" in row else ""
        note = "  RESULTS DIFFER" * row.get("differs", False)
        print(f"{row['name']:54}{''.join(t.rjust(11) for t in times)}{ratio}{note}".rstrip())
    if ratios := [row["ratio"] for row in rows if "torch" in row]:
        slower, mean = sum(ratio < 1 for ratio in ratios), statistics.geometric_mean(ratios)
        print(f"lockgrad is slower in {slower} of {len(ratios)}; the geometric mean is {mean:.2f}")
    return int(any(row.get("differs") for row in rows))


if __name__ == "__main__":
    if not MALLOC.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | MALLOC)
    sys.exit(main())

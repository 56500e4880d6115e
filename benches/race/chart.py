#!/usr/bin/env python3
"""Prints the results of `race.py --json` as a Markdown table, and draws them as a bar chart."""

import argparse
import json
import math
from pathlib import Path

NAMES = {"torch": "PyTorch", "jax": "JAX", "dynet": "DyNet"}
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]
LEFT, TOP, WIDTH, BAR, GAP = 150, 60, 480, 14, 10


def ratio(result: dict) -> float:
    return result["ours"] / result["theirs"]


def peer(result: dict) -> str:
    name = result["peer"].partition(":")[0]
    return NAMES.get(name, name)


def threads(result: dict) -> str:
    return f"{result['threads']} thread" + "s" * (result["threads"] > 1)


def table(rows: list[dict]) -> str:
    head = [
        cell for r in rows[0]["results"] for cell in (f"lockgrad, {threads(r)}", "peer", "ratio")
    ]
    lines = [["workload / batch", *head], ["---"] * (len(head) + 1)]
    for row in rows:
        workload, batch = row["row"].split("/")
        is_latency = workload.startswith("infer-") and batch == "1"
        lines.append([f"`{workload}` / {batch}"])
        for r in row["results"]:
            ours, theirs = (
                f"{1e6 / s:,.0f} µs" if is_latency else f"{s:,.0f}"
                for s in (r["ours"], r["theirs"])
            )
            mark = "**" * (ratio(r) < 1)
            lines[-1] += [ours, f"{peer(r)} {theirs}", f"{mark}{ratio(r):.2f}{mark}"]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def chart(rows: list[dict], isa: str | None) -> str:
    most = math.ceil(max(ratio(result) for row in rows for result in row["results"]))
    scale, pitch = WIDTH / most, BAR * len(rows[0]["results"]) + GAP
    width, bottom = LEFT + WIDTH + 110, TOP + pitch * len(rows)
    title = "lockgrad's speed, as a multiple of the fastest peer's" + (f" ({isa})" if isa else "")
    parts = [box(0, 0, width, bottom + 30, "white"), text(LEFT, 20, title)]
    for tick in range(most + 1):
        x, colour = LEFT + tick * scale, "black" if tick == 1 else "#ddd"
        parts += [
            box(x, TOP - GAP, 1, bottom - TOP + GAP, colour),
            text(x, bottom + 16, f"{tick}x", "middle"),
        ]
    for k, result in enumerate(rows[0]["results"]):
        x, colour = LEFT + 100 * k, COLOURS[k % len(COLOURS)]
        parts += [box(x, 30, 12, 12, colour), text(x + 16, 40, threads(result))]
        for n, row in enumerate(rows):
            r, y = row["results"][k], TOP + n * pitch + k * BAR
            parts.append(box(LEFT, y, ratio(r) * scale, BAR - 1, colour))
            parts.append(text(LEFT + ratio(r) * scale + 5, y + 11, f"{ratio(r):.2f} {peer(r)}"))
    for n, row in enumerate(rows):
        parts.append(text(LEFT - 8, TOP + (n + 0.5) * pitch, row["row"], "end"))
    size = f'width="{width}" height="{bottom + 30}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([start, *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--svg", type=Path, help="write the chart here")
    args = parser.parse_args()
    raced = json.loads(args.results.read_text())
    if bad := [row["row"] for row in raced["rows"] if row["wrong"] or not row["results"]]:
        parser.error(f"the results of {', '.join(bad)} are wrong, or lack lockgrad's")
    print(table(raced["rows"]))
    if args.svg:
        args.svg.write_text(chart(raced["rows"], raced["isa"]))

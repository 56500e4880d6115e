"""Compares the outputs and gradients that `pretrained --dump DIR` wrote with PyTorch's.

It needs torch, transformers, timm and safetensors. It fails unless every element has
|got - want| <= 1e-4 (1 + |want|). PyTorch runs in float64, so that the errors are
lockgrad's alone.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer, BertModel

TOLERANCE = 1e-4
Tensors = dict[str, Tensor]


@dataclass
class Dump:
    """A lockgrad checkpoint: tensors, and values that are kept as JSON."""

    tensors: Tensors
    values: dict[str, Any]

    @staticmethod
    def read(path: Path) -> "Dump":
        with safe_open(path, "pt") as file:
            names, texts = file.keys(), file.metadata()
            tensors = {name: file.get_tensor(name) for name in names}
        prefix = "lockgrad.value."
        keys = [key for key in texts if key.startswith(prefix)]
        return Dump(tensors, {key.removeprefix(prefix): json.loads(texts[key]) for key in keys})


def differentiate(model: nn.Module, outputs: Tensors, labels: list[int]) -> Tensors:
    """The outputs, the loss of their scores and its gradients, under the dump's names."""
    loss = cross_entropy(outputs["scores"], torch.tensor(labels))
    loss.backward()
    results = {f"output.{name}": x.detach() for name, x in (outputs | {"loss": loss}).items()}
    return results | {f"gradient.{name}": x.grad for name, x in model.named_parameters()}


def run_bert(dump: Dump, dtype: torch.dtype) -> Tensors:
    """As PyTorch's users would run it: on one padded batch, with a mask."""
    name = dump.values["model"]
    batch = AutoTokenizer.from_pretrained(name)(
        dump.values["texts"], padding=True, return_tensors="pt"
    )
    mask = batch.attention_mask.bool()
    tokens = [ids[real].tolist() for ids, real in zip(batch.input_ids, mask, strict=True)]
    if tokens != dump.values["tokens"]:
        sys.exit(f"the tokens are {dump.values['tokens']}, but should be {tokens}")
    model = BertModel.from_pretrained(name, add_pooling_layer=False)
    model.head = nn.Linear(model.config.hidden_size, len(dump.tensors["head.bias"]))
    model.head.load_state_dict({key: dump.tensors[f"head.{key}"] for key in ("weight", "bias")})
    states = model.to(dtype).eval()(**batch).last_hidden_state
    scores = model.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
    return differentiate(model, {"states": states[mask], "scores": scores}, dump.values["labels"])


def run_resnet(dump: Dump, dtype: torch.dtype, *, training: bool) -> Tensors:
    name = dump.values["model"]
    source = "local-dir" if Path(name).is_dir() else "hf-hub"
    model = timm.create_model(f"{source}:{name}", pretrained=True).to(dtype).train(training)
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    maps = model.forward_features((dump.tensors["images"].to(dtype) - mean) / std)
    features = model.forward_head(maps, pre_logits=True)
    outputs = {"features": features, "scores": model.fc(features)}
    return differentiate(model, outputs, dump.values["labels"])


def compare(title: str, got: Tensors, want: Tensors) -> bool:
    """Prints the worst errors among the outputs and the gradients, and says if they pass."""
    passed = True
    for kind in ("output", "gradient"):
        ours, theirs = (
            {name: x.shape for name, x in side.items() if name.startswith(kind)}
            for side in (got, want)
        )
        if ours != theirs:
            sys.exit(f"{title}: names or shapes differ: {ours.items() ^ theirs.items()}")
        mixed: dict[str, float] = {}
        relative: dict[str, float] = {}
        for name in theirs:
            size = want[name].double().abs()
            error = (got[name].double() - want[name]).abs()
            mixed[name] = (error / (1 + size)).nan_to_num(nan=torch.inf).max().item()
            # Softmax ignores a shift, so a key's bias has no gradient but rounding errors.
            if not name.endswith("key.bias"):
                relative[name] = (error.max() / size.max()).item()
        print(f"{title}, {len(theirs)} {kind}s")
        for label, errors in (("1 + |want|", mixed), ("max |want|", relative)):
            worst = max(errors, key=errors.__getitem__)
            print(f"  error / ({label}): {errors[worst]:.1e} in {worst}")
        passed &= max(mixed.values()) <= TOLERANCE
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that --dump wrote into")
    parser.add_argument("--single", action="store_true", help="run PyTorch in float32")
    options = parser.parse_args()
    runs = {
        "bert": run_bert,
        "resnet-evaluating": partial(run_resnet, training=False),
        "resnet-training": partial(run_resnet, training=True),
    }
    dtype = torch.float32 if options.single else torch.float64
    verdicts = []
    for name, run in runs.items():
        if (path := options.folder / f"{name}.dump.safetensors").exists():
            dump = Dump.read(path)
            verdicts.append(compare(name, dump.tensors, run(dump, dtype)))
    if not verdicts:
        sys.exit(f"{options.folder} has no dumps")
    if not all(verdicts):
        sys.exit(f"some errors are above {TOLERANCE}")
    print(f"all agree to {TOLERANCE}")


if __name__ == "__main__":
    main()

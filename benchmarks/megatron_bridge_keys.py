"""Hold our keys to Megatron-Bridge's own mappings, and load our checkpoints in it.

    python benchmarks/megatron_bridge_keys.py [MODEL_TYPE ...]

It needs megaferry and Megatron-Bridge in one environment. For each tiny model that Megatron-Bridge
has a class for, its mapping of each of our weights must give the source's tensors, value for value.
Then its loader builds the model from our `run_config.yaml`, and must give transformers' logits.
"""

# ruff: noqa: T201

import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from megatron_bridge import load_auto_bridge

from megaferry.bridge import AutoBridge
from megaferry.bridge.families.registry import BUILT_IN
from megaferry.bridge.hf import hub
from megaferry.bridge.hf.source import Source, open_source
from megaferry.bridge.megatron.weights import LAYERS, layer_of, within_layer
from megaferry.bridge.model.build import single_rank, transformer_config
from megaferry.bridge.model.live import to_torch
from megaferry.bridge.tensors import read
from megaferry.profiles import Profile

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
tiny, stock = import_module("tiny"), import_module("stock")


def parameters(source: Source) -> Iterator[tuple[list[str], torch.Tensor]]:
    """Yield each weight whole, with the names that it may have in a live model."""
    store, sections = source.plan.as_megatron(source.store), defaultdict(list)
    for weight in source.plan.weights:
        tensor = to_torch(read(store, weight.key)).float()[weight.index(None)]
        keys = [key for key in (weight.alias, weight.key) if key]
        if weight.layer is not None:
            number = weight.layer if weight.stack else layer_of(weight.key)
            keys = [f"{LAYERS}{number}.{within_layer(key)}" for key in keys]
        if weight.experts:
            for expert, own in enumerate(tensor):
                yield [key.replace("experts.experts", "experts") + str(expert) for key in keys], own
        elif keys[0].split(".")[-2] in ("weight", "bias"):
            sections[keys[0].rpartition(".")[0]].append(tensor)
        else:
            yield keys, tensor
    for key, parts in sections.items():
        yield [key, key.replace("conv1d.", "conv1d_")], torch.cat(parts)


def differences(peer: Any, source: Source, *, spoiled: bool = False) -> list[str]:
    """Name the weights that the peer does not map, or maps to other values than it should."""
    registry, expected = peer.mapping_registry(), tiny.tensors_in(source.location.folder)
    module = torch.nn.Module()
    module.tensor_model_parallel, found = False, []
    for names, weight in parameters(source):
        own = source.config.architecture.in_layer(layer_of(names[0]) or 0)
        module.config = transformer_config(own, torch.float32)
        if own.value_channels:
            module.config.v_head_dim = own.value_channels
        mapping = next(filter(None, map(registry.megatron_to_hf_lookup, names)), None)
        weight = weight.roll(1, 0) if spoiled else weight
        try:
            made = mapping.megatron_to_hf(weight, module).items() if mapping else ()
        except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
            found.append(f"{within_layer(names[0])} ({type(error).__name__})")
            continue
        if not made or not all(_is_in(tensor, expected.get(name)) for name, tensor in made):
            found.append(within_layer(names[0]).rstrip("0123456789"))
    return list(dict.fromkeys(found))


def _is_in(tensor: torch.Tensor, expected: torch.Tensor | None) -> bool:
    """Where experts are fused, it gives one at a time."""
    if expected is None:
        return False
    parts = expected if expected.dim() > tensor.dim() else [expected]
    candidates = (each for part in parts for each in (part, part.t() if part.dim() == 2 else part))
    return any(each.shape == tensor.shape and torch.equal(each, tensor) for each in candidates)


def loaded_gap(source: Path, checkpoint: Path) -> float:
    """Return how far the model that the peer loads is from transformers."""
    loading = import_module("megatron.bridge.training.model_load_save")
    (model,) = loading.load_megatron_model(str(checkpoint / "release"), use_cpu_init=True)
    return stock.gap(stock.logits_of(model.eval())[..., :101], tiny.hf_logits(source))


def main() -> None:
    """Print a row for each type."""
    auto = load_auto_bridge()
    utilities = import_module("megatron.bridge.utils.instantiate_utils")
    utilities.register_allowed_target_prefix("megaferry.")
    for name in sys.argv[1:] or BUILT_IN:
        with tempfile.TemporaryDirectory() as folder, single_rank():
            model = tiny.save_tiny(Path(folder, "model"), name)
            config = tiny.tiny_config(name)
            classes = {"kimi_k2": "KimiK2ForCausalLM", "sarvam_moe": "SarvamMoEForCausalLM"}
            config.architectures = [classes.get(name, BUILT_IN[name].architecture)]
            try:
                peer = auto(config)._model_bridge
            except (NotImplementedError, ValueError):
                compared = "it has no mapping"
            else:
                source = open_source(hub.locate(model), Profile().convert)
                compared = ", ".join(differences(peer, source)) or "the same"
                assert len(differences(peer, source, spoiled=True)) > 5, "the control must fail"
            loaded = loaded_gap(model, AutoBridge.import_ckpt(model, Path(folder, "ckpt")))
            print(f"| `{name}` | {compared} | {loaded:.0e} |", flush=True)


if __name__ == "__main__":
    main()

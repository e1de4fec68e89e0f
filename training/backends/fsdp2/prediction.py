"""Multi-token-prediction layers in transformers, most of whose models leave them out.

Each is that model's own class with a single layer, which reads the published names by itself.
"""

# transformers is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import re
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from ....common.errors import listed
from ...faults import ModelFault

_OWN = ("enorm.weight", "hnorm.weight", "eh_proj.weight", "norm.weight")
_OF_QWEN = ("pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight", "fc.weight", "norm.weight")
_OF_DEEPSEEK = (*_OWN[:3], "shared_head.norm.weight")
_COPIES = ("embed_tokens.weight", "shared_head.head.weight")
_LAYER = "layers.0."


class Predictor(nn.Module):
    """One depth.

    Args:
        config: That of the text model.
        tensors: Published tensors, with its own among them.
        depth: From 0.
    """

    def __init__(self, config: Any, tensors: Mapping[str, Tensor], depth: int) -> None:
        super().__init__()
        self._prefix = f"model.layers.{config.num_hidden_layers + depth}."
        names = [self._prefix + name for name in _OF_DEEPSEEK]
        if "mtp.fc.weight" in tensors:
            self._prefix, names = f"mtp.layers.{depth}.", [f"mtp.{name}" for name in _OF_QWEN]
        self._names: dict[str, str] = dict(zip(_OWN, names, strict=True))
        self._copies = [self._prefix + name for name in _COPIES if self._prefix + name in tensors]
        state = {
            name.replace(self._prefix, _LAYER): tensor
            for name, tensor in tensors.items()
            if name.startswith(self._prefix) and name not in (*names, *self._copies)
        }
        if lacking := [name for name in names if name not in tensors]:
            raise _misfit(lacking)
        state["norm.weight"] = tensors[names[-1]]
        self.body = _single_layer(config, state)
        self.enorm, self.hnorm = deepcopy(self.body.norm), deepcopy(self.body.norm)
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.load_state_dict({own: tensors[self._names[own]] for own in _OWN[:3]}, strict=False)

    def forward(self, hidden: Tensor, embedded: Tensor, positions: Tensor | None = None) -> Tensor:
        """Return hidden states from those before, and from the embeddings of the next tokens."""
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
        return self.body(inputs_embeds=joined, position_ids=positions, use_cache=False)[0]

    def published(self, model: Any) -> Iterator[tuple[str, Tensor]]:
        """Yield its tensors as they came, with any copies of the model's embedding and head."""
        state = revert_weight_conversion(self.body, self.body.state_dict())
        state |= {name: self.get_parameter(name).data for name in _OWN[:3]}
        for name, tensor in state.items():
            yield self._names.get(name) or name.replace(_LAYER, self._prefix), tensor
        for name in self._copies:
            table = (
                model.get_output_embeddings() if "head" in name else model.get_input_embeddings()
            )
            yield name, table.weight.data.clone()


def _single_layer(config: Any, state: dict[str, Tensor]) -> Any:
    config = deepcopy(config)
    for name in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(config, name, None):
            setattr(config, name, kinds[-1:])
    config.update({"num_hidden_layers": 1, "vocab_size": 1, "pad_token_id": None})
    config.first_k_dense_replace = 0
    kind: Any = transformers.MODEL_MAPPING[type(config)]
    body, found = kind.from_pretrained(
        None,
        config=config,
        state_dict=state | {"embed_tokens.weight": torch.zeros(1, config.hidden_size)},
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    misshapen = (name for name, *_ in found["mismatched_keys"])
    if wrong := sorted([*found["missing_keys"], *found["unexpected_keys"], *misshapen]):
        raise _misfit(wrong)
    del body.embed_tokens
    return body


def _misfit(names: list[str]) -> ModelFault:
    cause = listed("a multi-token-prediction layer does not match the config in", names)
    return ModelFault(cause, "Leave train.mtp_weight out.")


def names_beside(folder: Path, layers: int) -> dict[str, Path]:
    """Find the tensors of such layers among the files of a model with so many others."""
    found: dict[str, Path] = {}
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                number = re.match(r"model\.layers\.(\d+)\.", name)
                if int(number[1]) >= layers if number else re.match(r"(model\.)?mtp[._]", name):
                    found[name] = path
    return found


def tensors_beside(folder: Path, layers: int) -> dict[str, Tensor]:
    """Read them."""
    found: dict[str, Tensor] = {}
    for name, path in names_beside(folder, layers).items():
        with safe_open(path, "pt") as file:
            found[name] = file.get_tensor(name)
    return found


def count_depths(names: Collection[str]) -> int:
    """Count the layers among those that a `Predictor` can be."""
    if any(".indexer." in name for name in names):
        return 0
    return sum(
        bool(re.fullmatch(r"model\.layers\.\d+\.eh_proj\.weight|mtp\.fc\.weight", n)) for n in names
    )

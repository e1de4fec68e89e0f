"""Tiny models with multi-token-prediction layers, and those layers as transformers runs them."""

from copy import deepcopy

import torch
from torch import nn
from transformers.modeling_layers import MtpLayer

from tiny import edit_config, edit_tensors, save_tiny, tensors_in, tiny_model

_DEEPSEEK = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
_QWEN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


def prediction_layer(family, depth, **changes):
    """One of transformers' own, around the last layer of another tiny model."""
    other = tiny_model(family, seed=depth + 1, **changes).model
    block, norm = other.layers[-1], type(other.norm)
    layer = MtpLayer(other.config, lambda *_: deepcopy(block), norm, 0)
    generator = torch.Generator().manual_seed(depth)
    for part in (layer.enorm, layer.hnorm, layer.eh_proj, layer.post_norm):
        centre = part.weight.data if part.weight.dim() == 1 else 0
        part.weight.data = torch.randn(part.weight.shape, generator=generator) * 0.1 + centre
    return layer


def names_of(family, depth, layers=4):
    """The published prefix of a depth's block, and the names of its four other weights."""
    if family.startswith("qwen"):
        return f"mtp.layers.{depth}.", [f"mtp.{name}.weight" for name in _QWEN]
    prefix = f"model.layers.{layers + depth}."
    return prefix, [f"{prefix}{name}.weight" for name in _DEEPSEEK]


def save_predicting(folder, family, depths=1, **changes):
    save_tiny(folder, family, **changes)
    added, own = {}, tensors_in(folder)
    for depth in range(depths):
        other = tensors_in(save_tiny(folder.with_name("other"), family, seed=depth + 1, **changes))
        layer, (prefix, names) = prediction_layer(family, depth, **changes), names_of(family, depth)
        added |= {prefix + n.split(".", 3)[3]: t for n, t in other.items() if ".layers.3." in n}
        parts = (layer.enorm, layer.hnorm, layer.eh_proj, layer.post_norm)
        added |= {name: part.weight.data for name, part in zip(names, parts, strict=True)}
        if family == "deepseek_v3":
            added[f"{prefix}embed_tokens.weight"] = own["model.embed_tokens.weight"].clone()
            added[f"{prefix}shared_head.head.weight"] = own["lm_head.weight"].clone()
    edit_tensors(folder, lambda tensors: tensors.update(added))
    if not family.startswith("qwen"):
        edit_config(folder, num_nextn_predict_layers=depths)
    return folder


class Predicting(nn.Module):
    """Gives the logits of the model and of each depth, for samples that are padded at their end."""

    def __init__(self, model, layers):
        super().__init__()
        self.model, self.layers = model, nn.ModuleList(layers)

    def forward(self, tokens):
        body = self.model.model
        hidden = body(tokens, use_cache=False).last_hidden_state
        logits = [self.model.lm_head(hidden)]
        for depth, layer in enumerate(self.layers, start=1):
            length = tokens.shape[1] - depth
            positions = torch.arange(depth, depth + length).expand(len(tokens), -1)
            axes = 3 if "qwen3_5" in body.config.model_type else None
            angles = body.rotary_emb(hidden, positions.expand(3, -1, -1) if axes else positions)
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            embedded = body.embed_tokens(tokens[:, depth:])
            hidden = layer(embedded, hidden[:, :length], angles, mask, positions, None)
            logits.append(self.model.lm_head(hidden))
        return logits

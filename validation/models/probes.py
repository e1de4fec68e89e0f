"""The inputs on which the two models are compared."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...bridge.architecture import Architecture
from ...bridge.formats.files import read_json
from ...bridge.hf import hub
from ...training.data.corpus import default_text, load_tokenizer
from ..subject import Subject

_TOKENS = 96
_PAST = 16
FAR = "far positions"


class ProbeImages(NamedTuple):
    """A probe's images, as each side takes them.

    Attributes:
        arguments: For transformers: all that its processor makes of the probe, and of a copy.
        each: For Megatron: each image's span and grid, and what is made of it alone.
    """

    arguments: dict[str, Tensor]
    each: list[tuple[int, int, tuple[int, int], dict[str, Tensor]]]


@dataclass(frozen=True)
class Probe:
    """One sequence: its tokens, the position of each, and any images among them."""

    name: str
    ids: Tensor
    positions: Tensor
    images: ProbeImages | None = None

    def shortened(self, length: int) -> "Probe":
        """Return its start."""
        return Probe(self.name, self.ids[:length], self.positions[:length], self.images)


def make_probes(subject: Subject) -> tuple[list[Probe], list[str]]:
    """Return the probes, random tokens first, and what they leave unexercised."""
    model, budget = subject.source.config.architecture, subject.profile.verify.max_tokens
    limit, generator = model.max_sequence_length, torch.Generator().manual_seed(0)
    length = longest = min(_TOKENS, budget, limit)
    unexercised: list[str] = []
    thresholds = _thresholds(model) | _thresholds(subject.model)
    for threshold, what in sorted(item for item in thresholds.items() if item[0] < limit):
        needed = min(threshold + _PAST, limit)
        if needed <= budget:
            longest = max(longest, needed)
        else:
            unexercised.append(
                f"{what} of {threshold:,} tokens; it needs verify.max_tokens={needed}"
            )

    # transformers gives the padding token no gradient, and Megatron does.
    avoided = {subject.source.config.text.get("pad_token_id"), 0, *_media_tokens(subject)}
    usable = torch.tensor([i for i in range(model.vocab_size) if i not in avoided])

    def random(count: int) -> Tensor:
        return usable[torch.randint(len(usable), (count,), generator=generator)]

    probes = [Probe("random tokens", random(longest), torch.arange(longest))]
    if model.long_rope and longest > model.long_rope[0]:
        short = min(length, model.long_rope[0] - 1)
        probes.append(Probe("a short sample", random(short), torch.arange(short)))
    tokenizer = load_tokenizer(subject.source.location.folder)
    text = default_text()[:2000]
    ids: list[int] = tokenizer(text, verbose=False)["input_ids"][:length] if tokenizer else []
    if len(ids) > 1 and max(ids) < model.vocab_size:
        probes.append(Probe("text", torch.tensor(ids), torch.arange(len(ids))))
    else:
        unexercised.append("real text, for want of a tokenizer that fits the model")
    if limit > length:
        # RoPE sees only distances, so the tokens are spread out, up to the last position.
        inner = 1 + torch.randperm(limit - 2, generator=generator)[: length - 2].sort().values
        spread = torch.cat([torch.tensor([0]), inner, torch.tensor([limit - 1])])
        probes.append(Probe(FAR, random(length), spread))
    return probes, unexercised


def _media_tokens(subject: Subject) -> list[int]:
    """List those that a wrapper may replace, though it is given no image."""
    stated = read_json(subject.source.location.folder / hub.CONFIG)
    names = ("image_token_id", "image_token_index", "video_token_id", "audio_token_id")
    return [stated[name] for name in names if type(stated.get(name)) is int]


def _thresholds(model: Architecture) -> dict[int, str]:
    """Name the lengths past which some layer does something that it does not do before."""
    is_recurrent = model.parallel_mamba or {"M", "G"} & {kind.symbol for kind in model.kinds}
    found = {
        "the window": model.window_size and model.window_size[0] + 1,
        "the chunk": model.attention_chunk_size,
        "the indexer's choice": model.dsa_indexer_topk,
        "LongRoPE's first length": model.long_rope and model.long_rope[0],
        "the queries' first scale": model.nope_query_growth and model.nope_query_growth[1],
        # The longest that transformers or a kernel takes.
        "the scan's chunk": 256 if is_recurrent else None,
    }
    return {length: what for what, length in found.items() if length}


def by_length(probes: list[Probe], *, far_apart: bool) -> list[list[Probe]]:
    """Group probes into batches, each of which costs one pass over the weights.

    With LongRoPE, far positions need a batch of their own, as transformers picks one table for it.
    """
    batches: dict[tuple[int, bool], list[Probe]] = defaultdict(list)
    for probe in probes:
        batches[len(probe.ids), far_apart and probe.name == FAR].append(probe)
    return [*batches.values()]

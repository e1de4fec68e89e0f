"""The inputs on which the two models are compared."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...training.data.corpus import default_text, load_tokenizer
from ..subject import Subject

_TOKENS = 96
_PAST_WINDOW = 16
FAR = "far positions"


@dataclass(frozen=True)
class Probe:
    """One sequence: its tokens, and the position of each."""

    name: str
    ids: Tensor
    positions: Tensor

    def shortened(self, length: int) -> "Probe":
        """Return its start."""
        return Probe(self.name, self.ids[:length], self.positions[:length])


def make_probes(subject: Subject) -> tuple[list[Probe], list[str]]:
    """Return the probes, random tokens first, and what they leave unexercised."""
    model, budget = subject.source.config.architecture, subject.profile.verify.max_tokens
    limit, generator = model.max_sequence_length, torch.Generator().manual_seed(0)
    length = longest = min(_TOKENS, budget, limit)
    unexercised: list[str] = []
    windows = [m.window_size[0] + 1 for m in (model, subject.model) if m.window_size]
    for window in sorted(window for window in set(windows) if window < limit):
        needed = min(window + _PAST_WINDOW, limit)
        if needed <= budget:
            longest = max(longest, needed)
        else:
            unexercised.append(
                f"the window of {window:,} tokens; it needs verify.max_tokens={needed}"
            )

    # transformers gives the padding token no gradient, and Megatron does.
    padding = subject.source.config.entries.get("pad_token_id")
    usable = torch.tensor([i for i in range(model.vocab_size) if i not in (padding, 0)])

    def random(count: int) -> Tensor:
        return usable[torch.randint(len(usable), (count,), generator=generator)]

    probes = [Probe("random tokens", random(longest), torch.arange(longest))]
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


def by_length(probes: list[Probe]) -> list[list[Probe]]:
    """Group probes into batches, each of which costs one pass over the weights."""
    lengths = dict.fromkeys(len(probe.ids) for probe in probes)
    return [[probe for probe in probes if len(probe.ids) == length] for length in lengths]

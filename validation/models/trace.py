"""What a forward pass leaves behind, and how far two of those may lie apart."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .probes import FAR, Probe

# Two correct implementations differ by about the reference's own noise, so this is ample.
MARGIN = 8
# Below this, a relative error is a few roundings, even where the noise happened to be none.
FLOOR = 2e-6
# However noisy a model is, a relative error above this is a fault. At far positions one rounding
# of an angle is a hundredth of a radian, so there the cap only keeps scaling faults apart.
CAP, FAR_CAP = 2e-4, 5e-2
# Where the reference's own rounding in fp32 is above a cap, the arithmetic widens, not the cap.
IN_FP64 = "compared in fp64, because this model's rounding in fp32 is above the cap"


_WORDS = {
    "self_attention": "attention",
    "mlp": "MLP",
    "vision": "vision tower",
    "deepstack": "deepstack features",
}


class Tap(NamedTuple):
    """The residual stream just after one module, or something by which images enter it."""

    layer: int | None
    module: str

    def __str__(self) -> str:
        part = _WORDS.get(self.module, self.module)
        part = part.replace("_layernorm", " norm").replace("_", " ")
        return f"the {part}" if self.layer is None else f"the {part} of layer {self.layer}"


EMBEDDING = Tap(None, "embedding")
FINAL_NORM = Tap(None, "final_layernorm")
OUTPUT = Tap(None, "output_layer")
POSITIONS = Tap(None, "positions")
#: The modules of taps that only images have, in a layer.
MASK, DEEPSTACK = "attention_mask", "deepstack"


@dataclass
class Trace:
    """One batch's pass. Tensors are on the CPU, by probe and then position.

    Attributes:
        streams: In the order of the model, ending with the logits.
        routes: For each layer with experts, which of them each token went to.
        experts: For each such layer, one input for each expert and what the expert made of it.
        keys: For each layer with an indexer, the positions of the keys that each query read.
    """

    streams: dict[Tap, Tensor] = field(default_factory=dict[Tap, Tensor])
    routes: dict[int, Tensor] = field(default_factory=dict[int, Tensor])
    experts: dict[int, tuple[Tensor, Tensor]] = field(default_factory=lambda: {})
    keys: dict[int, Tensor] = field(default_factory=dict[int, Tensor])


@dataclass
class Expectation:
    """The reference's pass, and its own rounding noise.

    Attributes:
        probes: The batch.
        trace: The pass.
        noise: At each tap, each probe's relative error when inputs move by one rounding.
        logit_noise: The same for the logits, as their largest absolute difference.
    """

    probes: list[Probe]
    trace: Trace = field(default_factory=Trace)
    noise: dict[Tap, Tensor] = field(default_factory=dict[Tap, Tensor])
    logit_noise: Tensor = field(default_factory=lambda: torch.empty(0))

    def keep(self, tap: Tap, output: Tensor | tuple[Tensor, ...]) -> None:
        """Note what the reference has at a tap, for the probes and then for their noisy copies."""
        plain, noisy = (output[0] if isinstance(output, tuple) else output).detach().chunk(2)
        self.trace.streams[tap] = plain.to("cpu", copy=True)
        self.noise[tap] = relative_error(noisy, plain).cpu()

    def before(self, tap: Tap) -> Tap:
        """Return the tap at which the input of a tap's module was taken."""
        taps = [*self.noise]
        return taps[taps.index(tap) - 1]

    def limit(self, tap: Tap) -> Tensor:
        """Return each probe's limit for the relative error at a tap."""
        return self._bounded(self.noise[tap], 1.0)

    def logit_limit(self) -> Tensor:
        """Return each probe's limit for the largest absolute difference of the logits."""
        return self._bounded(self.logit_noise, self.trace.streams[OUTPUT].abs().amax(dim=(1, 2)))

    def _bounded(self, noise: Tensor, scale: Tensor | float) -> Tensor:
        caps = torch.tensor([FAR_CAP if probe.name == FAR else CAP for probe in self.probes])
        return torch.minimum(MARGIN * noise + FLOOR * scale, caps * scale)


def nudged(batch: Tensor) -> Tensor:
    """Put the second half of a batch off by one rounding."""
    signs = torch.randint(2, batch.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    signs[: len(batch) // 2] = 0
    return batch * (1 + torch.finfo(torch.float32).eps * signs.to(batch.device))


def relative_error(found: Tensor, expected: Tensor) -> Tensor:
    """Return the worst token's error in each row, relative to that token's own size.

    A few tokens are thousands of times larger than the rest, and would hide them in any maximum.
    """
    size = expected.square().sum(dim=-1).sqrt().clamp_min(torch.finfo(torch.float32).tiny)
    return ((found - expected).square().sum(dim=-1).sqrt() / size).amax(dim=-1)


def largest_difference(found: Tensor, expected: Tensor) -> Tensor:
    """Return the largest absolute difference in each row."""
    return (found - expected).abs_().amax(dim=(1, 2))

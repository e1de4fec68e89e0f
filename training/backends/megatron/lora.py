"""LoRA and DoRA on Megatron's parallel linears, with one adapter for each of peft's."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor, nn
from torch.nn import functional

from ....bridge.architecture import Architecture
from ....bridge.model.build import layers_of
from ....profiles.training import Lora
from ..adapters import PREFIX, Linear, Module, initial_a
from .expert_lora import ExpertAdapter
from .freezing import pass_gradients

#: By how a linear is cut, and whether the sequence is too.
_EXCHANGES: dict[tuple[str, bool], Any] = {
    ("row", True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
    ("row", False): tensor_parallel.reduce_from_tensor_model_parallel_region,
    ("column", True): tensor_parallel.gather_from_sequence_parallel_region,
    ("column", False): tensor_parallel.copy_to_tensor_model_parallel_region,
}


class Adapter(nn.Module):
    """The adapters of one linear, such as those of q, k and v on the fused projection.

    They are small, so every tensor-parallel rank holds them whole and uses its own rows or columns.
    """

    def __init__(
        self, linear: Any, described: Linear, modules: Sequence[Module], lora: Lora, seed: int
    ) -> None:
        super().__init__()
        # In a tuple, so that the frozen linear does not become a part of this module.
        self._holder, self._names = (linear,), [module.name for module in modules]
        self._scale, self._dropout = lora.alpha / lora.rank, lora.dropout
        self._cut = _cut_of(linear)
        self._group: Any = parallel_state.get_tensor_model_parallel_group()
        self._by_sequence: bool = linear.config.sequence_parallel
        base: Tensor = linear.weight
        rows, self._columns = self._own_part(described)
        height = sum(described.sections)
        # For each module: which of this rank's rows are its own, and which of its rows those are.
        found = [torch.from_numpy(module.row_of(height))[rows] for module in modules]
        self._here = [(row >= 0).nonzero().flatten().to(base.device) for row in found]
        self._there = [row[row >= 0].to(base.device) for row in found]

        first = (initial_a(module.name, module.shape[1], lora.rank, seed) for module in modules)
        self.a = nn.ParameterList(torch.from_numpy(drawn).to(base) for drawn in first)
        self.b = nn.ParameterList(base.new_zeros(m.shape[0], lora.rank) for m in modules)
        self.magnitudes = nn.ParameterList()
        # A gradient is a rank's share of the whole if the rank saw a share of either axis.
        _sum_gradients(self.a, self._cut == "row" or self._by_sequence)
        _sum_gradients(self.b, self._cut == "column" or self._by_sequence)
        # Transformer Engine fuses a norm into some linears, and what they multiply is its output.
        self._has_norm = hasattr(linear, "return_layernorm_output")
        if self._has_norm:
            linear.return_layernorm_output = True
        if hasattr(linear, "hook_before_norm"):
            linear.hook_before_norm = self._adapt
        else:
            linear.register_forward_hook(self._adapt)

    @property
    def base(self) -> Tensor:
        """The frozen weight."""
        return self._holder[0].weight

    def decompose(self) -> None:
        """Make this DoRA: each row's length is trained apart from its direction."""
        lengths = self._lengths(self.base.float())
        for b, here, there in zip(self.b, self._here, self._there, strict=True):
            whole = lengths.new_zeros(len(b)).index_put((there,), lengths[here])
            if self._cut == "column":
                dist.all_reduce(whole, group=self._group)
            self.magnitudes.append(whole.to(self.base))
        _sum_gradients(self.magnitudes, self._cut == "column" or self._by_sequence)

    @torch.no_grad()
    def merged(self) -> Tensor:
        """Return this rank's part of the weight, with the adapters merged into it."""
        weight = self._direction()
        if self.magnitudes:
            weight = weight * self._stretch(weight)[:, None]
        return weight.to(self.base.dtype)

    def merges(self) -> Iterator[tuple[Tensor, Callable[[], Tensor]]]:
        """Yield the frozen weight, with what merges the adapters into it."""
        yield self.base, self.merged

    def by_peft_name(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameters."""
        kinds = {"lora_A.weight": self.a, "lora_B.weight": self.b}
        for leaf, parameters in (kinds | {"lora_magnitude_vector": self.magnitudes}).items():
            yield from zip((f"{name}.{leaf}" for name in self._names), parameters, strict=False)

    def _own_part(self, described: Linear) -> tuple[Tensor, slice]:
        linear = self._holder[0]
        ranks, rank = (self._group.size(), self._group.rank()) if self._cut else (1, 0)
        rows, width = torch.arange(sum(described.sections)), self.base.shape[1]
        if self._cut == "row":
            return rows, slice(rank * width, (rank + 1) * width)
        # Each rank has its share of the gate, then its share of the up projection.
        is_gated = "linear_fc1" in described.name and linear.config.gated_linear_unit
        sections = rows.chunk(2) if is_gated else rows.split(described.sections)
        return torch.cat([section.view(ranks, -1)[rank] for section in sections]), slice(None)

    def _factors(self) -> tuple[Tensor, Tensor]:
        """Return this rank's down and up projection, each with all modules side by side."""
        blank = self.base.new_zeros(len(self.base), self.b[0].shape[1])
        placed = zip(self.b, self._here, self._there, strict=True)
        up = torch.cat([blank.index_put((here,), b[there]) for b, here, there in placed], dim=1)
        return torch.cat([*self.a])[:, self._columns], up

    @torch.no_grad()
    def _direction(self) -> Tensor:
        down, up = self._factors()
        return torch.addmm(self.base.float(), up.float(), down.float(), alpha=self._scale)

    def _lengths(self, weight: Tensor) -> Tensor:
        squares = weight.square().sum(dim=1)
        if self._cut == "row":
            dist.all_reduce(squares, group=self._group)
        return squares.sqrt()

    def _stretch(self, direction: Tensor) -> Tensor:
        """Return each row's factor. As in peft, its length gets no gradient."""
        lengths = self._lengths(direction).clamp(min=torch.finfo(torch.float32).tiny)
        stretch = torch.ones_like(lengths)
        for magnitude, here, there in zip(self.magnitudes, self._here, self._there, strict=True):
            stretch = stretch.index_put((here,), magnitude[there] / lengths[here])
        return stretch

    def _adapt(self, linear: Any, inputs: tuple[Tensor, ...], result: Any) -> Any:
        hidden, (output, later_bias) = inputs[0], result[:2]
        if self._has_norm:
            # Megatron returns `(output, bias, normed)`, or else `((output, normed), None)`.
            output, *_, hidden = result if len(result) == 3 else output
        down, up = self._factors()
        dropped = functional.dropout(hidden, self._dropout, self.training)
        narrow = self._exchange(functional.linear(dropped, down))
        output = output + functional.linear(narrow * self._scale, up)
        if self.magnitudes:
            # Transformer Engine's linears have an empty bias in place of none.
            added = later_bias is None and linear.bias is not None and linear.bias.numel()
            bias = linear.bias if added else 0
            output = ((output - bias) * self._stretch(self._direction())).type_as(output) + bias
        return output, later_bias

    def _exchange(self, narrow: Tensor) -> Any:
        """Do to the low-rank activations what the linear does to its own, at a fraction's cost."""
        return (
            _EXCHANGES[self._cut, self._by_sequence](narrow, group=self._group)
            if self._cut
            else narrow
        )


class Adapters(nn.ModuleList):
    """The adapters of one chunk, which a checkpoint holds under peft's names."""

    def sharded_state_dict(self, prefix: str = "", *_: object, **__: object) -> dict[str, Any]:
        """Describe each parameter as one whole tensor, of which other ranks hold copies."""
        replica = (
            parallel_state.get_tensor_model_parallel_rank(),
            parallel_state.get_data_parallel_rank(with_context_parallel=True),
        )
        return {
            prefix + name: ShardedTensor.from_rank_offsets(
                PREFIX + name, data, replica_id=(int(getattr(adapter, "is_copy", 0)), *replica)
            )
            for adapter in cast("Iterable[Any]", self)
            for name, data in adapter.by_peft_name()
        }


def add_adapters(
    chunk: Any,
    model: Architecture,
    chosen: Mapping[Linear, Sequence[Module]],
    lora: Lora,
    *,
    dora: bool,
    seed: int,
) -> list[Adapter | ExpertAdapter]:
    """Freeze a loaded chunk, and adapt those of the chosen linears that it holds."""
    chunk.requires_grad_(False)
    layers = {
        (number, kind.module == "mlp"): held for number, kind, held in layers_of(chunk, model)
    }
    adapters = [
        ExpertAdapter(layer, linear, modules[0], lora, seed)
        if modules[0].experts
        else Adapter(layer.get_submodule(linear.name), linear, modules, lora, seed)
        for linear, modules in chosen.items()
        if (layer := layers.get((linear.layer, linear.name.startswith("mlp.")))) is not None
    ]
    for adapter in adapters if dora else ():
        assert isinstance(adapter, Adapter)
        adapter.decompose()
    chunk.adapters = Adapters(adapters)
    if chunk.pre_process:
        pass_gradients(chunk)
    return adapters


def _cut_of(linear: Any) -> Literal["row", "column"] | None:
    """Say how tensor-parallel ranks share a linear. Transformer Engine's may be whole on each."""
    if hasattr(linear, "parallel_mode"):
        return linear.parallel_mode
    return "row" if isinstance(linear, tensor_parallel.RowParallelLinear) else "column"


def _sum_gradients(parameters: nn.ParameterList, summed: bool) -> None:
    for parameter in parameters:
        vars(parameter)["sum_gradients_across_tp_domain"] = summed

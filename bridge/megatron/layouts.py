"""Which parallel layouts divide a model."""

from dataclasses import asdict, dataclass
from itertools import product

from ..architecture import Architecture


@dataclass(frozen=True)
class Layout:
    """The sizes of tensor, pipeline, context, data and expert parallelism.

    `etp` is tensor parallelism within experts, where that is not `tp`.
    """

    tp: int = 1
    pp: int = 1
    cp: int = 1
    dp: int = 1
    ep: int = 1
    etp: int | None = None

    @property
    def sizes(self) -> dict[str, int]:
        """Those that it has, by name."""
        return {name: size for name, size in asdict(self).items() if size}

    @property
    def _telling(self) -> dict[str, int]:
        return {name: size for name, size in self.sizes.items() if size > 1 or name == "etp"}

    @property
    def expert_ranks(self) -> int:
        """How many ranks of a replica can each have other experts."""
        return self.cp * self.tp // (self.etp or self.tp)

    @property
    def ranks(self) -> int:
        """The world size."""
        return self.tp * self.pp * self.cp * self.dp

    @property
    def label(self) -> str:
        """One word to search by, such as `tp2-dp4`."""
        return "-".join(f"{k}{size}" for k, size in self._telling.items()) or "dp1"

    def __str__(self) -> str:
        sizes = [f"parallel.{name}={size}" for name, size in self._telling.items()]
        return " ".join(sizes) or "one rank"


def misfits(model: Architecture, layout: Layout, *, uneven: bool = False) -> list[str]:
    """Say in each way in which a layout does not divide a model, into stages that may be uneven."""
    cut = {what: count for kind in model.kinds for what, count in kind.divided(model).items()}
    problems = [
        f"parallel.tp={layout.tp} does not divide this model's {count} {what}"
        for what, count in cut.items()
        if count % layout.tp
    ][:1]
    for kind in model.kinds if layout.cp > 1 else ():
        problems += [
            f"parallel.tp x parallel.cp, which is {layout.tp * layout.cp}, does not divide this "
            f"model's {count} {what}"
            for what, count in kind.divided_with_context(model).items()
            if count % (layout.tp * layout.cp)
        ]
    if model.num_layers % layout.pp and not (uneven and end_stages(model.num_layers, layout.pp)):
        problems.append(
            f"parallel.pp={layout.pp} does not divide this model's {model.num_layers} layers"
        )
    if layout.ep > 1 and (model.num_moe_experts or 1) % layout.ep:
        experts = model.num_moe_experts or "no"
        problems.append(f"parallel.ep={layout.ep} does not divide this model's {experts} experts")
    elif layout.etp and not model.num_moe_experts:
        problems.append("parallel.etp needs a mixture of experts")
    elif layout.etp and (layout.tp % layout.etp or expert_tp(model, layout) != layout.etp):
        problems.append("parallel.etp must divide parallel.tp, and be 1 for experts with biases")
    elif layout.expert_ranks * layout.dp % layout.ep:
        more = " x parallel.tp / parallel.etp" * bool(layout.etp)
        problems.append(
            f"parallel.ep={layout.ep} does not divide parallel.dp x parallel.cp{more}, "
            f"which is {layout.expert_ranks * layout.dp}"
        )
    return problems


def expert_tp(model: Architecture, layout: Layout) -> int:
    """Return over how many ranks one expert is cut. Megatron cannot cut one that has biases."""
    return 1 if model.num_moe_experts and model.add_bias_linear else layout.etp or layout.tp


def end_stages(layers: int, stages: int) -> tuple[int, int] | None:
    """Return how many layers the first and the last stage get, if those between get equally many.

    The ends get the fewest, because they also hold the embedding and the head.
    """
    for middle in range(-(-layers // stages), 0, -1):
        if (ends := layers - middle * (stages - 2)) >= 2:
            return ends - ends // 2, ends // 2
    return None


def layouts_for(model: Architecture, ranks: int) -> list[Layout]:
    """List the layouts of this many ranks, without context or expert parallelism, that fit."""
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    layouts = (Layout(tp=tp, pp=pp, dp=ranks // (tp * pp)) for tp, pp in product(sizes, sizes))
    return [layout for layout in layouts if layout.ranks == ranks and not misfits(model, layout)]


def sizes_that_fit(model: Architecture) -> dict[str, list[int]]:
    """List the sizes of tensor, pipeline and expert parallelism that divide a model."""
    most = {"tp": model.num_query_groups, "pp": model.num_layers, "ep": model.num_moe_experts or 1}
    return {
        kind: [n for n in range(1, limit + 1) if not misfits(model, Layout(dp=n, **{kind: n}))]
        for kind, limit in most.items()
    }

"""The plots of the evidence."""

# matplotlib's keyword arguments are untyped.
# pyright: reportUnknownMemberType=false

import io
import math
from typing import Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..evidence import Evidence, LayerError, RankSpeed, Training, within

_COLOURS = ("#1f6fb2", "#1b8a5a", "#8a56b8", "#b07a12", "#0f8b99")
_FAULT = "#c62828"
# A logarithmic axis cannot show an error of zero, so it is drawn here.
_EXACT = 1e-9
_SHARE_OF_LAYER = {
    "attention_mask": 0.1,
    "self_attention": 0.25,
    "mixer": 0.25,
    "mlp": 0.75,
    "deepstack": 0.9,
}


def plots(evidence: Evidence) -> dict[str, Figure]:
    """Draw whatever the evidence has figures for, by file name."""
    drawn: dict[str, Figure] = {}
    if evidence.layer_errors:
        drawn["error_by_layer"] = _error_by_layer(evidence.layer_errors)
    if evidence.train and evidence.train.losses:
        drawn["loss"] = _loss(evidence.train)
    if evidence.train and any(map(_score, evidence.train.speeds)):
        drawn["rank_speeds"] = _rank_speeds(evidence.train.speeds)
    return drawn


def rendered(figure: Figure, kind: Literal["svg", "png"]) -> bytes:
    """Return a plot as a file's bytes."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "megaferry"}):
        figure.savefig(buffer, format=kind, dpi=150)
    return buffer.getvalue()


def _axes(x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, axes


def _error_by_layer(errors: list[LayerError]) -> Figure:
    figure, axes = _axes("layer (attention, then MLP)", "relative error")
    end = 1 + max(error.layer or 0 for error in errors)
    outside = {"embedding": -0.25, "final_layernorm": end + 0.25, "output_layer": end + 0.75}
    outside |= {"vision": -1.0, "projector": -0.75, "deepstack": -0.6, "positions": -0.4}

    def x(error: LayerError) -> float:
        inside = error.layer is not None
        return (error.layer or 0) + (_SHARE_OF_LAYER if inside else outside)[error.module] - 0.5

    def y(error: LayerError) -> float:
        finite = error.error is not None and math.isfinite(error.error)
        return max(error.error or 0, _EXACT) if finite else 1.0

    for probe, colour in zip(dict.fromkeys(e.probe for e in errors), _COLOURS, strict=False):
        own = [error for error in errors if error.probe == probe]
        axes.plot([*map(x, own)], [*map(y, own)], ".-", color=colour, label=probe, linewidth=1.2)
        limits = [error.limit or math.nan for error in own]
        axes.plot([*map(x, own)], limits, "--", color=colour, linewidth=0.9, alpha=0.7)
    axes.plot([], [], "--", color="#666", linewidth=0.9, label="limit")
    if beyond := [error for error in errors if not within(error.error, error.limit)]:
        first = min(beyond, key=x)
        axes.plot(
            x(first), y(first), "o", mfc="none", mec=_FAULT, ms=13, mew=2, label="first fault"
        )
    layers = range(0, end, math.ceil(end / 16))
    axes.set_xticks([-0.75, *layers, end + 0.25], ["in", *map(str, layers), "out"])
    axes.set_yscale("log")
    axes.set_ylim(bottom=_EXACT / 3)
    decades = range(-7, math.ceil(math.log10(axes.get_ylim()[1])), 2)
    axes.set_yticks([_EXACT, *(10.0**n for n in decades)], ["exact", *(f"1e{n}" for n in decades)])
    axes.minorticks_off()
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    return figure


def _loss(train: Training) -> Figure:
    losses = [math.nan if x is None else x for x in train.losses]
    figure, axes = _axes("step", "loss")
    style = ".-" if len(losses) <= 100 else "-"
    axes.plot(range(1, len(losses) + 1), losses, style, color=_COLOURS[0], lw=1.2, label="training")
    if held_out := train.validation_losses:
        values = [math.nan if x is None else x for x in held_out.values()]
        axes.plot([*held_out], values, "o-", color=_COLOURS[1], label="validation")
        if train.best_step in held_out:
            best = (train.best_step, values[[*held_out].index(train.best_step)])
            axes.plot(*best, "o", mfc="none", mec=_COLOURS[1], ms=13, label="best")
        axes.legend(frameon=False)
    return figure


def _score(speed: RankSpeed) -> float | None:
    return min(filter(None, (speed.relative, speed.individual)), default=None)


def _rank_speeds(speeds: list[RankSpeed]) -> Figure:
    figure, axes = _axes("step", "rank")
    scores = {(s.rank, s.step): score for s in speeds if (score := _score(s))}
    steps, ranks = sorted({step for _, step in scores}), 1 + max(rank for rank, _ in scores)
    grid = [[scores.get((rank, step), math.nan) for step in steps] for rank in range(ranks)]
    edges = [rank - 0.5 for rank in range(ranks + 1)]
    mesh = axes.pcolormesh([0, *steps], edges, grid, vmin=0, vmax=1, cmap="RdYlBu", rasterized=True)
    figure.colorbar(mesh, label="score (the lower of relative and individual)")
    if slow := [speed for speed in speeds if speed.is_straggler]:
        middle = {end: (start + end) / 2 for start, end in zip([0, *steps], steps, strict=False)}
        places = [middle[speed.step] for speed in slow], [speed.rank for speed in slow]
        axes.plot(*places, "x", color="black", label="straggler")
        figure.legend(loc="outside upper center", frameon=False)
    axes.grid(visible=False)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure

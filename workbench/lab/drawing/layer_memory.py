"""Pictures of what each layer of a model remembers, and of the memory that this takes."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from workbench.lab.drawing.charts import label_line_ends
from workbench.lab.drawing.style import (
    BLUE,
    FAINT,
    GREEN,
    MOST_BARS,
    ORANGE,
    SKY,
    canvas,
    colours,
    first_of,
    number,
    styled,
)
from workbench.model.config import Config
from workbench.model.layers import Attention, Recurrent

REMEMBERED = {
    "all tokens": BLUE,
    "all tokens, but reads a few": GREEN,
    "a window": SKY,
    "nothing: reads another layer's": FAINT,
    "one state": ORANGE,
}


def _remembered(config: Config, layer: Attention | Recurrent) -> str:
    if isinstance(layer, Recurrent):
        return "one state"
    if layer.kv_from is not None:
        return "nothing: reads another layer's"
    if layer.window:
        return "a window"
    return "all tokens, but reads a few" if config.sparse_budget else "all tokens"


@styled
def layer_memories(configs: dict[str, Config], title: str) -> Figure:
    """A line for each model and a square for each of its layers, coloured by what the layer remembers."""
    title += first_of(len(configs), MOST_BARS)
    shown = dict(list(configs.items())[:MOST_BARS])
    figure, axes = canvas(title, 2.0 + 0.27 * len(shown))
    squares = [
        (place, index, _remembered(config, layer))
        for place, config in enumerate(shown.values())
        for index, layer in enumerate(config.layer_descriptions)
    ]
    for kind, ink in REMEMBERED.items():
        if own := [(place, index - 0.5) for place, index, name in squares if name == kind]:
            places, lefts = zip(*own, strict=True)
            axes.barh(places, 1, 0.7, left=lefts, color=ink, edgecolor="white", label=kind)
    axes.set_yticks(range(len(shown)), [name[-40:] for name in shown])
    axes.set(xlabel="layer", ylim=(len(shown) - 0.4, -0.6))
    axes.locator_params(axis="x", integer=True)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0, columnspacing=1, fontsize=9)
    return figure


@styled
def memory_growth(sizes: dict[str, Sequence[float]], lengths: Sequence[int], title: str) -> Figure:
    """A line for each model: its bytes for one sequence of each of these lengths. Both axes are logarithmic."""
    figure, axes = canvas(title, 4.3)
    ends = []
    for name, ink in colours(sizes).items():
        megabytes = [size / 1e6 for size in sizes[name]]
        axes.plot(lengths, megabytes, color=ink)
        ends.append((megabytes[-1], name, ink))
    axes.set_xscale("log", base=4)
    axes.set(yscale="log", xlabel="tokens in the sequence", ylabel="memory (MB)", xlim=(lengths[0], lengths[-1]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())
    axes.grid(axis="y")
    label_line_ends(axes, ends)
    return figure

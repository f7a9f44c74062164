"""A picture of what each layer of an engine remembers about one sequence. `pictures` has it for readers."""

from matplotlib.figure import Figure

from workbench.cache.hybrid import HybridCache
from workbench.engine.engine import Engine
from workbench.engine.model_runner import checked_engine
from workbench.errors import WorkbenchError, whole_number
from workbench.lab.drawing.style import GREEN, GREY, INK, MOST_BARS, ORANGE, SKY, canvas, first_of, styled

MOST_SQUARES = 64  # a longer run of cells is drawn as one bar


@styled
def sequence_memory(engine: Engine, title: str, rewind_to: int | None = None, seq: int = 0) -> Figure:
    """A line for each layer: the cells whose keys and values it reads, or the places where the cache has its state.

    `rewind_to` marks a length, and in a hybrid the tokens that a rewind to that length would run again.
    """
    config = checked_engine(engine).model.config
    with engine.cache.lock:
        length = len(engine.cache.of(seq))
        checkpoints = engine.cache.checkpoints(seq) if isinstance(engine.cache, HybridCache) else []
    if not length:
        raise WorkbenchError(f"Sequence {seq} is empty, so there is nothing to draw. Prefill some tokens first.")
    shown = min(config.layers, MOST_BARS)
    figure, axes = canvas(title + first_of(config.layers, shown), 1.8 + 0.26 * shown)

    names = []
    for layer in range(shown):
        if attention := config.attention_layers.get(layer):
            first = max(0, length - (attention.window or length))
            squares = [(place + 0.08, 0.84) for place in range(first, min(length, first + MOST_SQUARES))]
            spans = squares if length <= MOST_SQUARES else [(first, length - first)]
            axes.broken_barh(spans, (layer - 0.3, 0.6), color=SKY, linewidth=0)
        else:
            axes.hlines(layer, 0, length, color=GREY, linewidth=0.6)
            axes.plot(checkpoints, [layer] * len(checkpoints), "D", color=GREEN, markeredgecolor="white", markersize=8)
        names.append(f"layer {layer}: {'attention' if attention else 'recurrent'}")
    axes.plot([], [], "s", color=SKY, label="keys and values")
    if config.state_bytes:
        axes.plot([], [], "D", color=GREEN, label="a state that is kept")

    if rewind_to is not None:
        rewind_to = whole_number("rewind_to", rewind_to, 0, length)
        axes.axvline(rewind_to, color=INK, linewidth=1, linestyle="--", label="rewind to here")
        start = max((kept for kept in checkpoints if kept <= rewind_to), default=0)
        if config.state_bytes and start < rewind_to:
            axes.axvspan(start, rewind_to, color=ORANGE, alpha=0.35, linewidth=0, label="runs again")

    axes.set_yticks(range(shown), names)
    axes.set(xlabel="tokens of the sequence", xlim=(0, 1.02 * length), ylim=(shown - 0.5, -0.5))
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0, columnspacing=1, fontsize=9)
    return figure

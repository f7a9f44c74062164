"""out = x @ weights.T: how it is cut into pieces for the threads, and a piece into the tiles of `tiles.py`."""

import functools
from typing import Any

import numpy as np
from numba.extending import register_jitable

from workbench.backends.numba.quants import skips_shifts, unpacker
from workbench.backends.numba.simd import LANES, TARGET
from workbench.backends.numba.targets import Tile
from workbench.backends.numba.tasks import task
from workbench.backends.numba.tiles import float_tile, quantised_tile
from workbench.backends.protocol import Ints
from workbench.jit import named
from workbench.model.formats import FORMATS, LOW_BIT, Format, Type

STREAMS = 4  # panels that a one-token tile reads at once: several streams keep more memory requests in flight
AHEAD = 4096  # bytes, over all streams, between the weights in use and those being asked for
BAND_ROWS = 192  # at most, so that a piece's activations stay in the core's own cache; a multiple of every tile
MANY_ROWS = 48  # from here on, the tall tile is used
PIECE_WORK = 1 << 17  # at least, in rows × bytes of weights: starting a piece costs a wait for memory
PIECES_PER_THREAD = 4  # at most, because a piece's first panels have not been prefetched


@register_jitable
def ceil_div(a: Any, b: int) -> Any:
    return (a + b - 1) // b


def tall_tile(weights: Format) -> Tile:
    return TARGET.integer_tile if weights.integers else TARGET.float_tile


@functools.lru_cache(64)
def dense_bands(rows: int) -> Ints:
    """A band is (first row, stop, expert): at most BAND_ROWS rows that meet the same weights."""
    return np.array([(first, min(first + BAND_ROWS, rows), 0) for first in range(0, rows, BAND_ROWS)], np.int64)


@functools.lru_cache(256)
def _shrinking_edges(panels: int, unit: int, parts: int, threads: int) -> Ints:
    """Each thread's first part is long, so that it streams well, and its last is short, so that all end together."""
    lengths = ceil_div(parts - np.arange(parts), threads)
    units = ceil_div(panels, unit) * np.cumsum([0, *lengths]) // lengths.sum()
    return np.array(sorted({min(int(edge) * unit, panels) for edge in units}), np.int64)


def cut(weights: Format, rows: int, panels: int, weight_bytes: int, threads: int, matrices: int = 1) -> Ints:
    """Cut a matrix's panels into parts for the threads, and return the parts' edges.

    In an MoE, `matrices` is the number of experts that run, and each of them gets about `rows` rows.
    """
    unit = tall_tile(weights)[1] if rows >= 4 else 1
    per_thread = matrices * min(rows, BAND_ROWS) * weight_bytes // (threads * PIECE_WORK)
    parts = ceil_div(threads * max(1, min(per_thread, PIECES_PER_THREAD)), matrices)
    return _shrinking_edges(panels, unit, parts, threads)


@functools.cache
def matmul_kernel(kind: Type) -> Any:
    """The task for one format. It is compiled when a model first needs it."""
    weights = FORMATS[kind]
    make_tile: Any = functools.partial(quantised_tile if weights.integers else float_tile, weights)
    height, width = tall_tile(weights)
    # With many rows, it pays to give each low-bit integer a byte of its own first, once for all of them.
    unpacks = kind in LOW_BIT
    # Unpacking pays with far fewer rows for a format whose integers the smaller tiles must shift into place.
    many_rows = 2 * height if unpacks and not skips_shifts(weights) else MANY_ROWS
    unpack: Any = unpacker(weights) if unpacks else None
    tall = (functools.partial(make_tile, unpacked=True) if unpacks else make_tile)(height, width, panels_ahead=width)
    four = make_tile(4, width, panels_ahead=width)
    streams = STREAMS // 2 if weights.has_sub_scales else STREAMS  # a K-quant's panel lies in three arrays
    pair = make_tile(2, streams, ahead=AHEAD // streams)
    single = make_tile(1, streams, ahead=AHEAD // streams)

    def matmul(piece: int, thread: int, matrix: Any, x: Any, target: Any, bands: Any, edges: Any, spare: Any) -> None:
        """Some panels for a band of rows. A panel comes from memory once, and from the cache after that."""
        band, part = divmod(piece, len(edges) - 1)
        first_row = bands[band, 0]
        stop_row = bands[band, 1]
        rows = stop_row - first_row
        origin = bands[band, 2] * edges[-1]  # the experts' panels follow each other, and all write the same columns
        out, first_column, bias, residual, residual_scale = target
        output = (out, first_column - origin * LANES, bias, residual, residual_scale)
        first = origin + edges[part]
        stop = origin + edges[part + 1] if rows else first
        # The rows go to the tall tile, what is left of them to the tile of four, and then to the small ones.
        after_tall = stop_row - rows % height if rows >= many_rows else first_row
        after_fours = stop_row - (stop_row - after_tall) % 4
        tall_tiles = (after_tall - first_row) // height
        turns = tall_tiles + (after_fours - after_tall) // 4
        unpacked = spare[thread]

        # A strip is `streams` panels, `gap` apart.
        if after_fours > first_row:
            gap = 1
            strips = range(first, stop, streams)
        else:  # only memory matters, and it is fastest on long runs: each stream takes its own part of the panels
            gap = ceil_div(stop - first, streams)
            strips = range(first, first + gap, 1)
        for strip in strips:
            for panel in range(strip, min(strip + streams, stop), width):
                if unpacks:
                    for p in range(width if after_tall > first_row else 0):
                        unpack(matrix[0], min(panel + p, stop - 1), unpacked, p)
                for turn in range(tall_tiles):
                    tall(matrix, unpacked, x, output, (first_row + turn * height, panel, 1, stop - 1), (turn, turns))
                for turn in range(tall_tiles, turns):
                    row = after_tall + (turn - tall_tiles) * 4
                    four(matrix, unpacked, x, output, (row, panel, 1, stop - 1), (turn, turns))
            if stop_row - after_fours >= 2:
                pair(matrix, unpacked, x, output, (after_fours, strip, gap, stop - 1), (0, 1))
            if (stop_row - after_fours) % 2:
                single(matrix, unpacked, x, output, (stop_row - 1, strip, gap, stop - 1), (0, 1))

    return task(named(matmul, kind.name))

"""Charts, as RGB uint8 images (H, W, 3) or SVG files. Labels are drawn as they are, never as formulas."""

import string
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

Curve = tuple[Sequence[float], Sequence[float]]  # The steps and the values.
COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf")
MARK_LETTERS = string.ascii_uppercase
_MAX_LABELLED_CLASSES = 40
_LEGEND_CHARACTERS = 64  # In one line.


class Mark(NamedTuple):
    """A change in what is trained, at one step or gradually."""

    text: str
    first: int
    last: int


def _render(inches: tuple[float, float], draw: Callable[[Any], None]) -> np.ndarray:
    """Calls `draw` with the axes of a new figure, and returns the figure as an image."""
    import matplotlib  # It is slow to import, and most commands draw no chart.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False}):
        canvas = FigureCanvasAgg(Figure(inches, dpi=100, layout="constrained"))
        draw(canvas.figure.subplots())
        canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def curves(title: str, values: Mapping[str, Curve], scores: Mapping[str, Curve]) -> np.ndarray:
    """Plots `values` over the steps. The `scores` are dashed, on a second axis."""

    def draw(axes: Any) -> None:
        axes.set(title=title, xlabel="step")
        lines = [axes.plot(*curve, ".-", label=name)[0] for name, curve in values.items()]
        if values and all(min(y) > 0 for _, y in values.values()):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(_plain_log_formatter())
            axes.yaxis.set_minor_formatter(_plain_log_formatter())
        if scores:
            right_axes = axes.twinx()
            for name, curve in scores.items():
                lines += right_axes.plot(*curve, ".--", color=f"C{len(lines)}", label=name)
        axes.figure.legend(handles=lines, loc="outside right upper")

    return _render((9, 4.5), draw)


def svg_curves(
    values: Mapping[str, Curve],
    baseline: float | None = None,
    marks: Sequence[Mark] = (),
    limits: tuple[float, float] | None = None,
) -> bytes:
    """Plots `values` over the steps, as an SVG file that is small enough to read on a phone. The legend lies below."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    labels = [*values, *(["baseline"] if baseline is not None else [])]
    columns = int(np.clip(_LEGEND_CHARACTERS // (max(map(len, labels)) + 7), 1, len(labels)))
    legend_inches = 0.17 * -(-len(labels) // columns)
    file, height = BytesIO(), 2.3 + legend_inches
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}):
        figure = Figure((3.8, height))
        # An automatic layout takes twice as long.
        axes = figure.add_axes((0.17, (0.33 + legend_inches) / height, 0.78, 1.75 / height))
        for (steps, y), colour in zip(values.values(), cycle(COLOURS)):
            axes.plot(steps, y, ".-" if len(steps) < 30 else "-", color=colour, linewidth=1.2)
        if baseline is not None:
            axes.axhline(baseline, color="grey", linestyle="--")
        figure.legend(axes.lines, labels, loc="lower center", ncols=columns, fontsize=8, frameon=False, borderaxespad=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        all_values = np.concatenate([y for _, y in values.values()])
        if limits:
            axes.set_ylim(limits[0] - 0.02, limits[1] + 0.02)
        elif baseline is None and all_values.min() > 0 and all_values.max() > 30 * np.median(all_values):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        _draw_marks(axes, marks)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(file, format="svg")
    return file.getvalue()


def _draw_marks(axes: Any, marks: Sequence[Mark]) -> None:
    """A change at one step is a dotted line, and a ramp a shaded span. Their letters stand above the plot."""
    left, right = axes.get_xlim()
    for letter, mark in zip(MARK_LETTERS, marks, strict=False):
        if mark.first == mark.last:
            axes.axvline(mark.first, color="grey", linestyle=":", linewidth=1)
        else:
            axes.axvspan(mark.first, mark.last, color="grey", alpha=0.1, linewidth=0)
        position = np.clip((mark.first, mark.last), left, right) @ (0.6, 0.4)
        axes.text(position, 1.02, letter, transform=axes.get_xaxis_transform(), ha="center", color="dimgrey")
    axes.set_xlim(left, right)


def _plain_log_formatter() -> Any:
    """Returns a formatter that labels the same ticks of a log axis as matplotlib's, but as plain numbers."""
    from matplotlib.ticker import LogFormatter

    class PlainLogFormatter(LogFormatter):
        def __call__(self, x: float, pos: int | None = None) -> str:
            return f"{x:g}" if super().__call__(x, pos) else ""

    return PlainLogFormatter()


def paired_bars(names: Sequence[str], two_series: Mapping[str, Sequence[float]]) -> np.ndarray:
    """Draws two bars for each name, with a y axis for each series. A name with a non-finite value is red."""

    def draw(axes: Any) -> None:
        positions = np.arange(len(names))
        heights = np.array(list(two_series.values()), float)
        for index, (series_axes, label) in enumerate(zip((axes, axes.twinx()), two_series, strict=True)):
            colour = f"C{index}"
            series_axes.bar(positions + 0.4 * index - 0.2, np.nan_to_num(heights[index], posinf=0), 0.4, color=colour)
            series_axes.set_ylabel(label, color=colour)
        axes.set_xticks(positions, names, rotation=90, fontsize=7)
        for text, finite in zip(axes.get_xticklabels(), np.isfinite(heights).all(0), strict=True):
            text.set_color("black" if finite else "red")

    width = min(4 + 0.13 * len(names), 80)
    return _render((width, 7), draw)


def confusion_matrix(counts: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Draws the counts (true class, predicted class). A cell's colour shows its fraction of the true class."""

    def draw(axes: Any) -> None:
        fractions = counts / counts.sum(1, keepdims=True).clip(1)
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="predicted", ylabel="true")
        if len(classes) > _MAX_LABELLED_CLASSES:
            return
        axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right")
        axes.set_yticks(range(len(classes)), classes)
        for row, column in np.argwhere(counts):
            colour = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=8)

    side = 3 + 0.3 * min(len(classes), _MAX_LABELLED_CLASSES)
    return _render((side, side), draw)

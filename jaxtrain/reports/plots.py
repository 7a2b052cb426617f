"""Charts, as RGB uint8 images (H, W, 3) or SVG files. Labels are drawn as they are, never as formulas."""

from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from typing import Any

import numpy as np

Curve = tuple[Sequence[float], Sequence[float]]
_MOST_LABELLED_CLASSES = 40


def _drawn(inches: tuple[float, float], draw: Callable[[Any], None]) -> np.ndarray:
    import matplotlib  # Slow to import, and most commands draw no chart.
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
        if values and min(min(y) for _, y in values.values()) > 0:
            axes.set_yscale("log")
            for ticks in (axes.yaxis.set_major_formatter, axes.yaxis.set_minor_formatter):
                ticks(_plain_log_labels())
        if scores:
            right = axes.twinx()
            for name, curve in scores.items():
                lines += right.plot(*curve, ".--", color=f"C{len(lines)}", label=name)
        axes.figure.legend(handles=lines, loc="outside right upper")

    return _drawn((9, 4.5), draw)


def small_curves(values: Mapping[str, Curve], baseline: float | None = None) -> bytes:
    """Over the steps, as an SVG file that can be read on a phone."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}):
        axes = Figure((3.8, 2.3)).add_axes((0.17, 0.12, 0.78, 0.8))  # A fitted layout takes twice as long.
        for name, (steps, heights) in values.items():
            axes.plot(steps, heights, ".-" if len(steps) < 30 else "-", label=name, linewidth=1.2)
        if baseline is not None:
            axes.axhline(baseline, color="grey", linestyle="--", label="baseline")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        everything = np.concatenate([heights for _, heights in values.values()])
        if baseline is None and everything.min() > 0 and everything.max() > 30 * np.median(everything):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        if len(axes.lines) > 1:
            axes.legend(fontsize=8, frameon=False)
        axes.figure.savefig(file := BytesIO(), format="svg")  # type: ignore[union-attr]
    return file.getvalue()


def _plain_log_labels() -> Any:
    from matplotlib.ticker import LogFormatter

    class Plain(LogFormatter):
        def __call__(self, x: float, pos: int | None = None) -> str:
            return f"{x:g}" if super().__call__(x, pos) else ""

    return Plain()


def paired_bars(names: Sequence[str], two_series: Mapping[str, Sequence[float]]) -> np.ndarray:
    """Each series on a y axis of its own. A name whose value is not finite is red."""

    def draw(axes: Any) -> None:
        positions, heights = np.arange(len(names)), np.array(list(two_series.values()), float)
        for number, (side, label) in enumerate(zip((axes, axes.twinx()), two_series, strict=True)):
            side.bar(positions + 0.4 * number - 0.2, np.nan_to_num(heights[number], posinf=0), 0.4, color=f"C{number}")
            side.set_ylabel(label, color=f"C{number}")
        axes.set_xticks(positions, names, rotation=90, fontsize=7)
        for text, finite in zip(axes.get_xticklabels(), np.isfinite(heights).all(0), strict=True):
            text.set_color("black" if finite else "red")

    return _drawn((min(4 + 0.13 * len(names), 80), 7), draw)


def confusion_matrix(counts: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """counts: (true, predicted). The colour is the share of the true class."""

    def draw(axes: Any) -> None:
        shares = counts / counts.sum(1, keepdims=True).clip(1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="predicted", ylabel="true")
        if len(classes) > _MOST_LABELLED_CLASSES:
            return
        axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right")
        axes.set_yticks(range(len(classes)), classes)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=8)

    side = 3 + 0.3 * min(len(classes), _MOST_LABELLED_CLASSES)
    return _drawn((side, side), draw)

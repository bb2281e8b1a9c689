"""A report as a picture. Importing this module needs matplotlib."""

import os
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from matplotlib.ticker import FuncFormatter, MultipleLocator

from hf_cp_trainer.evaluation.positions import bin_width
from hf_cp_trainer.evaluation.results import Report, Result

SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
WIDTH_INCHES = 9.0
PANEL_INCHES = 3.4  # the height of the curve, and of the grids
MAX_NAME_CHARACTERS = 44
MAX_LABELLED_LENGTHS = 12  # side by side in the picture. Narrower cells have no room for their numbers.
_COLOURS = ("#0b66c3", "#d9640a")  # of the two models
_STYLE = {"font.size": 11, "axes.titlesize": 11, "text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


def check_file(file: Path) -> None:
    """Refuse a file that `save` could not write."""
    if file.suffix.lower() not in SUFFIXES:
        raise ValueError(f"`--plot` is {file}. Give a name that ends in one of {', '.join(SUFFIXES)}.")
    if file.is_dir():
        raise ValueError(f"`--plot` is {file}, which is a folder. Give a file's name.")
    if not file.parent.is_dir():
        raise ValueError(f"`--plot` is {file}, and there is no folder {file.parent}. Make it, or give another file.")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise ValueError(f"`--plot` is {file}, which cannot be written. Give another file.")


def save(report: Report, file: Path) -> None:
    """Draw the loss by position above the needle grids, or whichever of them the report has."""
    first = report.results[0]
    painters = [paint for paint, is_shown in ((_draw_curves, first.losses), (_draw_grids, first.cells)) if is_shown]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((WIDTH_INCHES, PANEL_INCHES * len(painters) + 0.4), dpi=150, layout="constrained")
        for paint, panel in zip(painters, figure.subfigures(len(painters), squeeze=False).flat, strict=True):
            paint(panel, report)
        figure.savefig(file)


def _draw_curves(panel: SubFigure, report: Report) -> None:
    axes = panel.subplots()
    panel.suptitle("Loss by position", fontweight="bold")
    length = max(report.bins(result)[-1].stop for result in report.results)
    right_edge = 1.01 * length
    curves = []
    for number, (result, colour) in enumerate(zip(report.results, _COLOURS, strict=False)):
        bins = report.bins(result)
        centres = [(each.start + each.stop) / 2 for each in bins]
        curves += axes.plot(centres, [each.loss for each in bins], "o-", color=colour, markersize=4, zorder=4 - number)
        if result.limit and result.limit <= right_edge:
            axes.axvline(result.limit, color=colour, linestyle=(4 * number, (4, 4)), linewidth=1.3)
            axes.annotate(
                f"limit {_short(result.limit)}",
                (result.limit, 1),
                xycoords=("data", "axes fraction"),
                xytext=(-4, -12 - 13 * number),
                textcoords="offset points",
                horizontalalignment="right",
                color=colour,
            )
    axes.set(xlim=(0, right_edge), xlabel="Position in the example (tokens)", ylabel="Loss (nats a token)")
    axes.margins(y=0.2)
    axes.xaxis.set_major_locator(MultipleLocator(bin_width(length, 8)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda position, _: _short(int(position))))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    labels = [f"{_label(result, ', ')}; loss {result.loss:.3f}" for result in report.results]
    axes.legend(curves, labels, loc="lower left", bbox_to_anchor=(0, 1), frameon=False, borderaxespad=0.2, fontsize=10)


def _draw_grids(panel: SubFigure, report: Report) -> None:
    all_axes = list(panel.subplots(1, len(report.results), sharey=True, squeeze=False).flat)
    has_numbers = len({cell.length for cell in report.results[0].cells}) * len(all_axes) <= MAX_LABELLED_LENGTHS
    panel.suptitle("Needle in a haystack", fontweight="bold")
    for axes, result, colour in zip(all_axes, report.results, _COLOURS, strict=False):
        image = _draw_grid(axes, result, has_numbers)
        axes.set_title(_label(result, "\n"), color=colour, fontsize=10)
    all_axes[0].set_ylabel("Depth of the fact")
    label = "Found (numbers: answer's loss)" if has_numbers else "Found"
    bar = panel.colorbar(image, ax=all_axes, pad=0.02)
    bar.set_label(label, fontsize=10)
    bar.set_ticks([0, 0.5, 1], labels=["0%", "50%", "100%"])


def _draw_grid(axes: Axes, result: Result, has_numbers: bool) -> AxesImage:
    lengths = sorted({cell.length for cell in result.cells})
    depths = sorted({cell.depth for cell in result.cells})
    cells = {(cell.length, cell.depth): cell for cell in result.cells}
    grid = [[cells[length, depth] for length in lengths] for depth in depths]
    shares = [[cell.found / cell.trials for cell in row] for row in grid]
    image = axes.imshow(shares, cmap="RdYlBu", vmin=0, vmax=1, aspect="auto", alpha=0.85)
    for y, row in enumerate(grid if has_numbers else []):
        for x, cell in enumerate(row):
            colour = "black" if 0.15 < shares[y][x] < 0.85 else "white"
            axes.text(x, y, f"{cell.loss:.2f}", ha="center", va="center", color=colour, fontsize=10)
    axes.set_xticks(range(len(lengths)), map(_short, lengths), rotation=0 if has_numbers else 90)
    axes.set_yticks(range(len(depths)), [f"{100 * depth:g}%" for depth in depths])
    axes.hlines([y + 0.5 for y in range(len(depths) - 1)], -0.5, len(lengths) - 0.5, color="white", linewidth=1)
    axes.vlines([x + 0.5 for x in range(len(lengths) - 1)], -0.5, len(depths) - 0.5, color="white", linewidth=1)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.set_xlabel("Length (tokens)")
    if result.limit and result.limit <= lengths[-1]:
        edge = sum(length <= result.limit for length in lengths) - 0.5
        axes.axvline(edge, color="black", linestyle="--", linewidth=2, clip_on=False)
        axes.set_xlabel(f"Length (tokens); dashed: limit {_short(result.limit)}")
    return image


def _label(result: Result, separator: str) -> str:
    """Return a model's name, with the start of a long one left out, and then its context."""
    name = result.model if len(result.model) <= MAX_NAME_CHARACTERS else f"...{result.model[3 - MAX_NAME_CHARACTERS :]}"
    if result.extension:
        context = result.extension.partition(", theta")[0] if "factor" in result.extension else result.extension
    else:
        context = f"up to {result.limit:,} tokens" if result.limit else "no limit"
    return f"{name}{separator}{context}"


def _short(tokens: int) -> str:
    """Write a number of tokens as `--lengths` takes it, such as 8k."""
    for unit, size in (("M", 2**20), ("k", 2**10)):
        if tokens and tokens % size == 0:
            return f"{tokens // size}{unit}"
    return f"{tokens:,}"

"""Draws a plot's table as inline SVG. Nothing is computed here."""

import io
import re
import textwrap
import warnings

import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tunesemble.core.scores import Estimate
from tunesemble.reports.html.blocks import HIGH, LOW, Plot
from tunesemble.reports.terminal import number

BLUE, GREY, ORANGE, INK = "#2563b0", "#9aa5b4", "#d9730d", "#4a5565"
STATE_COLOURS = {"complete": BLUE, "pruned": GREY, "unfinished": GREY, "failed": GREY}
SPLIT_COLOURS = {"dev": GREY, "holdout": BLUE}
MOST_LABEL_CHARS, MOST_CHARS_ACROSS = 18, 36
MOST_POINTS, MOST_CURVES = 1000, 60

STYLE = {
    # The browser sets the text, so it has a font for every script. A user's $ is never mathematics.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.edgecolor": "#cbd2dc",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff4",
    "lines.markersize": 4.5,
    "lines.markeredgewidth": 0,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


def as_svg(plot: Plot) -> str:
    drawing = io.StringIO()
    # The salt keeps one drawing's ids apart from another's on the same page.
    with rc_context({**STYLE, "svg.hashsalt": f"{id(plot)}"}), warnings.catch_warnings():  # type: ignore[dict-item]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(3.5, 2.3))
        axes = figure.add_axes((0.21, 0.19, 0.75, 0.77))
        axes.locator_params(nbins=4)
        plot.draw(axes, plot.data)
        FigureCanvasSVG(figure).print_svg(
            drawing, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = drawing.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def _thinned(rows: pd.DataFrame) -> pd.DataFrame:
    return rows if len(rows) <= MOST_POINTS else rows.sample(MOST_POINTS, random_state=0)


def _label_rows(axes: Axes, labels: list[str]) -> None:
    left = min(0.08 + 0.02 * max(map(len, labels)), 0.44)
    axes.set_position((left, 0.19, 0.96 - left, 0.77))
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.6)
    axes.grid(False, axis="y")


def _trial_dots(axes: Axes, rows: pd.DataFrame, x: str, y: str) -> None:
    for state, alike in _thinned(rows).groupby("state"):
        axes.plot(alike[x], alike[y], "o", color=STATE_COLOURS[state], alpha=0.6)


def _slice_dots(axes: Axes, rows: pd.DataFrame, x: str, y: str) -> None:
    _trial_dots(axes, rows, x, y)
    axes.plot(x, y, "o", data=rows[rows["best"]], color=ORANGE, markersize=8)


def draw_intervals(axes: Axes, rows: pd.DataFrame, label: str) -> None:
    for place, row in enumerate(rows.to_dict("records")):
        colour = GREY if place else BLUE
        axes.plot([row["score" + LOW], row["score" + HIGH]], [place, place], color=colour, lw=2.5, alpha=0.6)
        axes.plot(row["score"], place, "o", color=colour, markersize=8)
        axes.text(row["score"], place - 0.17, number(row["score"]), ha="center")
    _label_rows(axes, [textwrap.fill(model, MOST_LABEL_CHARS) for model in rows["model"]])
    axes.set_xlabel(label)
    axes.margins(x=0.1)


def draw_cost(axes: Axes, rows: pd.DataFrame, dev: Estimate, chosen: int) -> None:
    cost, score = "seconds for 1,000 rows", "dev"
    if dev.low is not None and dev.high is not None:
        axes.axhspan(dev.low, dev.high, color=BLUE, alpha=0.07, lw=0)
    axes.plot(rows[cost], rows[score], "o-", color=BLUE, lw=1)
    axes.plot(rows[cost][chosen], rows[score][chosen], "o", color=ORANGE, markersize=8)
    axes.set(xlabel=cost, ylabel="dev score")
    axes.margins(0.1, 0.2)


def draw_numeric_slice(axes: Axes, rows: pd.DataFrame, log: bool) -> None:
    _slice_dots(axes, rows, "value", "dev")
    axes.xaxis.set_major_locator(MaxNLocator(3))
    # Over a shorter span, a log axis would have too few of its own ticks and fall back on too many.
    if log and rows["value"].max() >= 5 * rows["value"].min():
        axes.set_xscale("log")
        is_narrow = rows["value"].max() < 50 * rows["value"].min()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,), numticks=6))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
    axes.set_ylabel("dev score")


def draw_choice_slice(axes: Axes, rows: pd.DataFrame) -> None:
    places, labels = pd.factorize(rows["value"])
    # Trials with equal scores would otherwise hide each other.
    rows = rows.assign(place=places + (rows["trial"] * 0.618 % 1 - 0.5) * 0.3)
    if len(labels) * max(map(len, labels)) <= MOST_CHARS_ACROSS:
        _slice_dots(axes, rows, "place", "dev")
        axes.set_xticks(range(len(labels)), list(labels))
        axes.set(xlim=(-0.5, len(labels) - 0.5), ylabel="dev score")
    else:
        _slice_dots(axes, rows, "dev", "place")
        # Encoders' names and paths differ at their ends.
        _label_rows(
            axes, [s if len(s) <= MOST_LABEL_CHARS else f"…{s[1 - MOST_LABEL_CHARS :]}" for s in labels]
        )
        axes.set_xlabel("dev score")


def draw_progress(axes: Axes, rows: pd.DataFrame) -> None:
    _trial_dots(axes, rows, "training minutes", "dev")
    axes.step(rows["training minutes"], rows["best so far"], where="post", color=ORANGE, lw=1.8)
    axes.set(xlabel="minutes of training, over all trials", ylabel="dev score")


def draw_curves(axes: Axes, rows: pd.DataFrame) -> None:
    trials = rows["trial"].unique()
    shown = rows["trial"].isin(trials[:: -(-len(trials) // MOST_CURVES)]) | rows["best"]
    for (best, state, _), curve in rows[shown].groupby(["best", "state", "trial"]):
        look = {"color": ORANGE, "lw": 2} if best else {"color": STATE_COLOURS[state], "lw": 1, "alpha": 0.45}
        axes.plot(100 * curve["progress"], curve["dev"], "o-", markersize=3, **look)  # type: ignore[arg-type]
    axes.set(xlabel="% of the trial's training", ylabel="dev score", xlim=(0, 103))


def _by_split(axes: Axes, rows: pd.DataFrame, x: str, y: str) -> None:
    for split, alike in rows.groupby("split"):
        axes.plot(alike[x], alike[y], "o-", color=SPLIT_COLOURS[split], lw=1.2, label=split)
    axes.legend(frameon=False)


def draw_reliability(axes: Axes, rows: pd.DataFrame) -> None:
    axes.plot([0, 1], [0, 1], color=ORANGE, lw=1)
    _by_split(axes, rows, "confidence", "accuracy")
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.03), ylim=(-0.03, 1.03))


def draw_coverage(axes: Axes, rows: pd.DataFrame) -> None:
    _by_split(axes, rows, "coverage", "accuracy")
    axes.set(xlabel="share of rows answered", ylabel="accuracy on those", xlim=(0, 1.03))


def draw_predicted(axes: Axes, rows: pd.DataFrame) -> None:
    ends = [rows["label"].min(), rows["label"].max()]
    axes.plot(ends, ends, color=ORANGE, lw=1)
    axes.plot("label", "predicted", "o", data=_thinned(rows), color=BLUE, alpha=0.35, markersize=3.5)
    axes.set(xlabel="label", ylabel="predicted")


def draw_residuals(axes: Axes, rows: pd.DataFrame) -> None:
    axes.stairs(rows["rows"], [*rows["from"], rows["to"].iloc[-1]], fill=True, color=BLUE, alpha=0.75)
    axes.axvline(0, color=ORANGE, lw=1)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set(xlabel="predicted minus label", ylabel="dev rows")

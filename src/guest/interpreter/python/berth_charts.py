"""Reads the data back out of a matplotlib figure, in the shape of the clients' `chart`."""

import re

from berth_results import MOST_VALUES, TooLarge
from matplotlib import category, dates
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import Wedge


def describe(figure):
    charts = [chart_of(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) == 1:
        return charts[0]
    return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}


def chart_of(axes):
    title = {"title": axes.get_title() or None}
    if wedges := [patch for patch in axes.patches if isinstance(patch, Wedge)]:
        slices = [{"label": w.get_label(), "angle": abs(w.theta2 - w.theta1), "radius": w.r} for w in wedges]
        return {"type": "pie", **title, "elements": slices}
    labels = {**title, **label_of("x", axes.xaxis), **label_of("y", axes.yaxis)}
    if groups := [group for group in axes.containers if isinstance(group, BarContainer)]:
        return {"type": "bar", **labels, "elements": [bar for each in enumerate(groups) for bar in bars(axes, *each)]}
    dots = [(each, each.get_offsets()) for each in axes.collections if isinstance(each, PathCollection)]
    lines = [(line, line.get_xydata()) for line in axes.lines if line.get_transform() == axes.transData]
    if not dots and not lines:
        return {"type": "unknown", **title, "elements": []}
    elements = [
        {"label": name_of(artist, index), "points": points(axes, pairs)}
        for index, (artist, pairs) in enumerate(dots or lines)
    ]
    scales = {**scale_of("x", axes.xaxis), **scale_of("y", axes.yaxis)}
    return {"type": "scatter" if dots else "line", **labels, **scales, "elements": elements}


def name_of(artist, index):
    """matplotlib's own names start with an underscore."""
    label = artist.get_label()
    return label if label and not label.startswith("_") else f"Group {index}"


def label_of(name, axis):
    label = axis.get_label_text()
    unit = re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", label)
    return {f"{name}_label": label or None, f"{name}_unit": unit and unit[1]}


def kind_of(axis):
    converter = axis.get_converter()
    if isinstance(converter, category.StrCategoryConverter):
        return "categorical"
    is_dates = converter is not None and type(converter).__module__ == dates.__name__
    return "datetime" if is_dates else axis.get_scale()


def values_on(axis, numbers):
    kind = kind_of(axis)
    if kind == "categorical":
        return axis.get_major_formatter().format_ticks(numbers)
    return dates.num2date(numbers) if kind == "datetime" else numbers


def scale_of(name, axis):
    return {
        f"{name}_scale": kind_of(axis),
        f"{name}_ticks": values_on(axis, list(axis.get_ticklocs())),
        f"{name}_tick_labels": [label.get_text() for label in axis.get_ticklabels()],
    }


def points(axes, pairs):
    if pairs.size > MOST_VALUES:
        raise TooLarge
    return list(zip(values_on(axes.xaxis, pairs[:, 0].tolist()), values_on(axes.yaxis, pairs[:, 1].tolist())))


def bars(axes, index, group):
    is_upright = group.orientation == "vertical"
    axis = axes.xaxis if is_upright else axes.yaxis
    ticks = [(place, label.get_text()) for place, label in zip(axis.get_ticklocs(), axis.get_ticklabels())]
    for bar, value in zip(group, group.datavalues):
        middle = bar.get_center()[0 if is_upright else 1]
        # With a tick for each bar, the nearest names it. A histogram's bars have only their places.
        nearest = min(ticks, key=lambda tick: abs(tick[0] - middle)) if len(ticks) == len(group) else None
        yield {"label": nearest[1] if nearest else f"{middle:g}", "group": name_of(group, index), "value": value}

"""Adds the formats that E2B's clients have and Jupyter lacks: `data`, `chart`, and `json` for plain containers."""

import math
import sys

DATA = "application/vnd.berth.data+json"
CHART = "application/vnd.berth.chart+json"
MOST_VALUES = 250_000


class TooLarge(Exception):
    pass


def plain(value):
    """The value as JSON can hold it."""
    room = MOST_VALUES

    def convert(item):
        nonlocal room
        room -= 1
        if room < 0:
            raise TooLarge
        if isinstance(item, float):
            return float(item) if math.isfinite(item) else None
        if item is None or isinstance(item, (str, int)):
            return item
        if isinstance(item, dict):
            return {str(key): convert(member) for key, member in item.items()}
        if isinstance(item, (list, tuple)):
            return [convert(member) for member in item]
        if type(item).__name__ in ("NAType", "NaTType"):
            return None
        if hasattr(item, "isoformat"):
            return item.isoformat()
        if type(item).__module__.startswith("numpy") and getattr(item, "size", 0) > room:
            raise TooLarge
        return convert(item.tolist()) if type(item).__module__.startswith("numpy") else str(item)

    return convert(value)


def is_a(value, module, name):
    """Imports nothing: a value cannot be of a class that was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def formats_of(value):
    if type(value) is str:
        return {"text/plain": value}
    if type(value) in (dict, list):
        return {"application/json": plain(value)}
    if is_a(value, "pandas", "DataFrame") and value.size <= MOST_VALUES:
        return {DATA: plain({name: column.tolist() for name, column in value.items()})}
    if is_a(value, "matplotlib.figure", "Figure"):
        from berth_charts import describe

        return {CHART: plain(describe(value))}
    return {}


def enrich(formatter):
    standard = formatter.format

    def format(value, include=None, exclude=None):
        formats, metadata = standard(value, include=include, exclude=exclude)
        try:
            if formats:
                formats.update(formats_of(value))
        except Exception:
            pass  # Too large, circular or unusual: the standard formats still show it.
        return formats, metadata

    formatter.format = format

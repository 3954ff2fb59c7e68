"""A run's history in the forms that people read: a table and a curve."""

import csv
import io
import math

import numpy as np
from matplotlib.figure import Figure

Columns = dict[str, np.ndarray]

_FORMULA_STARTS = "=+-@\t\r"  # A spreadsheet would run a cell that begins with one.


def as_csv(columns: Columns) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([f"'{name}" if name[0] in _FORMULA_STARTS else name for name in columns])
    for row in zip(*columns.values()):
        writer.writerow(["" if math.isnan(value) else f"{value:.12g}" for value in row])
    return text.getvalue().encode()


def as_curve(columns: Columns, title: str, window: int) -> bytes:
    """A PNG of the return, by the env's own count if it has one."""
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    axes.plot(columns["steps"], columns.get("env_return", columns["mean_return"]))
    axes.set(xlabel="env steps", ylabel=f"return, mean of {window} episodes")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()

"""Figures of masks and of training. They need the ``plot`` extra.

Each function returns a matplotlib ``Figure``: show it in a notebook or call ``savefig`` on it.
"""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor, nn

from .model.summary import summary
from .patterns.selection import as_mask
from .training.state import History

MAX_LEGEND_ENTRIES = 8
MAX_PIXELS = 1024


def literal(text: str) -> str:
    """Keep matplotlib from reading a user's text as a formula."""
    return text.replace("$", r"\$")


def density_per_layer(model: nn.Module) -> Figure:
    """One bar for each masked tensor, and a line at the overall density."""
    table = summary(model)
    figure = Figure(figsize=(6, 1.3 + 0.25 * len(table.rows)), layout="constrained")
    axes = figure.subplots()
    positions = range(len(table.rows))
    bars = axes.barh(positions, [row.density for row in table.rows])
    axes.bar_label(bars, fmt="%.3f", padding=2, fontsize=8)
    axes.axvline(table.density, color="grey", linestyle=":", zorder=0)
    axes.set_yticks(positions, [literal(row.name) for row in table.rows])
    axes.set(xlim=(0, 1.1), xlabel=f"density (overall {table.density:.3f})")
    axes.invert_yaxis()
    return figure


def widths(model: nn.Module) -> Figure:
    """One bar for each group of channels or heads: the share that is kept, with the counts."""
    if (table := summary(model).widths) is None:
        raise ValueError('the model has no widths; prune it with pattern="channels"')
    figure = Figure(figsize=(7, 1.3 + 0.25 * len(table.rows)), layout="constrained")
    axes = figure.subplots()
    positions = range(len(table.rows))
    axes.barh(positions, 1, color="0.9")
    bars = axes.barh(positions, [row.kept / row.size for row in table.rows])
    labels = [f"{row.kept} of {row.size} {row.kind}" for row in table.rows]
    axes.bar_label(bars, labels, padding=2, fontsize=8)
    axes.set_yticks(positions, [literal(row.name) for row in table.rows])
    axes.set(xlim=(0, 1.4), xticks=[0, 0.5, 1], xlabel="share kept")
    axes.invert_yaxis()
    return figure


def training_curves(history: History) -> Figure:
    """Accuracy (or loss, where there are no classes) and densities, epoch by epoch."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    quality, density = figure.subplots(1, 2)
    metric = "accuracy" if history.accuracy else "loss"
    for label, prefix in (("training", ""), ("validation", "validation_")):
        if values := getattr(history, prefix + metric):
            quality.plot(range(1, len(values) + 1), values, marker=".", label=label)
    quality.set(xlabel="epoch", ylabel=metric)
    quality.legend()
    lines = [density.plot(range(1, len(v) + 1), v, marker=".")[0] for v in history.density.values()]
    density.set(xlabel="epoch", ylabel="density", ylim=(0, 1.02))
    if 0 < len(lines) <= MAX_LEGEND_ENTRIES:
        density.legend(lines, map(literal, history.density), fontsize=8, ncols=3)
    for axes in (quality, density):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def mask_image(mask: Tensor) -> Figure:
    """A mask with one row for each output. Kept entries are dark; large masks are averaged."""
    grid = as_mask(mask, "mask").cpu().reshape(len(mask) if mask.dim() > 1 else 1, -1).float()
    rows, columns = grid.shape
    size = min(rows, MAX_PIXELS), min(columns, MAX_PIXELS)
    shown = nn.functional.adaptive_avg_pool2d(grid[None], size)[0]
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        shown.numpy(), cmap="Greys", vmin=0, vmax=1, aspect="auto", extent=(0, columns, rows, 0)
    )
    axes.set(xlabel="input", ylabel="output", title=f"density {grid.mean():.3f}")
    return figure

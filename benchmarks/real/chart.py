"""Draws the results: a row for each simulator, a bar for the median, and a dot for each seed."""

import matplotlib.pyplot as plt
import numpy as np

COLUMNS = {
    "return": ("Return at the end", "{:.2f}"),
    "kept": ("Share of speed kept", "{:.0%}"),
    "lost": ("Episodes lost", "{:.0f}"),
}
COLOURS = ("0.7", "#e9a15b", "#4c92c9")


def draw(results, path):
    """`results` has the figures of each seed, by the simulator's title and the contender's."""
    figure, grid = plt.subplots(
        len(results), 3, figsize=(9, 1.45 * len(results) + 0.3), layout="constrained", squeeze=False
    )
    for row, (title, contenders) in zip(grid, results.items(), strict=True):
        for axes, (key, (heading, form)) in zip(row, COLUMNS.items(), strict=True):
            values = np.array([[run[key] for run in runs] for runs in contenders.values()])
            places, medians = -np.arange(len(values)), np.median(values, axis=1)
            axes.barh(places, medians, 0.7, color=COLOURS)
            for place, median, seeds in zip(places, medians, values, strict=True):
                axes.plot(seeds, place + np.linspace(-0.18, 0.18, len(seeds)), "k.", markersize=4)
                where = axes.get_yaxis_transform()
                axes.text(1.02, place, form.format(median), transform=where, va="center")
            axes.set_yticks(places, list(contenders) if axes is row[0] else [""] * len(places))
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(axis="y", length=0)
            axes.set_title(f"{title}: {heading.lower()}" if axes is row[0] else heading, size=10)
        row[1].set_xlim(0, 1.15)
        row[1].set_xticks([0, 0.5, 1], ["0", "50%", "100%"])
        row[2].set_xlim(0, max(8, row[2].get_xlim()[1]))
    figure.savefig(path, dpi=110)

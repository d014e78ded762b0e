"""A study's pictures: accuracy against cost, paired differences, and each budget's best cell."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from calm_jax.answers.report.summary import show_rate
from calm_jax.answers.stats.intervals import Estimate
from calm_jax.cache.size import show_bytes
from calm_jax.study.outcome import Outcome, is_mostly_cut_off

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COSTS = {
    "memory": ("Measured peak memory, MiB", lambda tree: tree["peak_bytes"] / 2**20),
    "time": ("Mean seconds for a question", lambda tree: tree["seconds"] / tree["questions"]),
}


def frontier(points: list[tuple[float, float]]) -> list[int]:
    """The places of the (cost, accuracy) points that no other is as cheap as and better than.

    >>> frontier([(3, 0.5), (1, 0.4), (2, 0.3), (1, 0.2)])
    [1, 0]
    """
    places: list[int] = []
    for place in sorted(range(len(points)), key=lambda i: (points[i][0], -points[i][1])):
        if not places or points[place][1] > points[places[-1]][1]:
            places.append(place)
    return places


def draw_frontier(done: list[Outcome], cost: str, axes: "Axes", has_legend: bool = True) -> None:
    """A colour stands for a model with its weights, and a marker for a cache with its decoding."""
    label, measure = COSTS[cost]
    varying = [key for key in done[0].cell.labels if len({o.cell.labels[key] for o in done}) > 1]
    colours, markers = dict[str, str](), dict[str, str]()
    points = [(measure(outcome.tree), 100 * outcome.delivered.value) for outcome in done]
    for outcome, (x, y) in zip(done, points, strict=True):
        weights, cache = (
            " ".join(outcome.cell.labels[key] for key in keys if key in varying)
            for keys in (("model", "weights"), ("kv", "decoding"))
        )
        if outcome.cell.verifies:
            cache += " verifier"
        colour = colours.setdefault(weights, f"C{len(colours) % 10}")
        marker = markers.setdefault(cache, "os^DvP*X<>"[len(markers) % 10])
        axes.vlines(x, 100 * outcome.delivered.low, 100 * outcome.delivered.high, colour, alpha=0.3)
        axes.plot(x, y, marker, color=colour, markersize=6, markeredgecolor="white", mew=0.4)
    xs, ys = np.transpose([points[place] for place in frontier(points)])
    end = max(x for x, _ in points)
    axes.step([*xs, end], [*ys, ys[-1]], "k--", where="post", linewidth=1, zorder=1)
    axes.set(xlabel=label, ylabel="Delivered accuracy, %", xlim=(0, 1.08 * end or 1))
    if has_legend:
        keys = [(name, "s", colour) for name, colour in colours.items() if name]
        keys += [(name, marker, "grey") for name, marker in markers.items() if name]
        handles = [axes.plot([], [], style, color=c)[0] for _, style, c in [*keys, ("", "--", "k")]]
        names = [*(name[:30] for name, *_ in keys), "frontier"]
        columns = 4 * len(axes.figure.axes)
        axes.figure.legend(
            handles, names, ncols=columns, loc="outside lower center", fontsize=8, frameon=False
        )


def draw_differences(differences: Mapping[str, Estimate], axes: "Axes") -> None:
    """A line for each, from the top. One whose interval leaves out zero is coloured."""
    for line, difference in enumerate(differences.values()):
        value, low, high = (100 * x for x in difference)
        colour = "C0" if low > 0 else "C3" if high < 0 else "grey"
        axes.hlines(line, low, high, colour, linewidth=2)
        axes.plot(value, line, "o", color=colour)
    axes.axvline(0, color="k", linewidth=1)
    axes.set_yticks(range(len(differences)), list(differences), fontsize=9)
    axes.set_ylim(len(differences) - 0.5, -0.5)
    axes.set_xlabel("Correct answers gained, in points, with 95% intervals")


def best_by_budget(timed: Sequence[Outcome]) -> dict[tuple[float, float], Outcome]:
    """For each memory and deadline, the cell that did best on the tuning questions."""
    best: dict[tuple[float, float], Outcome] = {}
    for outcome in sorted(timed, key=lambda o: (not o.figures, -round(o.tuning, 9))):
        best.setdefault((outcome.cell.memory, outcome.cell.deadline), outcome)
    return best


def draw_map(timed: Sequence[Outcome], axes: "Axes") -> None:
    """A box for each budget. Its colour stands for the configuration."""
    best = best_by_budget(timed)
    colours: dict[str, str] = {}
    memories, deadlines = (sorted(set(values)) for values in zip(*best, strict=True))
    keys = "model", "weights", "kv", "decoding"
    varying = [key for key in keys if len({o.cell.labels[key] for o in timed}) > 1] or keys[1:2]
    for (memory, deadline), outcome in best.items():
        x, y = deadlines.index(deadline), memories.index(memory)
        name = ", ".join(outcome.cell.labels[key][:20] for key in varying)
        rivals = [o for o in timed if (o.cell.memory, o.cell.deadline) == (memory, deadline)]
        if not outcome.figures:
            words, colour = "no result", "grey"
        elif is_mostly_cut_off(outcome, [rival for rival in rivals if rival.figures]):
            words, colour = "mostly cut off", "grey"
        else:
            words = f"{name}\n{show_rate(outcome.delivered)}"
            colour = colours.setdefault(name, f"C{len(colours) % 10}")
        axes.bar(x, 0.94, 0.97, y - 0.47, color=colour, alpha=0.25)
        axes.text(x, y, words, ha="center", va="center", fontsize=min(8, 22 / len(deadlines)))
    axes.set_xticks(range(len(deadlines)), [f"{deadline:g} s" for deadline in deadlines])
    axes.set_yticks(range(len(memories)), [show_bytes(int(memory)) for memory in memories])
    axes.set(xlabel="Deadline for a question", ylabel="Memory")
    axes.set_title("The choice, and the percentage that it delivered", fontsize=9)
    axes.grid(False)

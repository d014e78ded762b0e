"""A grid has axes, each with labelled points. A cell takes one point of each axis."""

import itertools
import math
from collections.abc import Collection, Mapping

from calm_jax.errors import InputError

Labels = dict[str, str]  # a cell's point on each axis


def combinations(axes: Mapping[str, Collection[str]], limit: int, earlier: int = 0) -> list[Labels]:
    """The labels of every cell. Together with `earlier` ones, there may be `limit` cells.

    >>> combinations({"lr": ["low", "high"], "seed": ["0"]}, limit=2)
    [{'lr': 'low', 'seed': '0'}, {'lr': 'high', 'seed': '0'}]
    """
    count = earlier + math.prod(len(points) for points in axes.values())
    if count > limit:
        raise InputError(f"The grid has {count:,} cells, and the limit is {limit:,}.")
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def show_labels(labels: Labels) -> str:
    return ", ".join(f"{axis}={label}" for axis, label in labels.items())

"""`run_study`"""

import os
from typing import Literal, overload

from calm_jax._util.overrides import Overrides, read_overrides, without_none
from calm_jax._util.paths import PathLike, as_path
from calm_jax.errors import InputError
from calm_jax.study.forecast import outlook
from calm_jax.study.grid import read_study
from calm_jax.study.processes import in_new_process
from calm_jax.study.report import StudyPlan, StudyResult, write_report
from calm_jax.study.results import Results
from calm_jax.study.run import StudyFolder


@overload
def run_study(
    study: PathLike,
    out: PathLike | None = None,
    *,
    overrides: Overrides = (),
    shard: tuple[int, int] = (0, 1),
    dry_run: Literal[True],
    **keys: object,
) -> StudyPlan: ...
@overload
def run_study(
    study: PathLike,
    out: PathLike | None = None,
    *,
    overrides: Overrides = (),
    shard: tuple[int, int] = (0, 1),
    dry_run: Literal[False] = False,
    **keys: object,
) -> StudyResult: ...
def run_study(
    study: PathLike,
    out: PathLike | None = None,
    *,
    overrides: Overrides = (),
    shard: tuple[int, int] = (0, 1),
    dry_run: bool = False,
    **keys: object,
) -> StudyResult | StudyPlan:
    """Finds what delivers the most correct answers within a budget, as `calm study` does.

    Each cell runs in a process of its own. On an accelerator, call this before your own process
    first uses the device, or the cells cannot open it.

    Args:
        study: A study's YAML file, or a shipped one such as "tiny-study".
        out: The study's folder. One that exists resumes.
        overrides: Changes, by their keys, such as `{"kv": ["exact", "k4v2"]}`.
        shard: (i, n) for worker i of n.
        dry_run: Whether only to check the cells, and to list them with a `forecast`.
        **keys: More overrides, such as `deadline=2`. One that is None changes nothing.

    Returns:
        The `recommendation`, the `cells` with their scores, and the path of the `report`.

    Example:
        ```python
        print(calm_jax.run_study("tiny-study", "studies/tiny").recommendation.sentence)
        ```
    """
    changes = read_overrides(overrides, without_none(keys), example="attempts=4")
    plan = read_study(os.fspath(study), changes)
    if dry_run:
        cells = [{"name": cell.name, **cell.labels} for cell in plan.cells]
        return StudyPlan(cells=cells, forecast=outlook(plan.settings, plan.cells))
    if not out:
        raise InputError("Give `out`, or `dry_run`.")
    folder = StudyFolder(plan, as_path(out), in_new_process)
    folder.run(*shard)
    with folder.lock("report"):  # or a worker that has seen fewer cells might write last
        return write_report(Results(folder), folder.out)

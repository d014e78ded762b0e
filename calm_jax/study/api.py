import os
from typing import Literal, overload

from calm_jax._util.overrides import Overrides, without_none
from calm_jax._util.paths import PathLike, as_path
from calm_jax.errors import InputError
from calm_jax.settings.base import documented_by
from calm_jax.settings.experiments import Studying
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
@documented_by(Studying)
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

    Any further keyword is an override, such as `deadline=2`. One that is None changes nothing.

    Example:
        ```python
        print(calm_jax.run_study("tiny-study", "studies/tiny").recommendation.sentence)
        ```
    """
    plan = read_study(os.fspath(study), overrides, without_none(keys))
    if dry_run:
        cells = [{"name": cell.name, **cell.labels} for cell in plan.cells]
        return StudyPlan(cells=cells, forecast=outlook(plan.settings, plan.cells))
    if not out:
        raise InputError("Give `out`, or `dry_run`.")
    folder = StudyFolder(plan, as_path(out), in_new_process)
    folder.run(*shard)
    with folder.lock("report"):  # or a worker that has seen fewer cells might write last
        return write_report(Results(folder), folder.out)

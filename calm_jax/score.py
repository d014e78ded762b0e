"""Scores banks. It loads JAX only for a verifier that is a model."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence

from calm_jax._util.paths import PathLike, absolute, as_path, several
from calm_jax._util.progress import warn
from calm_jax._util.results import LooseResult
from calm_jax.answers.banks.graded import check_graded, write_graded
from calm_jax.answers.banks.reader import read_banks
from calm_jax.answers.banks.source import ReadOptions
from calm_jax.answers.report import page, summary
from calm_jax.answers.stats.figures import ScoreSettings
from calm_jax.answers.stats.scoring import compute_scores
from calm_jax.errors import InputError
from calm_jax.sample.verifiers import open_verifier


def score_banks(
    paths: PathLike | Sequence[PathLike],
    *,
    k: int | Sequence[int] = (),
    grader: str | None = None,
    relative_tolerance: float = 0,
    verifier: PathLike | Callable[[str, str], float] | None = None,
    split: str = "question",
    tolerance: float = 0.01,
    baseline: str | None = None,
    prior: tuple[float, float] | None = None,
    greedy: PathLike | Sequence[PathLike] = (),
    rubric: Mapping[str, float] | None = None,
    task_weights: Mapping[str, float] | None = None,
    min_correct: int = 1,
    max_harmful: int = 0,
    columns: Mapping[str, str] | None = None,
    golds: PathLike | None = None,
    filter: str | None = None,
    metric: str | None = None,
    encoding: str = "utf-8",
    report: PathLike | None = None,
    graded: PathLike | None = None,
    overwrite: bool = False,
    seed: int = 0,
) -> LooseResult:
    """Scores repeated attempts, as `calm score` does.

    Args:
        paths: Banks or other tools' results, as files, folders or globs.
        k: The numbers of attempts to give figures for. By default 1, 2, 4 and so on.
        grader: Grades every text again: "auto", "number", "math", "choice", "exact", or
            "FILE.py:NAME" for a function of the text and the gold.
        relative_tolerance: Grades every text again, so that a number within this share of the gold
            is correct.
        verifier: Scores each attempt: a token model, or a function of the question and the text.
        split: What the learned selector holds out, "question", "domain" or "model".
        tolerance: The difference between two systems that does not matter.
        baseline: The one system with which the others are compared.
        prior: The parameters of a Beta prior on a question's accuracy.
        greedy: Banks of greedy answers, which a second posterior has in its prior.
        rubric: What each category of outcome scores.
        task_weights: What each domain weighs in `task_weighted`. One that is not named weighs 1.
        min_correct: The correct attempts that BenignPass needs.
        max_harmful: The harmful attempts that it allows.
        columns: Where a file of another layout has each column, as in `{"gold": "answer"}`.
        golds: A file of `question_id` and `gold`, for results that lack the right answers.
        filter: Which of a harness log's filters, or of a scorio file's arrays, to read.
        metric: Which of another tool's metrics is the verdict. By default the first.
        encoding: Of the text files.
        report: An HTML page to write.
        graded: A bank to write, with every attempt's answer and verdict.
        overwrite: Whether `report` and `graded` may replace a file that you wrote or edited.
        seed: For votes that have too many subsets to visit, and for the learned selector.

    Returns:
        `systems`, with each one's figures; `comparisons`; and `notes`, which are also printed.

    Example:
        ```python
        scores = calm_jax.score_banks("bank.jsonl", k=[1, 8])
        for name, system in scores.systems.items():
            print(name, system["pass_at_k"]["8"], system["delivered"]["majority"]["8"])
        ```
    """
    settings = ScoreSettings(
        k=several(k),
        tolerance=tolerance,
        baseline=baseline,
        prior=prior,
        rubric=rubric,
        split=split,
        task_weights=task_weights,
        min_correct=min_correct,
        max_harmful=max_harmful,
        seed=seed,
    )
    if not 0 <= relative_tolerance < 1:
        raise InputError("`relative_tolerance` is a share from 0 to 1. One percent is 0.01.")
    if report:
        page.check_page(as_path(report), overwrite)
    if graded:
        check_graded(as_path(graded), overwrite)
    verify = open_verifier(verifier) if verifier else None
    options = ReadOptions(
        grader=grader or ("auto" if relative_tolerance else None),
        relative_tolerance=relative_tolerance,
        encoding=encoding,
        filter=filter,
        metric=metric,
        columns=columns,
        golds=golds,
        keep_texts=bool(verifier),
        keep_rows=bool(graded),
    )
    banks = read_banks(several(paths), options)
    plain = dataclasses.replace(options, keep_texts=False, keep_rows=False)
    answers = read_banks(several(greedy), plain) if greedy else None
    scored, priors = ({*map(absolute, one.files)} if one else set() for one in (banks, answers))
    if graded and absolute(as_path(graded)) in scored | priors:
        raise InputError(f"{graded} is among the banks that are read. Give `graded` another name.")
    if scored & priors:
        raise InputError("`greedy` is among the banks that are scored, and would count twice.")
    scores = compute_scores(banks, settings, verify, answers)
    tables = [table for one in scores.systems.values() for table in summary.system_tables(one)]
    result = LooseResult(scores.to_json(), tables=[*tables, *summary.comparison_tables(scores)])
    if graded:
        write_graded(banks.systems, as_path(graded))
        result["graded"] = os.fspath(graded)
    if report:
        page.write_page(scores, as_path(report))
        result["report"] = os.fspath(report)
    for note in scores.notes:
        warn(note)
    return result

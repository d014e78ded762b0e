"""Scores banks. It loads JAX only for a verifier that is a model."""

import dataclasses
import os

from calm_jax._util.paths import absolute, as_path, several
from calm_jax._util.progress import warn
from calm_jax._util.results import Result, result
from calm_jax._util.types import JsonObject
from calm_jax.answers.banks.graded import check_graded, write_graded
from calm_jax.answers.banks.reader import Banks, read_banks
from calm_jax.answers.banks.source import ReadOptions
from calm_jax.answers.report import page, summary
from calm_jax.answers.stats.scoring import SCORES_VERSION, Scores, compute_scores, with_intervals
from calm_jax.errors import InputError
from calm_jax.sample.verifiers import open_verifier
from calm_jax.settings.base import called_with
from calm_jax.settings.scoring import Scoring


@result
class BankScores(Result):
    """Figures are plain numbers. Beside them, `intervals` repeats their keys with [low, high]."""

    format_version: int = SCORES_VERSION
    systems: dict[str, JsonObject]  # each one's figures
    comparisons: list[JsonObject]  # of two systems
    pairs: list[JsonObject]  # of two statements of the same problems
    rankings: JsonObject | None = None
    tolerance: float
    notes: list[str]  # which are also printed
    graded: str | None = None
    report: str | None = None
    tables: list[summary.TextTable] = dataclasses.field(repr=False)


@called_with(Scoring)
def score_banks(settings: Scoring) -> BankScores:
    """Scores repeated attempts, as `calm score` does.

    Example:
        ```python
        scores = calm_jax.score_banks("bank.jsonl", k=[1, 8])
        for name, system in scores.systems.items():
            print(name, system["pass_at_k"]["8"], system["delivered"]["majority"]["8"])
        ```
    """
    if settings.report:
        page.check_page(as_path(settings.report), settings.overwrite)
    if settings.graded:
        check_graded(as_path(settings.graded), settings.overwrite)
    verifier = open_verifier(settings.verifier) if settings.verifier else None

    banks, greedy = _read(settings)
    scores = compute_scores(banks, settings, verifier, greedy)

    if settings.graded:
        write_graded(banks.systems, as_path(settings.graded))
    if settings.report:
        page.write_page(scores, as_path(settings.report))
    for note in scores.notes:
        warn(note)
    return _result(scores, settings)


def _read(settings: Scoring) -> tuple[Banks, Banks | None]:
    """The banks to score, and the greedy answers for the prior."""
    plain = ReadOptions.of(settings)
    if settings.relative_tolerance and not settings.grader:
        plain = dataclasses.replace(plain, grader="auto")
    options = dataclasses.replace(
        plain, keep_texts=bool(settings.verifier), keep_rows=bool(settings.graded)
    )
    banks = read_banks(several(settings.paths), options)
    greedy = read_banks(several(settings.greedy), plain) if settings.greedy else None

    scored = set(map(absolute, banks.files))
    in_prior = set(map(absolute, greedy.files if greedy else ()))
    if settings.graded and absolute(as_path(settings.graded)) in scored | in_prior:
        raise InputError(
            f"{settings.graded} is among the banks that are read. Give `graded` another name."
        )
    if scored & in_prior:
        raise InputError("`greedy` is among the banks that are scored, and would count twice.")
    return banks, greedy


def _result(scores: Scores, settings: Scoring) -> BankScores:
    tables = [table for one in scores.systems.values() for table in summary.system_tables(one)]
    return BankScores(
        systems={name: with_intervals(one.tree) for name, one in scores.systems.items()},
        comparisons=[with_intervals(one) for one in scores.comparisons],
        pairs=[with_intervals(one) for one in scores.pairs],
        rankings=with_intervals(scores.rankings) if scores.rankings else None,
        tolerance=settings.tolerance,
        notes=scores.notes,
        graded=os.fspath(settings.graded) if settings.graded else None,
        report=os.fspath(settings.report) if settings.report else None,
        tables=[*tables, *summary.comparison_tables(scores)],
    )

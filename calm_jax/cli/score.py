"""`calm score`"""

import enum
import math
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

import calm_jax
from calm_jax.cli import options, output
from calm_jax.cli.flags import spelled
from calm_jax.errors import InputError


class HeldOut(enum.StrEnum):
    question = "question"
    domain = "domain"
    model = "model"


def command(
    banks: Annotated[
        list[str],
        Argument(metavar="BANK...", help="Ours, a table of attempts, or another tool's results."),
    ],
    k: Annotated[
        list[str] | None,
        Option("--k", metavar="K,K", help="By default 1, 2, 4, … up to the number of attempts."),
    ] = None,
    report: Annotated[
        str | None, Option(metavar="FILE.html", help="Also write a page with plots.")
    ] = None,
    grader: Annotated[
        str | None,
        Option(help="Grade again: auto, number, math, choice, exact, or FILE.py:NAME."),
    ] = None,
    relative_tolerance: Annotated[
        float, Option(metavar="R", help="Grade again: numbers within this share of the gold count.")
    ] = 0,
    verifier: options.Verifier = None,
    split: Annotated[
        HeldOut, Option(help="What the learned selector holds out.")
    ] = HeldOut.question,
    tolerance: Annotated[
        float, Option(metavar="RATE", help="A smaller difference does not matter.")
    ] = 0.01,
    baseline: Annotated[
        str | None, Option(metavar="SYSTEM", help="Compare each system with this one alone.")
    ] = None,
    prior: Annotated[
        str | None,
        Option(metavar="A,B", help="A Beta prior. By default 1,1, and fitted for extrapolation."),
    ] = None,
    greedy: Annotated[
        list[str] | None, Option(metavar="BANK", help="Greedy answers, for a second posterior.")
    ] = None,
    task_weights: Annotated[
        str | None,
        Option(metavar="DOMAIN=WEIGHT,...", help="Or equal. A domain that is not named weighs 1."),
    ] = None,
    rubric: Annotated[
        str | None, Option(metavar="CATEGORY=WEIGHT,...", help="What each outcome scores.")
    ] = None,
    min_correct: Annotated[
        int, Option(min=0, max=1024, metavar="N", help="Correct attempts that BenignPass needs.")
    ] = 1,
    max_harmful: Annotated[
        int, Option(min=0, metavar="N", help="Harmful attempts that BenignPass allows.")
    ] = 0,
    columns: options.Columns = None,
    golds: Annotated[
        str | None,
        Option(metavar="FILE", help="question_id and gold, for results without right answers."),
    ] = None,
    filter: Annotated[
        str | None, Option(metavar="NAME", help="A harness log's filter, or a scorio array.")
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="Another tool's verdict. By default its first.")
    ] = None,
    graded: Annotated[
        str | None,
        Option(metavar="FILE.jsonl", help="Also write every attempt's answer and verdict."),
    ] = None,
    overwrite: options.Overwrite = False,
    encoding: options.Encoding = "utf-8",
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Score repeated attempts: what is found, what repeats and what a selector delivers."""
    given: Any = options.arguments(locals(), "banks") | {
        "k": _items("--k", ",".join(k or ()), int, "1,4"),
        "prior": tuple(_items("--prior", prior, float, "1,1")) or None,
        "rubric": dict(_items("--rubric", rubric, _weight, "correct=1,partial=0.5,wrong=0")),
        "task_weights": _task_weights(task_weights),
        "columns": options.mapping(columns, "--columns"),
    }
    result = calm_jax.score_banks(banks, **given)
    from calm_jax.answers.report.summary import LEGEND

    parts = [*(f"{title}\n{output.columns(rows)}" for title, rows in result.tables), LEGEND]
    parts += [f"{key.capitalize()}: {result[key]}" for key in ("graded", "report") if key in result]
    result["notes"] = [spelled(note) for note in result.notes]
    output.report(result, "\n\n".join(parts), as_json)


def _items(option: str, text: str | None, read: Callable[[str], Any], example: str) -> Any:
    try:
        return [read(word) for word in text.split(",")] if text else []
    except ValueError:
        raise InputError(f"Cannot read {option} {text}. Write it like {example}.") from None


def _task_weights(text: str | None) -> dict[str, float] | None:
    if text is None:
        return None
    words = "" if text.strip().lower() == "equal" else text
    weights = _items("--task-weights", words, _weight, "algebra=2,logic=1")
    if len({name.casefold() for name, _ in weights}) < len(weights):
        raise InputError("--task-weights names a domain twice.")
    return dict(weights)


def _weight(text: str) -> tuple[str, float]:
    name, _, weight = text.rpartition("=")
    if not name or not math.isfinite(float(weight)):
        raise ValueError(text)
    return name.strip(), float(weight)

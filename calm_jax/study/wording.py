"""A study's answer, in plain words."""

from collections.abc import Sequence

from calm_jax.answers.report.summary import NAMES
from calm_jax.study.causes import CAUSES
from calm_jax.study.contests import Contest, Effect
from calm_jax.study.outcome import Shortfalls
from calm_jax.study.settings import Cell, Conditions

_VERDICTS = {
    "better": "It is better",
    "worse": "It is worse, so the tuning questions misled",
    "equivalent": "The two are equivalent",
    "undecided": "The choice between them is undecided",
}
_GAINS = {
    "better": "paid",
    "worse": "lost",
    "equivalent": "is not shown to pay",
    "undecided": "is not shown to pay",
}


def budget(name: str, settings: Conditions) -> str:
    """Its name, and the limits that the name leaves out."""
    limits = settings.memory, settings.deadline and f"{settings.deadline:g}s"
    left_out = [limit for limit in limits if limit and f"{limit} " not in f"{name} "]
    return " ".join([name, *left_out])


def describe(cell: Cell, among: Sequence[Cell]) -> str:
    """It names the model and the decoding only if the study has several."""
    labels = cell.labels
    varies = {key for key in labels if len({other.labels[key] for other in among}) > 1}
    cache = "an exact cache" if labels["kv"] == "exact" else f"the cache {labels['kv']}"
    words = f"{labels['weights']} weights and {cache}"
    if "model" in varies:
        words = f"{labels['model']} with {words}"
    if "decoding" in varies:
        words += f", decoded as “{labels['decoding']}”"
    return f"{words}, with the verifier" if cell.verifies else words


def choice(
    what: str, selector: str, delivered: Sequence[float], questions: int, is_score: bool
) -> str:
    chooser = "learned selector" if selector == "learned" else NAMES[selector].lower()
    rates = "{:.1%} ({:.1%} to {:.1%})".format(*delivered)
    outcome = f"answered {rates} of {questions:,} others correctly"
    if is_score:
        outcome = f"had a mean score of {rates} on {questions:,} others"
    return (
        f"Use {what}, and choose by the {chooser}. That did best on the tuning questions, and then "
        f"{outcome}."
    )


def shortfalls(shares: Shortfalls) -> list[str]:
    """A sentence for each that the chosen cell has."""
    sentences = (
        "{:.1%} of its attempts were cut off.",
        "{:.1%} of its attempts have no answer that can be read.",
        "{:.1%} of its blocks fell back, and so were drawn at another temperature than asked.",
        "{:.1%} of its attempts were pruned.",
    )
    pairs = zip(sentences, shares, strict=True)
    return [words.format(share) for words, share in pairs if round(share, 3)]


def cut_off(of_all: float, of_best: float) -> str:
    return (
        f"No cell is recommended, because {of_all:.0%} of all attempts were cut off, and "
        f"{of_best:.0%} in the leading cell. Raise max_new_tokens, or give a thinking_budget."
    )


def contest(rival: str, result: Contest, tolerance: float) -> str:
    return (
        f"That is {_points(result.difference)} against the runner-up, which is {rival}. "
        f"{_VERDICTS[result.verdict]}, at a tolerance of {100 * tolerance:g} points."
    )


def effect(what: str, reference: str, result: Effect) -> str:
    """Of the compressed cell that did best on the tuning questions."""
    verdict = _GAINS[result.verdict]
    said = f"Compression {verdict}: {what} gave {_points(result.difference)} against {reference}."
    if result.causes and result.cause:
        said += (
            f" The main cause is {CAUSES[result.cause]}, at {_points(result.causes[result.cause])}."
        )
    return said + _by_vote(result)


def pruning(what: str, result: Contest) -> str:
    """Of the pruning cell that did best on the tuning questions."""
    gave = f"{what} gave {_points(result.difference)} against the same without pruning"
    return f"Pruning {_GAINS[result.verdict]}: {gave}.{_by_vote(result)}"


def _by_vote(result: Contest) -> str:
    """A few tuning questions may give one cell a poor selector, which then passes for an effect."""
    if result.by_vote is None:
        return ""
    return f" They chose different selectors, and a vote in both gave {_points(result.by_vote)}."


def rescue(first: str) -> str:
    return f"Compression paid, because {first} cannot keep to this budget."


def _points(difference: Sequence[float]) -> str:
    return "{} points ({} to {})".format(*(f"{100 * x:+z.1f}" for x in difference))

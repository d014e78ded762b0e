"""Sets the cells of each budget against each other, and recommends one."""

import itertools
from collections.abc import Iterator
from typing import Any

from calm_jax.answers.stats import comparison
from calm_jax.answers.stats.figures import ScoreSettings
from calm_jax.study import wording
from calm_jax.study.causes import main_cause, split_difference
from calm_jax.study.outcome import Outcome, cut_off_share, is_mostly_cut_off
from calm_jax.study.run import StudyFolder
from calm_jax.study.settings import MODES, Cell

_DELIVERED = "delivered_from_all/returned"


class Results:
    def __init__(self, study: StudyFolder) -> None:
        self.study = study.study
        self.outcomes = [Outcome.read(study, *place) for place in enumerate(self.study.cells, 1)]
        self.unreadable_golds = len(self.study.settings.open_task().left_out)
        groups = itertools.groupby(self.outcomes, lambda o: o.cell.labels.get("budget", ""))
        self.budgets = [Standing(name, list(outcomes)) for name, outcomes in groups]

    def recommendation(self) -> dict[str, Any]:
        """With several budgets, it names no cell, and has each one's sentence."""
        if len(self.budgets) == 1:
            return self.budgets[0].recommendation()
        said = (f"{b.title}. {b.recommendation()['sentence']}" for b in self.budgets)
        return _no_cell("\n\n".join(said))


class Standing:
    """How the cells of one budget compare."""

    def __init__(self, name: str, outcomes: list[Outcome]) -> None:
        self.name, self.outcomes, self.settings = name, outcomes, outcomes[0].cell.settings
        self.title = wording.budget(name, self.settings)
        self._scoring = ScoreSettings(tolerance=self.settings.tolerance)
        self.modes = {
            mode: done
            for mode in MODES
            if (done := [o for o in self.outcomes if o.figures and o.cell.labels["mode"] == mode])
        }
        # Each compressed cell, and the cell that it is the compression of.
        self.effects = [self._explain(*pair) for pair in self._compressions()]
        # The tuning questions alone choose. Of equals, the one listed first wins.
        last = [*self.modes.values()][-1:]
        self.ranked = sorted((o for done in last for o in done), key=lambda o: -round(o.tuning, 9))
        self.contests = [self._compare(self.ranked[0], rival) for rival in self.ranked[1:]]

    def _compressions(self) -> Iterator[tuple[Outcome, Outcome]]:
        """In each family, the first that is done is the reference."""
        references: dict[Any, Outcome] = {}
        for outcome in (outcome for done in self.modes.values() for outcome in done):
            if (reference := references.setdefault(_family(outcome.cell), outcome)) is not outcome:
                yield outcome, reference

    def _compare(self, first: Outcome, second: Outcome) -> dict[str, Any]:
        assert first.figures
        assert second.figures
        places = comparison.shared_questions([first.figures.attempts, second.figures.attempts])
        found = comparison.compare(first.figures, second.figures, places, self._scoring)
        return {
            "first": first.cell.name,
            "second": second.cell.name,
            **found["differences"][_DELIVERED],
            "accuracy": found["differences"]["accuracy"],
            "flips": found["flips"],
        }

    def _explain(self, cell: Outcome, reference: Outcome) -> dict[str, Any]:
        assert cell.figures
        assert reference.figures
        cut_short = cell.cut_short() | reference.cut_short()
        parts = split_difference(cell.figures, reference.figures, cut_short)
        found = {"causes": parts, "cause": parts and main_cause(parts)}
        return self._compare(cell, reference) | found

    def recommendation(self) -> dict[str, Any]:
        if not self.ranked:
            is_open = any(outcome.is_unfinished for outcome in self.outcomes)
            sentences = [f"No cell is feasible{' so far' * is_open}.", *self._caveats()]
            return _no_cell(" ".join(sentences))
        best, contest = self.ranked[0], next(iter(self.contests), {})
        if is_mostly_cut_off(best, self.ranked):
            shares = cut_off_share(self.ranked), best.shortfalls.cut_off_share
            return _no_cell(" ".join([wording.cut_off(*shares), *self._caveats()]))
        cells = [outcome.cell for outcome in self.outcomes]
        words = {cell.name: wording.describe(cell, cells) for cell in cells}
        figures = best.record["selector"], best.delivered, best.tree["questions"]
        sentences = [wording.choice(words[best.cell.name], *figures)]
        sentences += wording.shortfalls(best.shortfalls)
        if contest:
            rival = words[contest["second"]]
            sentences.append(wording.contest(rival, contest, self._scoring.tolerance))
        first = next(o for o in self.outcomes if _family(o.cell) == _family(best.cell))
        effects = {effect["first"]: effect for effect in self.effects}
        # The tuning questions choose this one too, since the best of the reported would flatter.
        compressed = (o.cell.name for o in self.ranked if _is_compressed(o.cell))
        if first.record["status"] == "infeasible" and _compresses(best.cell, first.cell):
            sentences.append(wording.rescue(words[first.cell.name]))
        elif name := next((name for name in compressed if name in effects), None):
            reference = words[effects[name]["second"]]
            sentences.append(wording.effect(words[name], reference, effects[name]))
        return {
            "cell": best.cell.name,
            "rival": contest.get("second"),
            "verdict": contest.get("verdict"),
            "sentence": " ".join([*sentences, *self._caveats()]),
        }

    def _caveats(self) -> Iterator[str]:
        if unfinished := sum(outcome.is_unfinished for outcome in self.outcomes):
            yield f"{unfinished} of {len(self.outcomes)} cells are not finished."
        caps = [outcome.binding_cap() for outcome in self.modes.get("resources", ())]
        for cap in dict.fromkeys(filter(None, caps)):
            yield (
                f"In {caps.count(cap)} of {len(caps)} cells the limit was {cap}, and not the "
                "budget. Raise it to see what the budget allows."
            )


def _no_cell(sentence: str) -> dict[str, Any]:
    return {"cell": None, "rival": None, "verdict": None, "sentence": sentence}


def _family(cell: Cell) -> tuple[Any, ...]:
    """The same for cells that differ only in weights and cache."""
    return *map(cell.labels.get, ("mode", "model", "decoding")), cell.verifies


def _is_compressed(cell: Cell) -> bool:
    return bool(cell.weights.method) or cell.kv != "exact"


def _compresses(cell: Cell, other: Cell) -> bool:
    """Whether `cell` differs from `other` only in what `other` leaves uncompressed."""
    same_weights = not other.weights.method or other.weights == cell.weights
    return _is_compressed(cell) and same_weights and other.kv in ("exact", cell.kv)

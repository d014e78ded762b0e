"""Sets the cells of each budget against each other, and recommends one."""

import itertools
from collections.abc import Iterator

from calm_jax._util.results import Result, result
from calm_jax.study import wording
from calm_jax.study.contests import Contest, Effect, compare_cells, explain
from calm_jax.study.outcome import Outcome, cut_off_share, is_mostly_cut_off
from calm_jax.study.run import StudyFolder
from calm_jax.study.settings import MODES, Cell


@result
class Recommendation(Result):
    """The chosen `cell`, and the `verdict` on it against its nearest `rival`, if any."""

    cell: str | None
    rival: str | None
    verdict: str | None
    sentence: str


class Results:
    def __init__(self, study: StudyFolder) -> None:
        self.study = study.study
        self.outcomes = [Outcome.read(study, *place) for place in enumerate(self.study.cells, 1)]
        self.unreadable_golds = len(self.study.settings.open_task().left_out)
        groups = itertools.groupby(self.outcomes, lambda o: o.cell.labels.get("budget", ""))
        self.budgets = [Standing(name, list(outcomes)) for name, outcomes in groups]

    def recommendation(self) -> Recommendation:
        """With several budgets, it names no cell, and has each one's sentence."""
        if len(self.budgets) == 1:
            return self.budgets[0].recommendation()
        said = (f"{budget.title}. {budget.recommendation().sentence}" for budget in self.budgets)
        return _no_cell("\n\n".join(said))


class Standing:
    """How the cells of one budget compare."""

    def __init__(self, name: str, outcomes: list[Outcome]) -> None:
        self.name = name
        self.outcomes = outcomes
        self.settings = outcomes[0].cell.settings
        self.title = wording.budget(name, self.settings)
        done = [outcome for outcome in outcomes if outcome.figures]
        by_mode = {mode: [o for o in done if o.cell.labels["mode"] == mode] for mode in MODES}
        self.modes = {mode: cells for mode, cells in by_mode.items() if cells}
        self.effects = list(self._effects())
        self.pruning = list(self._pruning(done))
        # The tuning questions alone choose. Of equals, the one listed first wins.
        candidates = by_mode["resources"] or by_mode["attempts"]
        self.ranked = sorted(candidates, key=lambda outcome: -round(outcome.tuning, 9))
        self.contests = [compare_cells(self.ranked[0], rival) for rival in self.ranked[1:]]

    def _effects(self) -> Iterator[Effect]:
        """Of each compression. In each family, the first cell that is done is the reference."""
        references: dict[tuple[object, ...], Outcome] = {}
        for outcome in itertools.chain(*self.modes.values()):
            reference = references.setdefault(_family(outcome.cell), outcome)
            if reference is not outcome:
                yield explain(outcome, reference)

    def _pruning(self, done: list[Outcome]) -> Iterator[Contest]:
        """Each cell that prunes, against the first that differs only in that."""
        whole = [outcome for outcome in done if outcome.cell.is_independent]
        for outcome in done:
            if outcome.cell.procedure.strategy == "prune":
                alike = [other for other in whole if _system(other.cell) == _system(outcome.cell)]
                yield from (compare_cells(outcome, other) for other in alike[:1])

    def recommendation(self) -> Recommendation:
        if not self.ranked:
            is_open = any(outcome.is_unfinished for outcome in self.outcomes)
            said = "No cell is feasible so far." if is_open else "No cell is feasible."
            return _no_cell(" ".join([said, *self._caveats()]))
        best = self.ranked[0]
        if is_mostly_cut_off(best, self.ranked):
            shares = cut_off_share(self.ranked), best.shortfalls.cut_off_share
            return _no_cell(" ".join([wording.cut_off(*shares), *self._caveats()]))

        figures = best.record["selector"], best.delivered, best.tree["questions"]
        is_score = "partly_correct" in best.tree
        sentences = [wording.choice(self._describe(best.cell.name), *figures, is_score)]
        sentences += wording.shortfalls(best.shortfalls)
        contest = self.contests[0] if self.contests else None
        if contest:
            rival = self._describe(contest.second)
            sentences.append(wording.contest(rival, contest, self.settings.tolerance))
        sentences += [*self._on_compression(best.cell), *self._on_pruning(), *self._caveats()]
        return Recommendation(
            cell=best.cell.name,
            rival=contest.second if contest else None,
            verdict=contest.verdict if contest else None,
            sentence=" ".join(sentences),
        )

    def _describe(self, name: str) -> str:
        cells = {outcome.cell.name: outcome.cell for outcome in self.outcomes}
        return wording.describe(cells[name], list(cells.values()))

    def _on_compression(self, best: Cell) -> list[str]:
        first = next(o for o in self.outcomes if _family(o.cell) == _family(best))
        if first.record["status"] == "infeasible" and _compresses(best, first.cell):
            return [wording.rescue(self._describe(first.cell.name))]
        effects = {effect.first: effect for effect in self.effects}
        # The tuning questions choose this one too, since the best of the reported would flatter.
        for outcome in self.ranked:
            effect = effects.get(outcome.cell.name)
            if effect and _is_compressed(outcome.cell):
                cell, reference = self._describe(effect.first), self._describe(effect.second)
                return [wording.effect(cell, reference, effect)]
        return []

    def _on_pruning(self) -> list[str]:
        contests = {contest.first: contest for contest in self.pruning}
        names = [outcome.cell.name for outcome in self.ranked if outcome.cell.name in contests]
        return [wording.pruning(self._describe(name), contests[name]) for name in names[:1]]

    def _caveats(self) -> Iterator[str]:
        unfinished = sum(outcome.is_unfinished for outcome in self.outcomes)
        if unfinished:
            yield f"{unfinished} of {len(self.outcomes)} cells are not finished."
        timed = self.modes.get("resources", [])
        if any(o.record.get("machine") != timed[0].record.get("machine") for o in timed):
            yield (
                "The cells were timed on different machines or versions, so they do not compare "
                "fairly. Delete the older cells' folders to run them again."
            )
        caps = [outcome.binding_cap() for outcome in timed]
        for cap in dict.fromkeys(filter(None, caps)):
            yield (
                f"In {caps.count(cap)} of {len(caps)} cells the limit was {cap}, and not the "
                "budget. Raise it to see what the budget allows."
            )


def _no_cell(sentence: str) -> Recommendation:
    return Recommendation(cell=None, rival=None, verdict=None, sentence=sentence)


def _family(cell: Cell) -> tuple[object, ...]:
    """The same for cells that differ only in weights and cache."""
    return *map(cell.labels.get, ("mode", "model", "decoding")), cell.verifies


def _system(cell: Cell) -> tuple[object, ...]:
    """The same for cells that differ only in how they spend their budget."""
    labels = [cell.labels[axis] for axis in ("mode", "model", "weights", "kv")]
    return *labels, cell.verifies, cell.procedure.drawing


def _is_compressed(cell: Cell) -> bool:
    return bool(cell.weights.method) or cell.kv != "exact"


def _compresses(cell: Cell, other: Cell) -> bool:
    """Whether `cell` differs from `other` only in what `other` leaves uncompressed."""
    same_weights = not other.weights.method or other.weights == cell.weights
    return _is_compressed(cell) and same_weights and other.kv in ("exact", cell.kv)

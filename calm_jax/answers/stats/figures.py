"""Everything that one system's attempts say."""

import collections

import numpy as np

from calm_jax.answers.banks.attempts import Attempts
from calm_jax.answers.stats.delivery import Prediction, deliver, find_selectors, predict
from calm_jax.answers.stats.extrapolation import Extrapolation
from calm_jax.answers.stats.intervals import Estimate, FigureTree, Z, average, percentile
from calm_jax.answers.stats.posterior import UNIFORM, beta_posterior, dirichlet_posterior
from calm_jax.answers.stats.subsets import benign_pass_at_k, geom_at_k, tail_pass_at_k
from calm_jax.answers.stats.weighting import question_weights
from calm_jax.errors import InputError
from calm_jax.settings.scoring import MAX_K, ScoreSettings
from calm_jax.text.cells import listed

MAX_CATEGORIES = 50

RETURNED = "delivered_from_all", "returned"
TASK_WEIGHTED = "accuracy", "delivered_from_all"

_ASSUMES_BETA = (
    "The intervals assume that questions' accuracies have a Beta distribution, and can miss by far "
    "where some questions are unsolvable."
)
_GUESS = "Too few attempts are repeats to fit a prior, so trust only the interval, not the figure."
_FOR_RIGHT_OR_WRONG = "prior", "rubric", "min_correct", "max_harmful", "split"
_SET_A_MARK = "With `pass_mark=1`, calm score counts only a full score as right."

Key = tuple[str, ...]  # a figure's place in the result, such as ("delivered", "majority", "4")


def needs_right_or_wrong(what: str, system: str) -> InputError:
    return InputError(
        f"{what} needs right or wrong, and {system} has scores between 0 and 1. {_SET_A_MARK}"
    )


def _shortfalls(attempts: Attempts) -> dict[str, float]:
    """What else the figures rest on, where there is any of it."""
    fallbacks = attempts.numbers.get("fallback_share", np.zeros(1))
    temperatures = np.nan_to_num(attempts.numbers.get("signal_temperature", np.ones(1)), nan=1)
    counts = {
        "missing_questions": attempts.missing,
        "unreadable_golds": attempts.unreadable_golds,
        "lost_attempts": attempts.lost,
        "pruned": int(np.sum(~attempts.unpruned)),
        "partly_correct": int(np.count_nonzero(attempts.correct % 1)),
        "other_temperature": int(np.sum(fallbacks > 0)),
        "fallback_share": float(np.nan_to_num(fallbacks).mean()),
        "tempered_signals": int(np.sum(temperatures != 1)),
    }
    return {name: count for name, count in counts.items() if count}


class Figures:
    """`tree` has the results, and `rates` each question's value of those that are plain means."""

    def __init__(
        self,
        name: str,
        attempts: Attempts,
        settings: ScoreSettings,
        predictions: dict[str, Prediction] | None = None,
    ) -> None:
        """Without `predictions`, the learned selectors are fitted on these attempts."""
        self.name, self.attempts, self.settings = name, attempts, settings
        self.rates: dict[Key, np.ndarray] = {}
        self.notes: list[str] = []
        counts = attempts.counts
        self.fewest, self.most = int(counts.min()), int(counts.max())
        usual = min(int(np.median(counts)), MAX_K)
        self.ks = sorted(set(settings.ks or [*(2**n for n in range(usual.bit_length())), usual]))
        self.tree: FigureTree = {
            "questions": len(counts),
            "attempts": int(counts.sum()),
            "attempts_per_question": [self.fewest, self.most],
            "independent": attempts.independent,
            "correct": int(np.sum(attempts.correct == 1)),
            "unanswered": int(np.sum(~attempts.answered)),
            "truncated": attempts.truncated,
            **_shortfalls(attempts),
            **({"regraded": attempts.regraded} if attempts.regraded else {}),
        }
        self._add(("accuracy",), attempts.successes / counts)
        if attempts.has_partial_scores:
            self._refuse_right_or_wrong()
            self._add_topics()
        else:
            self._add_right_or_wrong()
        if predictions is None:
            predictions = predict(attempts, settings.split == "domain", settings.seed)
        self._add_selectors(predictions)
        self._add_breakdown("domains", attempts.domains)
        self._add_costs()
        self._add_serving()
        if settings.task_weights is not None:
            self._add_task_weighted(question_weights(attempts.domains, settings.task_weights))

    def _put(self, key: Key, figure: Estimate | list[Estimate] | FigureTree) -> None:
        branch = self.tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = figure

    def _add(self, key: Key, rates: np.ndarray) -> None:
        self.rates[key] = rates.astype(float)
        self._put(key, average(rates, self.attempts.groups))

    def _add_right_or_wrong(self) -> None:
        self._add(("any_correct",), self.attempts.successes > 0)
        if self.attempts.independent:
            self._add_subsets()
            self._add_posteriors()
        else:
            self.notes.append(
                f"The attempts of {self.name} depend on each other, so it has no figures at k and "
                "no posterior."
            )

    def _refuse_right_or_wrong(self) -> None:
        """An error for a figure that was asked for, and a note for the others."""
        changed = self.settings.changed()
        asked = [f"`{name}`" for name in _FOR_RIGHT_OR_WRONG if name in changed]
        if self.ks[-1] > self.most:
            asked.append("A `k` above the number of attempts")
        if asked:
            raise needs_right_or_wrong(asked[0], self.name)
        self.notes.append(
            f"{self.name} has scores between 0 and 1, so its accuracies are mean scores. Pass@k "
            "and its kin, posteriors, learned selectors and rankings need right or wrong, and are "
            f"left out. {_SET_A_MARK}"
        )

    def _add_topics(self) -> bool:
        """Whether the categories are the questions' topics, and not the attempts' outcomes."""
        attempts, codes = self.attempts, self.attempts.categories
        if codes is None or not np.array_equal(attempts.spread(codes[attempts.starts]), codes):
            return False
        self._add_breakdown(
            "categories", [attempts.category_names[c] for c in codes[attempts.starts]]
        )
        return True

    def _add_subsets(self) -> None:
        attempts = self.attempts
        counts = attempts.successes, attempts.counts
        for k in (k for k in self.ks if k <= self.fewest):
            profile = tail_pass_at_k(*counts, k)
            self._add(("pass_at_k", str(k)), profile[:, 0])
            self._add(("pass_hat_k", str(k)), profile[:, -1])
            self._put(("geom_at_k", str(k)), geom_at_k(*counts, k, attempts.groups))
            self._put(("tail_pass_at_k", str(k)), [average(t, attempts.groups) for t in profile.T])
            if attempts.benign is not None:
                self._add(("benign_pass_at_k", str(k)), self._benign_pass(attempts.benign, k))
        beyond = [k for k in self.ks if k > self.fewest]
        self.tree["extrapolated"] = beyond
        if beyond:
            self._add_extrapolated(beyond)

    def _add_extrapolated(self, beyond: list[int]) -> None:
        attempts, settings = self.attempts, self.settings
        model = Extrapolation(attempts.successes, attempts.counts, settings.prior, settings.seed)
        self.tree["extrapolation_prior"] = list(model.prior)
        for k in beyond:
            tail, geom = model.estimates(k)
            self._put(("pass_at_k", str(k)), tail[0])
            self._put(("pass_hat_k", str(k)), tail[-1])
            self._put(("geom_at_k", str(k)), geom)
            self._put(("tail_pass_at_k", str(k)), tail)
        origin, caveat = "given" if settings.prior else "fitted", _ASSUMES_BETA
        if model.is_guess:
            origin, caveat = "guessed", f"{_GUESS} {caveat}"
        short = np.sum(attempts.counts < beyond[-1])
        self.notes.append(
            f"For {self.name}, k = {', '.join(map(str, beyond))} is an extrapolation: {short:,} of "
            f"{len(attempts.counts):,} questions have fewer than {beyond[-1]} attempts, and are "
            f"predicted from the {origin} prior Beta({model.prior[0]:.3g}, {model.prior[1]:.3g}). "
            + caveat
        )

    def _benign_pass(self, benign: np.ndarray, k: int) -> np.ndarray:
        attempts, rates = self.attempts, np.empty(len(self.attempts.correct))
        for places in attempts.rectangles():
            rates[places[:, 0]] = benign_pass_at_k(
                attempts.correct[places],
                benign[places],
                k,
                min_correct=self.settings.min_correct,
                max_harmful=self.settings.max_harmful,
            )
        return rates[attempts.starts]

    def _add_posteriors(self) -> None:
        attempts = self.attempts
        prior = self.settings.prior or UNIFORM
        rubric = self.settings.rubric
        accuracy = beta_posterior(attempts.successes, attempts.counts, prior)
        self.tree["posterior"] = {"prior": list(prior), "accuracy": accuracy}
        names, outcome = self._outcomes()
        if len(names) > MAX_CATEGORIES:
            self.notes.append(f"{self.name} has over {MAX_CATEGORIES} categories; none is scored.")
            return
        if outcome is None:
            return
        counts = np.column_stack([attempts.total(outcome == j) for j in range(len(names))])
        for name, weights in zip(names, np.eye(len(names)), strict=True):
            self._put(("posterior", "outcomes", name), dirichlet_posterior(counts, weights))
        if rubric:
            weights = np.array([rubric[name] for name in names])
            self._put(("posterior", "rubric"), dirichlet_posterior(counts, weights))

    def _outcomes(self) -> tuple[list[str], np.ndarray | None]:
        """The kinds of outcome, and each attempt's. A category may be that, or a topic."""
        attempts, rubric, codes = self.attempts, self.settings.rubric, self.attempts.categories
        names = attempts.category_names
        if not rubric and self._add_topics():
            codes = None
        if codes is None:
            if not rubric:
                return [], None
            names = ["correct", "wrong", "unanswered"]
            codes = np.where(attempts.correct, 0, np.where(attempts.answered, 1, 2))
        spellings = {name.casefold(): name for name in rubric or ()}
        names = [spellings.get(name.casefold(), name) for name in names]
        present = [names[code] for code in np.unique(codes)]
        missing = [name for name in present if rubric and name not in rubric]
        if missing:
            raise InputError(f"`rubric` has no weight for {listed(missing)}. Give each one.")
        kinds = list(rubric) if rubric else sorted(names)
        places = {name: place for place, name in enumerate(kinds)}
        return kinds, np.array([places.get(name, -1) for name in names])[codes]

    def _add_selectors(self, fitted: dict[str, Prediction]) -> None:
        attempts, settings = self.attempts, self.settings
        predictions = {}
        for name, prediction in fitted.items():
            predictions[name] = prediction.chances
            self._put(("predictors", name), prediction.quality)
        self.tree["delivered"] = {}
        ks = [k for k in self.ks if k <= self.most and attempts.independent]
        for name, selector in find_selectors(attempts, predictions, settings.seed).items():
            rates = {k: deliver(attempts, selector, k) for k in {*ks, self.most}}
            for k in ks:
                self._add(("delivered", name, str(k)), rates[k])
            self._add(("delivered_from_all", name), rates[self.most])
        if ks and ks[-1] > self.fewest:
            self.notes.append(
                f"Where {self.name} has fewer than k attempts, its selectors choose among those."
            )

    def _add_breakdown(self, kind: str, tags: list[str]) -> None:
        places = collections.defaultdict(list)
        for place, tag in enumerate(tags):
            places[tag].append(place)
        for tag in sorted(places) if 1 < len(places) <= 10 * MAX_CATEGORIES else ():
            inside = places[tag]
            accuracy = average(self.rates["accuracy",][inside], self.attempts.groups[inside])
            self._put((kind, tag or "none"), {"questions": len(inside), "accuracy": accuracy})

    def _add_task_weighted(self, weights: np.ndarray) -> None:
        for key in (key for key in self.rates if key[0] in TASK_WEIGHTED):
            figure = average(self.rates[key], self.attempts.groups, weights=weights)
            self._put(("task_weighted", *key), figure)

    def _add_costs(self) -> None:
        """Of one attempt. A selector at k pays k times as much."""
        attempts = self.attempts
        for name in "tokens", "seconds", "verifier_seconds":
            if name in attempts.numbers:
                known = ~np.isnan(attempts.numbers[name])
                costs = attempts.numbers[name][known]
                groups = attempts.spread(attempts.groups)[known]
                mean = costs.mean()
                reach = Z * np.linalg.norm(np.bincount(groups, costs - mean)) / len(costs)
                self._put(
                    ("cost", name), Estimate.spanning(mean, max(mean - reach, 0), mean + reach)
                )

    def _add_serving(self) -> None:
        """What the system itself returned, how soon, and in how much memory."""
        attempts, numbers = self.attempts, self.attempts.numbers
        if "returned" in numbers:
            chances = np.nan_to_num(numbers["returned"])
            if chances.min() < 0 or attempts.total(chances).max() > 1 + 1e-6:
                raise InputError(
                    f"In {self.name}, 'returned' must be 0 or more and add up to at most 1 for a "
                    "question: it is each attempt's chance of being the one returned."
                )
            self._add(RETURNED, np.minimum(attempts.total(chances * attempts.correct), 1))
        if "latency" in numbers:
            times = np.fmax.reduceat(numbers["latency"], attempts.starts)
            times = times[~np.isnan(times)]
            self.tree["latency"] = {f"p{p}": percentile(times, p) for p in (50, 90, 99)}
            self.tree["seconds"] = float(times.sum())
        if "peak_bytes" in numbers:
            self.tree["peak_bytes"] = int(np.nanmax(numbers["peak_bytes"]))

"""Pruning, on scripted attempts whose confidence does or does not tell right from wrong."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import scripted
from scripted import assert_near, open_study, rows, study

from calm_jax._util.paths import as_path
from calm_jax.errors import InputError
from calm_jax.sample.bank import stored_rows
from calm_jax.sample.confidence import window_signals
from calm_jax.study.cell import CellRun
from calm_jax.study.pruning import threshold_that_keeps
from calm_jax.study.report import write_report

pytestmark = pytest.mark.usefixtures("no_wait_for_the_disk")

RATE, LENGTH = 0.2, 8
PRUNE = {"strategy": "prune", "keep": 0.25}
BUDGET = {"memory": 200, "deadline": 0.25 + 3 * LENGTH, "questions": 200, "tuning_questions": 16}


class Wavering(scripted.Scripted):
    """A slot writes a token a second. An attempt's confidence is settled by its second token."""

    def __init__(self, tells=True):
        super().__init__(rate=RATE, rounds=LENGTH)
        self.tells = tells

    def confidence(self, number):
        is_right, _ = self.running[number]
        return random.Random(f"sure {self.question.id} {number}").random() + self.tells * is_right

    def lowest_windows(self):
        return {n: self.confidence(n) for n, (_, age) in self.running.items() if age >= 2}

    def read(self, numbers):
        """Wrong attempts have no answer, so one right attempt that ends is enough."""
        replies = super().read(numbers)
        for number, reply in replies.items():
            is_right, _ = self.running[number]
            reply["text"] = reply["text"] if is_right else ""
            reply["lowest_window"] = self.confidence(number)
        return replies


def launching(make_engine):
    def launch(_, cell, model, folder):
        engine = make_engine()
        return CellRun(cell, cell.open_task(), engine, folder, None, engine.clock).run()

    return launch


def both(folder, tells, procedure=PRUNE, **settings):
    decoding = {"plain": {}, "pruned": procedure}
    launch = launching(lambda: Wavering(tells))
    return study(folder, {"a": {}}, launch=launch, decoding=decoding, **BUDGET | settings)


@pytest.fixture(scope="module")
def telling(tmp_path_factory):
    folder = tmp_path_factory.mktemp("telling")
    results = both(folder, tells=True)
    return results, write_report(results, as_path(folder / "out"))


def test_pruning_delivers_more_for_the_same_tokens_if_confidence_tells(telling):
    results, report = telling
    plain, pruned = results.outcomes
    assert plain.tokens == pytest.approx(200 * 6 * LENGTH)
    assert pruned.tokens <= plain.tokens
    assert_near(plain, 1 - (1 - RATE) ** 6)
    [contest] = report["pruning"]
    assert (contest["second"], contest["verdict"]) == (plain.cell.name, "better")
    assert "Pruning paid" in report["recommendation"]["sentence"]
    assert "What pruning changed" in Path(report["report"]).read_text()
    assert Path(report["report"]).with_name("effects.png").exists()


def test_pruning_is_no_gain_if_confidence_tells_nothing(tmp_path):
    results = both(tmp_path, tells=False)
    [contest] = results.budgets[0].pruning
    assert results.outcomes[1].shortfalls.pruned_share > 0.5
    assert contest.verdict == "worse"
    assert "Pruning lost" in results.recommendation().sentence


def test_pruned_attempts_are_in_the_bank_and_neither_vote_nor_count_as_cut_off(calm, telling):
    results, report = telling
    outcome = results.outcomes[1]
    threshold = outcome.record["threshold"]
    for row in rows(outcome):
        is_pruned = row["attempt"] > 0 and row["lowest_window"] < threshold
        assert (row["stop_reason"] == "pruned") == is_pruned
        assert not row["independent"]
        if is_pruned:
            assert (row["tokens"], row["answer"], row["returned"]) == (2, None, 0)
    status, out, err = calm.run("score", report["cells"][1]["bank"])
    assert status == 0
    assert f"{outcome.tree['pruned']:,} pruned" in " ".join(out.split())
    assert "cut off" not in out + err
    assert "pass_at_k" not in outcome.tree


def test_pruned_attempts_do_not_flatter_the_learned_selectors(calm, tmp_path):
    """The signal and the length tell nothing of the attempts that ran to their end."""
    rng, lines = np.random.default_rng(0), []
    for number in range(2000):
        signal, is_right = rng.normal(), bool(rng.random() < 0.5)
        row = {"question_id": number // 10, "lowest_window": signal, "tokens": 9}
        pruned = {"correct": False, "stop_reason": "pruned", "tokens": 2}
        lines.append(json.dumps(row | (pruned if signal < 0 else {"correct": is_right})))
    (tmp_path / "bank.jsonl").write_text("\n".join(lines))
    [system] = calm("score", tmp_path / "bank.jsonl")["systems"].values()
    assert not system["independent"]
    for predictor in system["predictors"].values():
        assert predictor["auroc"] == pytest.approx(0.5, abs=0.07)


def test_a_gain_that_comes_from_another_selector_is_shown_beside_that_of_a_vote(tmp_path):
    def launch(_, cell, model, folder):
        """The same attempts, whose confidence tells right from wrong only in the second cell."""
        engine = scripted.Scripted(rate=0.3, rounds=1 if cell.kv == "exact" else 2)
        return CellRun(cell, cell.open_task(), engine, folder, None, engine.clock).run()

    settings = {"modes": "attempts", "kv": "exact,k4v2", "selectors": "majority,confidence"}
    results = study(tmp_path, {"a": {}}, launch=launch, questions=100, **settings)
    [effect] = results.budgets[0].effects
    assert (effect.verdict, effect.by_vote.value) == ("better", 0)
    assert "a vote in both gave +0.0 points" in results.recommendation().sentence


def test_cells_of_different_versions_are_not_compared_in_silence(tmp_path):
    def launch(job, cell, *rest):
        return scripted.launch(job, cell, *rest) | {"machine": {"calm_jax": cell.labels["model"]}}

    results = study(tmp_path, {"a": {}, "b": {}}, launch=launch, questions=3, tuning_questions=3)
    assert "different machines or versions" in results.recommendation().sentence


def test_the_reported_questions_do_not_move_the_threshold(telling, tmp_path):
    class Shy(Wavering):
        def confidence(self, number):
            is_reported = int(self.question.id.split("-")[-1]) >= 32 + BUDGET["tuning_questions"]
            return super().confidence(number) - 5 * is_reported

    settings = BUDGET | {"questions": 5, "decoding": PRUNE}
    [outcome] = study(tmp_path, {"a": {}}, launch=launching(Shy), **settings).outcomes
    assert outcome.record["threshold"] == telling[0].outcomes[1].record["threshold"]
    # Of all attempts a fifth lie above 1, and a sixteenth of the others fill up the quarter.
    assert outcome.record["threshold"] == pytest.approx(15 / 16, abs=0.1)
    finished = [row["attempt"] for row in rows(outcome) if row["stop_reason"] != "pruned"]
    assert finished == [0] * 5


def test_the_first_attempts_at_each_question_may_set_its_threshold(tmp_path):
    procedure = PRUNE | {"threshold_from": "first", "warmup": 4}
    sizes = {"modes": "attempts", "attempts": 12, "questions": 20}
    _, outcome = both(tmp_path, True, procedure, **sizes).outcomes
    assert "threshold" not in outcome.record
    for attempts in np.reshape(rows(outcome), (20, 12)):
        best = max(row["lowest_window"] for row in attempts[:4])
        expected = [False] * 4 + [row["lowest_window"] < best for row in attempts[4:]]
        assert [row["stop_reason"] == "pruned" for row in attempts] == expected


def test_a_resumed_cell_keeps_its_threshold(tmp_path):
    class Crashing(Wavering):
        def ask(self, question):
            assert not question.id.endswith("-50")
            super().ask(question)

    settings = BUDGET | {"questions": 5, "decoding": PRUNE}
    open_study(tmp_path, {"a": {}}, launching(Crashing), **settings).run()
    [fitted] = tmp_path.glob("out/cells/*/.questions/slots.json")
    before = json.loads(fitted.read_text())["threshold"]
    launch = launching(lambda: Wavering(tells=False))
    [outcome] = study(tmp_path, {"a": {}}, launch=launch, **settings).outcomes
    assert outcome.record["threshold"] == before
    assert len({row["question_id"] for row in stored_rows(outcome.folder / "bank.jsonl")}) == 5


@pytest.mark.parametrize(
    ("procedure", "cause"),
    [
        ({"keep": 0}, "above 0"),
        ({"threshold_from": "reported"}, "tuning"),
        ({"threshold_from": "first", "warmup": 64}, "would spare all 64"),
        ({"max_new_tokens": 64}, "nothing would be pruned"),
        ({"strategy": "independent"}, "needs `strategy: prune`"),
    ],
)
def test_settings_that_cannot_prune_are_refused(tmp_path, procedure, cause):
    with pytest.raises(InputError, match=cause):
        open_study(tmp_path, {"a": {}}, decoding=PRUNE | procedure)


@pytest.mark.parametrize("seed", range(5))
def test_windows_and_thresholds_equal_their_definitions(seed):
    rng = np.random.default_rng(seed)
    values, window = rng.normal(size=rng.integers(1, 60)), int(rng.integers(1, 40))
    means = np.lib.stride_tricks.sliding_window_view(values, min(window, len(values))).mean(1)
    expected = {"lowest_window": means.min(), "tail": means[-1]}
    assert window_signals(values, window) == pytest.approx(expected)

    share = rng.uniform()
    threshold = threshold_that_keeps(share, [{"lowest_window": x} for x in values])
    assert np.mean(values > threshold) < share <= np.mean(values >= threshold)

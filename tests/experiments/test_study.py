"""Studies of scripted models, whose right results are known in closed form."""

import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scripted
from scipy import stats
from scripted import assert_near, open_study, rows, study

from calm_jax._util.paths import as_path
from calm_jax.answers import decide, paired_difference
from calm_jax.answers.stats.intervals import percentile
from calm_jax.errors import InputError
from calm_jax.sample.bank import stored_rows
from calm_jax.study import forecast
from calm_jax.study.cell import CellRun
from calm_jax.study.fitting import Infeasible, fit_memory
from calm_jax.study.grid import read_study
from calm_jax.study.plots import best_by_budget, draw_map
from calm_jax.study.report import overview, write_report
from calm_jax.study.results import Results
from calm_jax.study.strategies import is_settled

pytestmark = pytest.mark.usefixtures("no_wait_for_the_disk")


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    models = {
        "large": {"rate": 0.7, "weights": 900},
        "small": {"rate": 0.6, "weights": 500},
        "huge": {"rate": 1, "weights": 901},
        "slow": {"rate": 1, "seconds": 1.8},
    }
    folder = tmp_path_factory.mktemp("known")
    results = study(folder, models, modes=["attempts", "resources"], selectors="first,majority")
    return results, write_report(results, as_path(folder / "out"))


def test_the_known_best_cell_is_found(known):
    results, report = known
    large, small, huge, slow = report["cells"][4:]
    # Five slots fit, and a second batch would end at 2.25 s. Two right answers win the vote.
    assert (large["attempts_per_question"], small["attempts_per_question"]) == (1, 5)
    votes = stats.binom(5, 0.6)
    assert_near(results.outcomes[4], 0.7)
    assert_near(results.outcomes[5], votes.sf(1) + votes.pmf(1) / 5)
    chosen = report["recommendation"]
    assert (chosen["cell"], chosen["verdict"]) == (small["name"], "better")
    assert (small["selector"], small["peak_bytes"], small["seconds"]) == ("majority", 1000, 600)
    assert small["compile_seconds"] > 1000
    for cell, cause in (huge, "budget is 1000 bytes"), (slow, "within the deadline of 2 s"):
        assert (cell["feasible"], cell["accuracy"], cell["delivered_accuracy"]) == (
            False,
            None,
            None,
        )
        assert cause in cell["reason"]


def test_fixed_attempts_ignore_the_deadline_and_keep_the_budget(known):
    large, small, huge, slow = known[1]["cells"][:4]
    assert {cell["attempts_per_question"] for cell in (large, small, slow)} == {4}
    assert [cell["latency"]["p99"] for cell in (large, small, slow)] == pytest.approx(
        [4.25, 1.25, 2.05]
    )
    assert not huge["feasible"]


def test_calm_score_recomputes_the_report(calm, known):
    report, best = known[1], known[1]["recommendation"]
    cells = [cell for cell in report["cells"] if cell["feasible"]]
    options = "--tolerance", report["tolerance"], "--baseline", best["rival"]
    scored = calm("score", *(cell["bank"] for cell in cells), *options)
    for cell in cells:
        system = scored["systems"][cell["name"]]
        assert system.pop("intervals") == cell["intervals"]["scores"]
        assert system == cell["scores"]
        afterwards = system["delivered_from_all"][cell["selector"]]
        assert cell["delivered_accuracy"] == pytest.approx(afterwards)
    [contest] = [one for one in scored["comparisons"] if one["first"] == best["cell"]]
    difference = contest["differences"]["delivered_from_all/returned"]
    assert difference.items() <= report["comparisons"][0].items()

    tuning, reported = (
        {json.loads(line)["question"] for line in Path(cells[0][bank]).read_text().splitlines()}
        for bank in ("tuning_bank", "bank")
    )
    assert (len(tuning), len(reported), tuning & reported) == (100, 300, set())
    table = list(csv.DictReader(Path(report["table"]).read_text().splitlines()))
    assert [row["delivered_accuracy"] for row in table] == [
        str(cell["delivered_accuracy"] or "") for cell in report["cells"]
    ]


def test_two_equal_cells_are_undecided(tmp_path):
    results = study(tmp_path, {name: {"rate": 0.4, "weights": 700} for name in "ab"})
    assert results.recommendation()["verdict"] == "undecided"
    assert "undecided" in results.recommendation()["sentence"]


def test_the_reported_questions_do_not_choose(tmp_path):
    opened = open_study(tmp_path, {"a": {"rate": 0.2}, "b": {"rate": 0.9}}, questions=40)
    opened.run()
    a, b = (opened.folder(cell) / "tuning.jsonl" for cell in opened.study.cells)
    poor, good = a.read_text(), b.read_text()
    a.write_text(good)
    b.write_text(poor)
    with mock.patch("calm_jax._store.manifests.Manifest.require_unchanged"):
        chosen = Results(opened).recommendation()
    assert (chosen["cell"], chosen["verdict"]) == ("resources/a/dense/exact/plain", "worse")


def test_verifying_counts_against_the_deadline(tmp_path):
    (tmp_path / "judge.py").write_text("def score(question, text): return 0")
    options = {"selectors": ["majority", "verifier"], "verifier": "judge.py:score"}
    voted, verified = study(tmp_path, {"a": {"rate": 0.3}}, deadline=2.2, **options).outcomes
    assert voted.tree["attempts_per_question"] == [10, 10]
    # Half a batch must be verified by 1.47 s, which allows 2 slots. They end at 1.45 and 1.65 s.
    assert (verified.record["slots"], verified.tree["attempts_per_question"]) == (2, [2, 2])
    assert_near(verified, 1 - 0.7**2)


def test_a_batch_that_would_end_too_late_is_made_smaller(tmp_path):
    [cell] = study(tmp_path, {"a": {"seconds": 0, "per_slot": 0.25}}, questions=5).outcomes
    assert cell.record["slots"] == 4  # 1.25 s with the prompt; five would take 1.5 s of the 2 s
    assert cell.tree["attempts_per_question"] == [4, 4]


def test_search_and_stopping_early_are_dependent_and_do_what_they_should(tmp_path):
    decoding = {
        "search": {"strategy": "search", "beam": 1},
        "early": {"strategy": "early-stop", "batch_size": 1},
        "plain": {},
    }
    options = {"modes": "attempts", "attempts": 5, "decoding": decoding}
    found = study(tmp_path, {"a": {"rate": 0.3, "rounds": 2}}, **options).outcomes
    early, plain, search = sorted(found, key=lambda outcome: outcome.cell.name)
    assert search.tree["accuracy"].value == pytest.approx(plain.tree["any_correct"].value)
    assert_near(search, 1 - 0.7**5)
    assert early.delivered.value == pytest.approx(plain.delivered.value)
    assert early.tree["attempts"] < plain.tree["attempts"] == search.tree["attempts"]
    assert "pass_at_k" in plain.tree
    for outcome in search, early:
        assert not outcome.tree.keys() & {"pass_at_k", "posterior"}
        assert not any(row["independent"] for row in rows(outcome))


def test_the_learned_selector_is_fitted_on_the_tuning_questions(tmp_path):
    options = {"modes": "attempts", "selectors": "majority, Learned", "questions": 100}
    [cell] = study(tmp_path, {"a": {"rate": 0.2, "rounds": 2}}, **options).outcomes
    assert cell.record["selector"] == "learned"
    assert cell.delivered.value == pytest.approx(cell.tree["any_correct"].value)


@pytest.mark.parametrize(
    ("answers", "limit", "settled"),
    # With a uniform prior, n to 0 is 1 − 2^−(n + 1) sure.
    [("aaa", 64, False), ("aaaa", 64, True), ("aaa", 5, True), ("aab", 4, False), ("", 1, False)],
)
def test_when_a_vote_is_settled(answers, limit, settled):
    assert is_settled([{"answer": answer} for answer in answers], limit, 0.95) == settled


@pytest.mark.parametrize("budget", [99, 100, 199, 250, 1000, 3333, 6399, 6400, 10**6])
def test_the_slots_fill_the_budget_in_few_compilations(budget):
    engine = scripted.Scripted()
    if budget < 100:
        with pytest.raises(Infeasible, match="temporaries 40 bytes"):
            fit_memory(engine, 64, budget)
        return
    fit_memory(engine, 64, budget)
    assert min(budget // 100, 64) / 1.1 <= engine.slots <= budget // 100
    assert engine.resizes <= 4


def test_percentiles_cover():
    draws = np.random.default_rng(0).exponential(size=(400, 200))
    for percent in 50, 90:
        truth, found = stats.expon.ppf(percent / 100), [percentile(x, percent) for x in draws]
        assert 0.92 < np.mean([low <= truth <= high for _, low, high in found]) < 0.99


def test_a_cell_runs_again_only_if_what_decides_it_has_changed(tmp_path, monkeypatch):
    def ran(scripts, **settings):
        names = []

        def launch(job, cell, *rest):
            names.append(cell.labels["mode"][0] + cell.labels["model"])
            return scripted.launch(job, cell, *rest)

        sizes = {"questions": 3, "tuning_questions": 2, "modes": ["attempts", "resources"]}
        open_study(tmp_path, scripts, launch, **sizes | settings).run()
        return names

    assert ran({"a": {}}) == ["aa", "ra"]
    assert ran({"a": {}, "b": {}}, tolerance=0.1, memory="1kB") == ["ab", "rb"]
    assert ran({"a": {}, "b": {}}, deadline=3) == ["ra", "rb"]
    assert ran({"a": {"rate": 1}, "b": {}}) == ["aa", "ra"]
    for middle in b"0", b"1":
        (tmp_path / "b" / "weights").write_bytes(bytes(2**17) + middle + bytes(2**17))
        assert ran({"b": {}}) == ["ab", "rb"]
    monkeypatch.syspath_prepend(tmp_path)
    for comment in "first", "second":
        (tmp_path / "own_grader.py").write_text(f"grade = lambda text, gold: True  # {comment}")
        assert ran({"b": {}}, grader="own_grader:grade") == ["ab", "rb"]


def test_bad_input_in_a_cell_is_tried_again(tmp_path):
    def damaged(*_):
        raise InputError("The file is damaged.")

    for launch, status in (damaged, "failed"), (scripted.launch, "done"):
        [cell] = study(tmp_path, {"a": {}}, launch=launch, questions=3).outcomes
        assert cell.record["status"] == status


def test_text_stays_text_in_the_page_and_the_spreadsheet(tmp_path):
    markup = "<script>alert(1)</script><img src=x onerror=alert(1)>"
    lines = (json.dumps({"question": f"{n} {markup}", "gold": "7"}) for n in range(12))
    (tmp_path / "task.jsonl").write_text("\n".join(lines))

    def launch(job, cell, model, folder):
        script = {"rate": cell.kv == "exact", "text": markup + " #### {}"}
        (own := tmp_path / cell.kv).mkdir()
        (own / "config.json").write_text(json.dumps(script))
        return scripted.launch(job, cell, own, folder)

    sizes = {"questions": 8, "tuning_questions": 4, "models": {"=<u>$x": "a"}}
    results = study(tmp_path, {"a": {}}, launch=launch, task="task.jsonl", kv="exact,k2v2", **sizes)
    report = write_report(results, as_path(tmp_path / "out"))
    assert len(report["compression"][0]["flips"]["lost"]) == 8

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path(report["report"]).read_text())
    assert not {tag for tag, _ in tags} & {"script", "u", "link"}
    assert all(found["src"].startswith("data:") for tag, found in tags if tag == "img")
    assert f"{markup} #### 7" in texts
    table = csv.DictReader(Path(report["table"]).read_text().splitlines())
    assert next(table)["model"] == "'=<u>$x"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("dedline=3", "Did you mean 'deadline'"),
        ("memory=null", "needs a budget and a deadline"),
        ("memory=lots", "Cannot read memory"),
        ("deadline=1,soon", "deadline"),
        ("deadline=[]", "one value, or a list"),
        ("cases=a,b", "holds named changes"),
        ("cases.a.questions=5", "All cases share"),
        ("memory=1,024MiB", "one size or two"),
        ("deadline=1,5", "Write 1.5 or [1, 5]"),
        ("deadline=0,25", "one value or two"),
        ("cases.a.deadline=1,500", "one value or two"),
        ("deadline=1,null", "takes one value"),
        ("cases.a.memry=5", "Did you mean 'memory'"),
        ("weights=int4", "Cannot read the weights"),
        ("weights=gptq4", "need `calibration`"),
        ("kv=k5v2", "2, 3, 4 or 8 bits"),
        ("selectors=oracle", "not 'oracle'"),
        ("selectors=verifier", "go together"),
        ("models=[]", "one or more names under `models`"),
        ("models=a/m,b/m", "end alike"),
        ("models=./no-such-model", "does not exist"),
        ("models.calm.autoencoder=null", "CALM with `autoencoder"),
        ("models.token.overrides=widht=3", "Did you mean"),
        ("decoding.hot.top_p=2", "decoding.hot"),
        ("decoding.temprature=1", "Did you mean"),
        ("decoding={strategy: search, beam: 8}", "keep every prefix"),
        ("mesh=nonsense", "AXIS=SIZE"),
        ("questions=8000", "8,000 questions"),
        (f"kv={','.join(f'k2v2-r{32 * n}' for n in range(1, 99))}", "the limit is 256"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(calm, tmp_path, change, message):
    assert message in calm.refused("study", "tiny-study", change, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


CAUSED = {
    "numerical": ({"rate": 0.6}, {"rate": 0.3}, ["majority"]),
    "attempts": ({"rate": 0.6}, {"rate": 0.6, "weights": 900}, ["majority"]),
    # An attempt of several rounds has a confidence that tells whether it is right.
    "selection": ({"rate": 0.2, "rounds": 2, "seconds": 0.5}, {"rate": 0.2}, ["confidence"]),
}


@pytest.mark.parametrize("case", CAUSED)
def test_the_split_names_the_cause_of_a_loss_and_adds_up(tmp_path, case):
    dense, compressed, selectors = CAUSED[case]

    def launch(job, cell, model, *rest):
        script = dense if cell.labels["kv"] == "exact" else compressed
        (folder := tmp_path / cell.labels["kv"]).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(script))
        return scripted.launch(job, cell, folder, *rest)

    results = study(tmp_path, {"a": {}}, launch=launch, kv="exact,k4v2", selectors=selectors)
    report = write_report(results, as_path(tmp_path / "out"))
    [effect] = report["compression"]
    assert effect["cause"] == case and effect["causes"][case] < -0.1
    assert sum(effect["causes"].values()) == pytest.approx(effect["difference"])
    said = report["recommendation"]["sentence"]
    assert said.startswith("Use dense weights and an exact cache") and f"cause is {case}" in said
    assert "Where each difference comes from" in (tmp_path / "out" / "report.html").read_text()


def test_right_answers_that_miss_the_deadline_are_not_numerical_error(tmp_path):
    stalled = set()

    class Stalling(scripted.Scripted):
        """On some reported questions, only the wrong answers are short enough to end in time."""

        def advance(self, *args, **kwargs):
            ended = super().advance(*args, **kwargs)
            if int(self.question.id.split("-")[-1]) < 300:
                return ended
            self.now += 0.5
            stalled.add(self.question.id)
            return {n: r for n, r in ended.items() if int(r["text"]) >= 1000}

    def launch(_, cell, model, folder):
        engine = (scripted.Scripted if cell.labels["kv"] == "exact" else Stalling)(rate=0.9)
        return CellRun(cell, cell.open_task(), engine, folder, None, engine.clock).run()

    [effect] = study(tmp_path, {"a": {}}, launch=launch, kv="exact,k4v2").budgets[0].effects
    parts = {name: part.value for name, part in effect["causes"].items()}
    lost = len(stalled) / scripted.BASE["questions"]
    assert 0.2 < lost < 0.8
    assert parts == pytest.approx({"numerical": 0, "attempts": -lost, "selection": 0})


@pytest.mark.parametrize("cap", ["max_attempts", "batch_size", None])
def test_a_cap_that_binds_before_the_budget_is_named(tmp_path, cap):
    results = study(tmp_path, {"a": {}}, questions=5, **({cap: 2} if cap else {}))
    said = results.recommendation()["sentence"]
    assert f"the limit was {cap}" in said if cap else "the limit was" not in said


@pytest.mark.parametrize(
    ("cuts", "is_withheld"), [((4, 4), True), ((1, 5), True), ((3, 0), True), ((1, 2), False)]
)
def test_a_study_whose_attempts_are_mostly_cut_off_recommends_nothing(tmp_path, cuts, is_withheld):
    scripts = {"a": {"rate": 1, "cut": cuts[0]}, "b": {"rate": 0, "cut": cuts[1]}}
    results = study(
        tmp_path, scripts, modes="attempts", attempts=5, questions=5, tuning_questions=5
    )
    chosen = results.recommendation()
    assert (chosen["cell"] is None) == is_withheld
    assert f"{20 * cuts[0]}" in chosen["sentence"] and "were cut off" in chosen["sentence"]
    shown = ["Cut off, %", *(f"{20 * cut}.0" for cut in cuts)]
    assert [line[-1] for line in overview(results.outcomes)] == shown


def test_the_map_shows_no_choice_where_attempts_are_mostly_cut_off(tmp_path):
    sizes = {"questions": 3, "tuning_questions": 3, "deadline": [2, 3]}
    draw_map(study(tmp_path, {"a": {"cut": 4}}, **sizes).outcomes, axes := mock.Mock())
    assert [call.args[2] for call in axes.text.call_args_list] == ["mostly cut off"] * 2


@pytest.mark.parametrize("deadline", ["[1,5]", "1, 5", "1.0,5"])
def test_deadlines_that_cannot_be_one_number_are_a_list(deadline):
    cells = read_study("tiny-study", [f"deadline={deadline}"]).cells
    assert {cell.settings.deadline for cell in cells} == {1, 5}


def test_a_folder_beside_the_study_does_not_hide_a_built_in_name(calm, tmp_path):
    for name in "math", "k4v2", "addition":
        (tmp_path / name).mkdir()
    (tmp_path / "s.yaml").write_text("{grader: math, kv: [k4v2], task: addition, models: addition}")
    assert len(calm("study", tmp_path / "s.yaml", "--dry-run")["cells"]) == 1
    [cell] = read_study(str(tmp_path / "s.yaml")).cells
    assert (cell.settings.grader, cell.kv, cell.settings.task) == ("math", "k4v2", "addition")
    assert cell.model == str(tmp_path / "addition")


@pytest.mark.parametrize("is_old", [False, True])
def test_a_files_questions_are_a_sample_unless_the_study_began_without(tmp_path, is_old):
    lines = (json.dumps({"id": n, "question": f"Is it {n}?", "gold": n}) for n in range(100))
    (tmp_path / "task.jsonl").write_text("\n".join(lines))
    if is_old:
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "calm-study.json").write_text('{"format_version": 1, "presets": 2}')
    [cell] = study(tmp_path, {"a": {}}, task="task.jsonl", questions=8, tuning_questions=2).outcomes
    asked = {int(row["question_id"]) for row in rows(cell)}
    assert len(asked) == 8 and (asked == set(range(2, 10))) == is_old


def counting(names):
    def launch(job, cell, *rest):
        names.append(cell.name)
        return scripted.launch(job, cell, *rest)

    return launch


def test_budgets_share_a_run_only_where_it_equals_their_own(tmp_path):
    scripts = {"a": {"weights": 500, "seconds": 0.25}, "b": {"seconds": 0, "per_slot": 0.2}}
    sizes = {"questions": 6, "tuning_questions": 4, "selectors": "majority,learned"}
    budgets, ran = {"memory": [1000, 1050, 800], "deadline": [0.4, 2, 1.1]}, []
    together = study(tmp_path, scripts, launch=counting(ran), **sizes | budgets)
    assert len(ran) < len(together.outcomes) / 1.5
    assert sum("shared_from" in o.record for o in together.outcomes) + len(ran) == 18

    def facts(outcome):
        if not outcome.figures:
            return outcome.record["status"]
        own = "system", "counted_at", "latency"
        attempts = [{k: v for k, v in row.items() if k not in own} for row in rows(outcome)]
        return attempts, round(outcome.tree["seconds"], 6), outcome.record["selector"]

    for budget in together.budgets:
        (folder := tmp_path / budget.name).mkdir()
        limits = {"memory": budget.settings.memory, "deadline": budget.settings.deadline}
        alone = study(folder, scripts, **sizes | limits)
        assert [*map(facts, budget.outcomes)] == [*map(facts, alone.outcomes)], budget.name


def test_each_case_gets_its_own_answer_and_a_place_on_the_map(tmp_path):
    def launch(job, cell, model, *rest):
        return scripted.launch(job, cell, tmp_path / {"exact": "a", "k4v2": "b"}[cell.kv], *rest)

    scripts = {"a": {"rate": 0.95, "weights": 900}, "b": {"rate": 0.2, "weights": 300}}
    cases = {"roomy": None, "tight": {"memory": 600}, "alone": {"kv": "k4v2", "deadline": 3}}
    options = {"models": ["a"], "kv": "exact,k4v2", "cases": cases, "questions": 60}
    results = study(tmp_path, scripts, launch=launch, **options)
    report = write_report(results, as_path(tmp_path / "out"))
    alone, roomy, tight = (budget["recommendation"] for budget in report["budgets"])
    assert roomy["cell"] == "roomy/resources/a/dense/exact/plain"
    assert "Compression lost" in roomy["sentence"] and "ompression" not in alone["sentence"]
    assert "paid, because dense weights and an exact cache cannot keep" in tight["sentence"]
    best = {limits: o.cell.kv for limits, o in best_by_budget(results.outcomes).items()}
    assert best == {(1000, 2): "exact", (600, 2): "k4v2", (1000, 3): "k4v2"}
    assert tight["sentence"] in Path(report["report"]).read_text()
    assert (tmp_path / "out" / "map.png").exists()


@pytest.mark.parametrize(("questions", "tolerance"), [(200, 0.02), (1000, 0)])
def test_the_forecast_difference_gets_its_verdict_four_times_in_five(questions, tolerance):
    gap, rng = forecast.detectable_difference(questions, tolerance), np.random.default_rng(0)
    draws = rng.choice(3, (1000, questions), p=[0.1 + gap / 2, 0.1 - gap / 2, 0.8])
    verdicts = [decide(paired_difference(row == 0, row == 1), tolerance) for row in draws]
    assert verdicts.count("better") / 1000 == pytest.approx(0.8, abs=0.05)


def test_the_forecast_time_is_what_the_cells_then_take(calm, tmp_path):
    sizes = {"questions": 5, "tuning_questions": 5, "modes": "attempts,resources"}
    cells, paces, total = open_study(tmp_path, {"a": {}, "b": {}}, **sizes).study.cells, [], 0
    for cell in cells:
        engine, folder = scripted.Scripted(), as_path(tmp_path / cell.name)
        CellRun(cell, cell.open_task(), engine, folder, None, engine.clock).run(paces.append)
        banked = (row for bank in folder.glob("*.jsonl") for row in stored_rows(bank))
        total += sum({row["question_id"]: row["latency"] for row in banked}.values())
    assert len(paces) == 4
    assert forecast.total_seconds(cells, 7, paces[0]) == pytest.approx(total + 4 * 7)
    assert calm("study", tmp_path / "study.yaml", "--dry-run")["forecast"]["deadline_seconds"] == 40


def test_compression_gets_no_credit_when_the_dense_cell_wins(tmp_path):
    def launch(job, cell, *rest):
        if cell.kv != "exact":
            raise Infeasible("The model cannot take it.")
        return scripted.launch(job, cell, *rest)

    results = study(tmp_path, {"a": {}}, launch=launch, kv="k4v2,exact", questions=5)
    assert "ompression" not in results.recommendation()["sentence"]


def test_a_run_outlasts_a_new_budget_and_a_deleted_one_runs_again(tmp_path):
    ran, sizes = [], {"questions": 3, "tuning_questions": 3, "modes": "attempts"}
    [first] = study(tmp_path, {"a": {}}, **sizes).outcomes
    grown = study(tmp_path, {"a": {}}, launch=counting(ran), deadline=[2, 1], **sizes)
    assert not ran and [o.record["shared_from"] for o in grown.outcomes] == [first.cell.name] * 2
    for outcome in first, grown.outcomes[0]:
        shutil.rmtree(outcome.folder)
    study(tmp_path, {"a": {}}, launch=counting(ran), deadline=[2, 1], **sizes)
    assert ran == [grown.outcomes[0].cell.name]

"""Studies and sweeps that the first two releases stored. The expected names are theirs."""

import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from helpers import hugging_face_folder, reference

from calm_jax._store.migrations.sweeps import with_its_presets
from calm_jax._util.paths import as_path
from calm_jax.study.grid import read_study
from calm_jax.study.run import StudyFolder
from calm_jax.study.settings import Procedure
from calm_jax.sweep.grid import read_cells
from calm_jax.sweep.run import Sweep

FOLDERS = json.loads((reference("release-2") / "study" / "folders.json").read_text())
MANIFESTS = {1: {"format_version": 1}, 2: {"format_version": 1, "presets": 2}}


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    for kind in "study", "sweep":
        shutil.copytree(reference("release-2") / kind, tmp_path, dirs_exist_ok=True)
    for name in "lossless", "prepared":
        shutil.copytree(reference("release-1") / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


def begun_by(release, name, *overrides):
    Path("out").mkdir()
    Path("out/calm-study.json").write_text(json.dumps(MANIFESTS[release]))
    return StudyFolder(read_study(name, overrides), as_path("out"), lambda job, *rest: job(*rest))


def test_a_finished_study_gives_its_report_and_draws_nothing(calm):
    [bank] = Path("study").glob("cells/*/bank.jsonl")
    with mock.patch("calm_jax.study.api.in_new_process") as launch:
        result = calm("study", "study.yaml", "--out", "study")
    launch.assert_not_called()
    assert [cell["bank"] for cell in result["cells"]] == [str(bank)]
    assert result["recommendation"]["sentence"] in Path(result["report"]).read_text()


@pytest.mark.parametrize("column", [{"instruction": "Be brief."}, {"answer": "#REF!"}])
def test_a_study_whose_file_is_now_read_differently_says_so_and_changes_nothing(calm, column):
    first, *others = Path("task.jsonl").read_text().splitlines()
    Path("task.jsonl").write_text("\n".join([json.dumps(json.loads(first) | column), *others]))
    before = sorted(Path("study").rglob("*"))
    assert "'task-0' is now read" in calm.refused("study", "study.yaml", "--out", "study")
    assert sorted(Path("study").rglob("*")) == before


def test_other_settings_on_the_same_questions_make_a_new_cell():
    study = StudyFolder(read_study("study.yaml", ["questions=3"]), as_path("study"), mock.Mock())
    assert [study.record(cell)["status"] for cell in study.study.cells] == ["pending"]


@pytest.mark.parametrize(("release", "command"), [(int(r), c) for r in FOLDERS for c in FOLDERS[r]])
def test_a_study_finds_its_folders(release, command):
    study = begun_by(release, *command.split())
    names = FOLDERS[str(release)][command]
    for name in names:
        Path("out/cells", name).mkdir(parents=True)
    assert [study.folder(cell).name for cell in study.study.cells] == names


@pytest.mark.parametrize("out", ["study", "new"])
def test_a_new_setting_renames_only_the_cells_that_use_it(out):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(Procedure):
        novelty: float = 0.0

    study = StudyFolder(read_study("study.yaml"), as_path(out), mock.Mock())
    [cell] = study.study.cells
    unused, used = (Later(**cell.procedure.changed(), novelty=x) for x in (0.0, 1.0))
    assert study.folder(cell._replace(procedure=unused)) == study.folder(cell)
    assert study.folder(cell._replace(procedure=used)) != study.folder(cell)


@pytest.mark.parametrize(
    ("release", "change", "cause"),
    [
        (1, "chat=true", "the same prompts as a plain one"),
        (1, "models={own: {train: tiny-transformer, questions: 1}}", "preset tiny-transformer"),
        (1, f"models={reference('energy-k2-gqa') / 'calm'}", "a plain draw at T = 1"),
        (2, "models=mistral", "bfloat16 weights in float32"),
    ],
    ids=["chat", "preset", "fallback", "bfloat16"],
)
def test_drawing_more_under_a_deleted_rule_is_refused_with_the_cause(release, change, cause):
    hugging_face_folder("mistral", Path())  # whose weights are bfloat16
    study = begun_by(release, "study.yaml", change, "memory=1GiB", "decoding={temperature: 0.5}")
    study.run()
    [record] = map(study.record, study.study.cells)
    assert record["status"] == "failed" and cause in record["reason"]


def test_a_finished_sweep_trains_and_scores_nothing(calm):
    sizes = "width=8 latent_size=4 window=32 feed_forward=32 batch_size=2 steps=2"
    command = f"sweep tiny-autoencoder {sizes} lr=1e-3,1e-3 eval.max_windows=2"
    [expected] = json.loads(Path("expected.json").read_text())["cells"]
    metrics = Path(expected["path"], "metrics.jsonl").read_text()
    for _ in range(2):  # the second time, from the manifest that the first one wrote
        with mock.patch.object(Sweep, "_score", side_effect=AssertionError):
            [cell] = calm(*command.split(), "--data", "prepared", "--out", "sweep")["cells"]
        assert cell == expected
    assert Path(expected["path"], "metrics.jsonl").read_text() == metrics


@pytest.mark.parametrize(
    ("release", "command", "folders"),
    [
        (1, "tiny-calm lr=1e-3,2e-3 steps=9000", "0eef218b76 cbd37a9239"),
        (1, "tiny-transformer seed=0,1", "839192d775 cc5923d198"),
        (1, "own.yaml seed=0,1", "839192d775 cc5923d198"),
        (1, "k", "97c2b6b3ee de25b0d639"),
        (2, "tiny-calm lr=1e-3,2e-3 steps=9000", "9300185d34 89d5c21dfc"),
        (2, "tiny-calm block_size=1,4", "e8d4a1525e 63ec0b24fc"),  # which took the first's presets
        (2, "tiny-calm block_size=2,8 steps=3000", "549a0393db 0748da3de7"),
        (2, "tiny-head", "925feaaac4 d67a57c37e"),
        (2, "tiny-sizes", "c614985298 6cb280790e"),
        (2, "samples head.samples=2,4", "5ad73384ff fed9af3a67"),
        (2, "day-calm remat=true,false", "f98195da2f cbc7049b9e"),
    ],
)
def test_a_sweep_finds_its_folders(release, command, folders):
    Path("own.yaml").write_text("base: tiny-transformer\nseed: 5")
    name, *overrides = command.split()
    cells = with_its_presets(MANIFESTS[release], lambda f: read_cells(name, overrides, former=f))
    assert [cell.folder for cell in cells[:2]] == [f"run-{digest}" for digest in folders.split()]

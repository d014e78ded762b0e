"""The graded banks that the second release wrote still score."""

import shutil

import pytest
from helpers import reference

import calm_jax
from calm_jax.errors import InputError


@pytest.mark.parametrize("name", ["graded.jsonl", "graded.csv"])
def test_a_graded_bank_scores_the_same_and_is_not_replaced(tmp_path, name):
    path = shutil.copy(reference("release-2") / "graded" / name, tmp_path)
    again = tmp_path / "again.jsonl"
    system = calm_jax.score_banks(path, graded=again).systems["m"]
    assert (system["correct"], system["attempts"], system["truncated"]) == (2, 4, 1)
    assert system["delivered_from_all"] == {"first": 0.5, "majority": 0.75}
    assert system["cost"] == {"tokens": 5}
    assert '"=2+3, so it is 5"' in again.read_text()
    # It has no checksum, so nothing shows that its verdicts were not corrected.
    with pytest.raises(InputError, match="may have been edited"):
        calm_jax.score_banks(again, graded=path)

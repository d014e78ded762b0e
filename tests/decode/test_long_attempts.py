"""Many attempts at a few prompts: what a step reads, and what each slot costs beside its pages."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import random_transformer

from calm_jax import CacheFormat
from calm_jax.cache import size
from calm_jax.decode.batch import Attempt
from calm_jax.decode.loop import LoopRules
from calm_jax.decode.prompts import Ending, Prompts
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.scheduler import Request, Scheduler
from calm_jax.decode.signals import Observed, Observer
from calm_jax.decode.tree import Tree
from calm_jax.kernels.native import library
from calm_jax.kernels.paged_attention import prefixes
from calm_jax.kernels.paged_attention.pages import Sharing
from calm_jax.models.base import cache_shape
from calm_jax.study.engine import _temporaries
from calm_jax.text.tokenizer import Tokenizer

RULES = LoopRules(Sampler(), stops=(0, 1))
WIDTH = 64


def test_reading_prompts_together_draws_the_same_tokens(monkeypatch):
    """In the XLA form, which accelerators' kernels follow in how they share."""
    model, rng = random_transformer(layers=1, scale=0.4).unstacked(), np.random.default_rng(0)
    prompts = [tuple(rng.integers(2, 96, length).tolist()) for length in (100, 128, 110)]
    keys = rng.integers(2**32, size=(12, 2), dtype=np.uint32)
    asked = [Request(prompts[i % 3], key) for i, key in enumerate(keys)]

    def run():
        kv, drawn = CacheFormat.parse("k4v2"), {}
        pool = Scheduler(model, asked, RULES, new_blocks=70, slots=6, kv=kv)
        pool.run(lambda attempt, _: drawn.update({attempt.index: attempt.draws.value.tolist()}))
        return drawn, pool.batch

    apart, batch = run()
    assert batch.room.sharing == Sharing()
    monkeypatch.setattr(size, "_WORTH_SHARING", 1)
    monkeypatch.setattr(library, "runs_on", lambda *_: False)
    with mock.patch.object(prefixes, "attend", wraps=prefixes.attend) as attend:
        together, batch = run()
    assert batch.room.sharing == Sharing(prefixes=3, sequences=4)
    assert attend.called
    assert together == apart


@pytest.mark.parametrize("seed", range(10))
def test_a_stop_string_is_seen_in_the_newest_blocks_and_only_there(seed):
    rng, tokenizer, stop = np.random.default_rng(seed), Tokenizer.train([""], 260), "\nFrageé:"
    observer = Observer(Sampler())
    model = mock.Mock(context=1000, block_size=1)
    with mock.patch("calm_jax.decode.prompts.without_padding_rows"):
        prompts = Prompts(model, tokenizer, [[5]], observer, Ending(900, [stop]), truncate=False)
    before = "x" * 40 + "\nFrage " * int(rng.integers(20))
    [tokens] = tokenizer.encode_sequels([before + stop + "y" * 20])
    attempt, end = Attempt(0, 1, np.zeros(2)), len(before) + len(stop.encode())
    while attempt.drawn < end:
        new = np.array(tokens[attempt.drawn : attempt.drawn + rng.integers(1, 9)])
        attempt.parts.append(Observed(new[:, None], None, None, {}))
        attempt.drawn += len(new)
        if attempt.drawn > 20:
            assert prompts.may_have_stopped(attempt) == (attempt.drawn >= end)


@functools.cache
def temporaries(kv):
    """Of the costliest program, for each slot."""
    model, slots = random_transformer(layers=3, width=WIDTH).unstacked(), 512
    shape = cache_shape(model, CacheFormat.parse(kv))
    tree = Tree(model, RULES, shape, [20], new_blocks=100, slots=slots, forks=True)
    return max(map(_temporaries, tree.batch.programs)) / slots


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="measures XLA:CPU's buffers")
@pytest.mark.parametrize("kv", ["k4v2", "k8v3-tokenwise"])
def test_no_temporary_holds_a_page_for_each_slot(kv):
    """Attention to the window has a result of its own. A page of one layer's keys is 4 KiB."""
    assert temporaries(kv) - temporaries("exact") <= 2 * WIDTH * 4

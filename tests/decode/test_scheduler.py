"""Generation through pages: shared prompts, a full pool, and what the compiled step holds."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import SMOL, needs_hub, python, random_calm, random_transformer, reference, shared
from jax._src import compiler

from calm_jax import CacheFormat, InputError, Tokenizer, generate
from calm_jax.cache.size import CacheCapacity, Prompt, room_for
from calm_jax.core.trees import Flat
from calm_jax.decode import batch, loop
from calm_jax.decode.batch import Batch
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.scheduler import Request, Scheduler
from calm_jax.models.base import branches, cache_shape

RULES = loop.LoopRules(Sampler(), stops=(0, 1))


@functools.cache
def model():
    return random_transformer(layers=1, scale=0.4).unstacked()


def requests(rng, lengths, most):
    prompts = [tuple(rng.integers(2, 96, length).tolist()) for length in lengths]
    tokens = [prompt for prompt in prompts for _ in range(rng.integers(1, most + 1))]
    keys = rng.integers(2**32, size=(len(tokens), 2), dtype=np.uint32)
    return [Request(tokens[i], keys[i]) for i in rng.permutation(len(tokens))]


def run(asked, kv, steps=32, new=70, **options):
    pool, drawn = Scheduler(model(), asked, RULES, new_blocks=new, kv=kv, **options), {}

    def update(attempt, has_ended):
        if has_ended:
            assert attempt.index not in drawn
            drawn[attempt.index] = attempt.draws.value[:, 0].tolist()

    with mock.patch.object(compiler, "compile_or_get_cached", side_effect=AssertionError):
        pool.run(update, steps)
    assert pool.batch.ledger.pages.free_pages == pool.batch.room.pages
    assert pool.batch.ledger.windows.free_pages == pool.batch.room.window_pages
    return [drawn[index] for index in range(len(asked))], pool


@functools.partial(jax.jit, static_argnums=1)
def redraw(model, kv, tokens, start, key):
    """Each next token, from one pass over the whole sequence and without pages."""
    hidden, _ = model.extend(branches(model, kv), tokens[None])
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(70))
    states = hidden[0, start - 1 + np.arange(70)]
    return jax.vmap(lambda *both: RULES.sampler(model, *both).value[0])(states, keys)


@pytest.mark.parametrize("name", ["exact", "k4v2", "k3v2-tokenwise"])
def test_every_attempt_is_its_unshared_twin_however_full_the_pool(name):
    kv, rng, restarts = CacheFormat.parse(name), np.random.default_rng(0), 0
    room = (
        CacheCapacity(4, 6, 3, window_pages=8, ring=2) if name == "k4v2" else CacheCapacity(4, 8, 5)
    )
    budget = cache_shape(model(), kv).nbytes(room)
    for steps in [32, 5, 1] * 4:
        # Below a window and a page, a prompt's own attention reads no page in either way.
        asked = requests(rng, [63, *rng.choice([1, 31, 32, 33, 50, 62], 5)], most=6)
        drawn, pool = run(asked, kv, steps, slots=4, budget=budget)
        assert pool.batch.cache_bytes == budget
        restarts += pool.restarts
        for (prompt, key), tokens in zip(asked, drawn, strict=True):
            whole = np.pad([*prompt, *tokens], (0, 160 - len(prompt) - len(tokens)))
            twin = redraw(model(), kv, whole, len(prompt), jax.random.wrap_key_data(key))
            assert tokens == twin[: len(tokens)].tolist()
            assert len(tokens) == 70 or tokens[-1] in RULES.stops
        assert len(set(map(len, drawn))) > 3
    assert restarts > 4


@pytest.mark.parametrize(("name", "lengths"), [("k4v2", [5, 40]), ("k2v2-r96", [97, 100, 120])])
def test_attempts_share_the_exact_end_of_their_prompt(name, lengths):
    kv, rng = CacheFormat.parse(name), np.random.default_rng(2)
    asked = [request for _ in range(3) for request in requests(rng, lengths, 1)]
    asked = [Request(asked[i % len(lengths)].tokens, key) for i, (_, key) in enumerate(asked)]
    drawn, pool = run(asked, kv, new=20, slots=4)
    assert pool.batch.cache_bytes <= run(asked, CacheFormat(), new=20, slots=4)[1].batch.cache_bytes
    for (prompt, key), tokens in zip(asked, drawn, strict=True):
        whole = np.pad([*prompt, *tokens], (0, 192 - len(prompt) - len(tokens)))
        twin = redraw(model(), kv, whole, len(prompt), jax.random.wrap_key_data(key))
        assert tokens == twin[: len(tokens)].tolist()


def test_each_head_is_read_with_its_own_bits():
    kv, rng = CacheFormat((((2, 4), (8, 3)),), "tokenwise"), np.random.default_rng(3)
    asked = requests(rng, [20, 40], 2)
    drawn, _ = run(asked, kv, new=20, slots=4)
    for (prompt, key), tokens in zip(asked, drawn, strict=True):
        whole = np.pad([*prompt, *tokens], (0, 128 - len(prompt) - len(tokens)))
        twin = redraw(model(), kv, whole, len(prompt), jax.random.wrap_key_data(key))
        assert tokens == twin[: len(tokens)].tolist()

    @jax.jit
    def attend(cache, q, k, v):
        return jax.numpy.split(cache.append(k, v).attend(q), 2, axis=2)

    qkv = [rng.normal(size=(1, 40, heads, 32)).astype(np.float32) for heads in (4, 2, 2)]
    for head, mixed in enumerate(attend(branches(model(), kv)[0], *qkv)):
        [alike, *_] = branches(model(), CacheFormat((kv.bits[0][head],), "tokenwise"))
        np.testing.assert_allclose(mixed, attend(alike, *qkv)[head], atol=1e-5)


def test_a_quantized_cache_is_never_larger_than_the_exact_one():
    rng, exact = np.random.default_rng(0), cache_shape(model(), CacheFormat())
    shapes = [cache_shape(model(), CacheFormat.parse(n)) for n in ("k8v8", "k4v4", "k8v8-r128")]
    for _ in range(3000):
        lengths = rng.integers(1, rng.choice([40, 130, 400]), rng.integers(1, 5))
        prompts = [Prompt(int(length), int(rng.integers(1, 9))) for length in lengths]
        work = prompts, int(rng.integers(rng.choice([34, 200]))), int(rng.integers(1, 17))
        for shape in shapes:
            assert shape.nbytes(room_for(*work, shape.ring)) <= exact.nbytes(room_for(*work)), work


def test_long_prompts_share_pages_and_are_read_once(monkeypatch):
    kv, rng = CacheFormat.parse("k4v2"), np.random.default_rng(1)
    asked, reads, read = requests(rng, [127, 97, 128], most=7), [], Batch.read_prompt

    def count(self, tokens, length):
        reads.append(length)
        return read(self, tokens, length)

    monkeypatch.setattr(Batch, "read_prompt", count)
    together, pool = run(asked, kv, slots=4)
    assert sorted(reads) == [97, 127, 128]
    assert not pool.restarts
    assert pool.batch.room.pages < 4 * pool.batch.room.width
    least = cache_shape(model(), kv).nbytes(CacheCapacity(1, 5, 5, window_pages=2, ring=2))
    assert run(asked, kv, slots=4, budget=least)[0] == together
    with pytest.raises(InputError, match=f"needs a cache of {least:,} bytes"):
        run(asked, kv, slots=4, budget=least - 1)


@pytest.mark.parametrize(
    ("name", "dtype"), [("exact", "bfloat16"), ("k4v2", "float32"), ("k4v2-tokenwise", "float32")]
)
def test_the_step_updates_the_pool_in_place_with_no_expanded_copy(name, dtype):
    typed = random_transformer(layers=1, dtype=dtype).unstacked()

    def memory(pages):
        shape = cache_shape(typed, CacheFormat.parse(name))
        room = CacheCapacity(2, pages, pages // 2, pages * bool(shape.ring), shape.ring)
        state = jax.eval_shape(lambda: loop.empty_state(typed, shape=shape, room=room))
        counts = np.zeros((3, 2), np.int32)
        slots = loop.Slots(np.zeros((2, room.width), np.int32), *counts, np.zeros((2, 2), "u4"))
        slots = slots._replace(rings=np.zeros((2, room.ring), np.int32) if room.ring else None)
        step = batch._decode.lower(Flat.of(typed), state, slots, 1, False, rules=RULES).compile()
        memory = step.memory_analysis()
        assert memory.alias_size_in_bytes >= pages * shape.page_bytes
        return memory.temp_size_in_bytes

    # Only copies of the table, a word for each page, may grow.
    assert memory(8192) - memory(128) <= 4 * 4 * 8192


def test_a_pool_of_bfloat16_gives_the_tokens_of_a_plain_cache():
    typed, tokenizer = random_transformer(1, dtype="bfloat16").unstacked(), Tokenizer.open(folder())
    prompt = " ".join(f"w{n}" for n in range(30))
    [output] = generate(typed, tokenizer, prompt, max_new_tokens=6, temperature=0).outputs
    tokens = np.array([tokenizer.encode(prompt) + output.tokens])
    logits = jax.jit(lambda: typed.logits(typed(tokens)))()[0, 29:-1]
    chosen = logits[np.arange(len(logits)), np.array(output.tokens)]
    np.testing.assert_allclose(chosen, logits.max(-1), atol=0.1)  # the two round differently


def test_calm_generates_from_a_quantized_cache():
    calm, tokenizer = random_calm(block_size=2, positions=400), Tokenizer.open(folder())
    exact, small = (
        generate(calm, tokenizer, ["w5 w6"] * 2, max_new_tokens=250, kv=kv).outputs
        for kv in ("exact", "k2v2")
    )
    for ours, theirs in zip(small, exact, strict=True):
        assert ours.tokens[:126] == theirs.tokens[:126]  # 64 blocks, the first to read a page
    assert small != exact


def folder():
    return reference("energy-k2-gqa") / "calm"


_ON_A_MESH = """
import sys; sys.path.insert(0, sys.argv[1])
import jax, numpy as np, test_scheduler as t
from calm_jax import CacheFormat
from calm_jax.core.mesh import make_mesh
from calm_jax.core.sharding import shardings
asked, kv = t.requests(np.random.default_rng(0), [70, 90], 4), CacheFormat.parse("k4v2")
alone, _ = t.run(asked, kv, slots=2)
with jax.set_mesh(mesh := make_mesh("data=2,tensor=2")):
    placed = jax.device_put(t.model(), shardings(mesh, t.model()))
    t.model = lambda: placed
    split, pool = t.run(asked, kv, slots=2)
keys = pool.batch.arrays[0].pools[0][0]
print(split == alone, *(x.size // x.addressable_data(0).size for x in jax.tree.leaves(keys)))
"""


def test_the_cache_is_split_over_heads(request):
    printed = python("-c", _ON_A_MESH, request.path.parent, devices=4)
    assert printed.split() == ["True", "2", "2", "2"]  # the parts of codes, headers and windows


@needs_hub
def test_smollm2_keeps_its_perplexity_in_a_third_of_the_bytes(calm):
    options = "--metric", "perplexity", "--window", 512, "--max-windows", 2, "--dtype", "float32"
    k4v2, k2v4 = (
        calm("eval", SMOL, "--data", shared("data/wikitext"), *options, "--kv", kv)["perplexity"]
        for kv in ("k4v2", "k2v4")
    )
    assert 20.43 < k4v2 < min(1.04 * 20.43, k2v4)
    planned = calm("plan", SMOL, "--kv", "k4v2", "--prompt-length", 2000, "--length", 2001)
    assert planned["cache_bytes"] <= 0.34 * 2000 * 30 * 2 * 3 * 64 * 2

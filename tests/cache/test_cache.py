"""Codecs, pages and formats, without a model."""

import json

import jax
import jax.numpy as jnp
import kv_by_hand
import numpy as np
import pytest
from helpers import relative_error

from calm_jax import CacheFormat, InputError, PagedCache
from calm_jax.cache import Branches
from calm_jax.cache.allocator import OutOfPages, PageAllocator
from calm_jax.cache.size import parse_bytes
from calm_jax.kernels.paged_attention.pages import Codec, Pages, round_trip


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("by_channel", "size", "group"), [(True, 48, 32), (False, 80, 20)])
def test_codec_on_groups_of_every_scale(bits, by_channel, size, group):
    rng = np.random.default_rng(bits)
    count = 4 * 32 * size // group
    spread, centre = 10.0 ** rng.uniform(-8, 8, (2, count, 1))
    groups = np.float32(rng.normal(size=(count, group)) * spread + rng.normal() * centre)
    groups[:4] = np.float32([[0], [np.pi], [-1e-30], [3e38]])
    x = groups.reshape(4, 1, size, 32).transpose(0, 3, 1, 2) if by_channel else groups
    x, codec = x.reshape(4, 32, 1, size), Codec(bits, by_channel)

    back = np.array(round_trip(x, codec))
    back = (back.transpose(0, 2, 3, 1) if by_channel else back).reshape(groups.shape)
    np.testing.assert_array_equal(back[:4], groups[:4])
    low, extent = np.abs(groups.min(1, keepdims=True)), np.ptp(groups, 1, keepdims=True)
    assert (np.abs(back - groups) <= 1.01 * extent / (2**bits - 1) / 2 + 2**-9 * low).all()
    pages = jax.eval_shape(lambda: Pages.encode(x, codec))
    assert sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(pages)) == (
        x.size * bits // 8 + 4 * count
    )


@pytest.mark.parametrize("kv", ["exact", "k4v2", "k2v3-r64", "k3v4-tokenwise"])
def test_appending_after_any_prompt_reads_as_described_and_as_evaluation_does(kv):
    """The prompts end before, at and after a page, the window, and the window and a page."""
    rng, steps = np.random.default_rng(0), 70
    prompts = np.array([0, 1, 31, 32, 33, 63, 64, 65, 95, 96, 97])
    k, v = rng.normal(size=(2, 97 + steps, 2, 8)).astype(np.float32)
    q = rng.normal(size=(97 + steps, 4, 8)).astype(np.float32)

    @jax.jit
    def run(q, k, v):
        is_padding = (jnp.arange(97) >= prompts[:, None])[..., None, None]
        padded = (jnp.where(is_padding, 1e30, x[:97]) for x in (k, v))
        cache = PagedCache.from_dense(*padded, prompts, kv=kv, capacity=len(k))

        def step(cache, _):
            at = cache.lengths[:, None]
            cache = cache.append(k[at], v[at])
            return cache, cache.attend(q[at])[:, 0]

        [format] = CacheFormat.parse(kv).layers(1)
        at_once = Branches(format).append(k[None], v[None]).attend(q[None])[0]
        return jax.lax.scan(step, cache, length=steps)[1], at_once

    stepwise, at_once = run(q, k, v)
    by_hand = [kv_by_hand.attention_by_hand(x, k[: n + 1], v[: n + 1], kv) for n, x in enumerate(q)]
    np.testing.assert_allclose(at_once, by_hand, atol=2e-5)
    expected = np.array(by_hand)[np.arange(steps)[:, None] + prompts]
    np.testing.assert_allclose(stepwise, expected, atol=2e-5)
    exact = kv_by_hand.attention_by_hand(q[-1], k, v)
    assert (relative_error(at_once[-1], exact) > 0.01) == (kv != "exact")


@pytest.mark.parametrize("seed", range(5))
def test_random_appends_forks_and_frees_keep_every_sequence_its_own(seed):
    rng, size = np.random.default_rng(seed), 24
    allocator, memory, contents = PageAllocator(size), np.zeros((size, 32), int), {}
    refusals = copies = 0
    for new in range(600):
        action = rng.choice(["append", "fork", "free"], p=[0.5, 0.22, 0.28])
        owner = rng.choice([*contents, new])
        if action == "append":
            old = contents.get(owner, [])
            grown = old + rng.integers(1, 2**30, rng.integers(1, 90)).tolist()
            try:
                copy = allocator.reserve(owner, len(old), len(grown))
            except OutOfPages:
                refusals += 1
            else:
                if copy:
                    memory[copy.target], copies = memory[copy.source], copies + 1
                at, contents[owner] = np.arange(len(old), len(grown)), grown
                memory[np.array(allocator.tables[owner])[at // 32], at % 32] = grown[len(old) :]
        elif owner in contents and action == "fork":
            allocator.fork(owner, new, len(contents[owner]))
            contents[new] = contents[owner]
        elif owner in contents:
            allocator.free(owner)
            del contents[owner]

        assert allocator.tables.keys() == contents.keys()
        for owner, table in allocator.tables.items():
            assert memory[table].ravel()[: len(contents[owner])].tolist() == contents[owner]
            assert len(table) == -(-len(contents[owner]) // 32)
        assert allocator.free_pages == size - len(set().union(*allocator.tables.values()))
    assert refusals
    assert copies
    for owner in contents:
        allocator.free(owner)
    assert allocator.free_pages == size


def test_a_format_is_read_from_a_name_or_a_file(tmp_path):
    assert CacheFormat.parse(" K4V2 ") == CacheFormat(((4, 2),), "kivi", 32)
    assert CacheFormat.parse("k3v8-tokenwise") == CacheFormat(((3, 8),), "tokenwise")
    format = CacheFormat(((8, 2), (3, 4)), window=64)
    format.save(tmp_path / "new" / "bits.json")
    assert CacheFormat.parse(tmp_path / "new" / "bits.json") == format
    with pytest.raises(InputError, match="2 layers, and the model has 3"):
        format.layers(3)
    (by_head := CacheFormat((((8, 2), (3, 4)),))).save(tmp_path / "heads.json")
    assert CacheFormat.parse(tmp_path / "heads.json") == by_head
    with pytest.raises(InputError, match="2 KV heads, and the model has 3"):
        by_head.layers(2, 3)


@pytest.mark.parametrize(
    ("kv", "message"),
    [
        ("k5v2", "not 5"),
        ("k4v2-r40", "multiple of 32"),
        ("int4", "neither a file nor a format"),
        ({"format_version": 2, "bits": [[4, 2]]}, "version"),
        ({"format_version": 1}, "has no bits"),
        ({"format_version": 1, "bits": [4, 2]}, "list of pairs"),
        ({"format_version": 1, "bits": [[4, 2], [[4, 2], [2, 2]]]}, "all need them"),
        ({"format_version": 1, "bits": [[[4, 2], 3]]}, "list of pairs"),
        ({"format_version": 1, "bits": [[4, 2.0]]}, "not 2.0"),
        ({"format_version": 1, "bits": [[4, 2]], "windows": 64}, "'windows'"),
        ({"format_version": 1, "bits": [[4, 2]], "layout": ["kivi"]}, "layout is"),
    ],
)
def test_a_bad_format_is_named(tmp_path, kv, message):
    if isinstance(kv, dict):
        (tmp_path / "bits.json").write_text(json.dumps(kv))
        kv = tmp_path / "bits.json"
    with pytest.raises(InputError, match=message):
        CacheFormat.parse(kv)


def test_sizes():
    sizes = "2GiB", "1.5 gb", "500M", "4096", 7
    assert [parse_bytes(size) for size in sizes] == [2**31, 1_500_000_000, 500_000_000, 4096, 7]
    for size in "-1", "2 GiBs", "1,5GB", "":
        with pytest.raises(InputError, match="such as 2GiB"):
            parse_bytes(size)

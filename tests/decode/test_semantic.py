import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import hugging_face_folder, random_calm
from scipy import special, stats
from scipy.spatial import distance

from calm_jax import InputError, load
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.semantic import Neighbours, find_neighbours, scattered

EMBEDDINGS = np.random.default_rng(0).normal(size=(12, 3))
EMBEDDINGS[7] = EMBEDDINGS[2]
LOGITS = np.array([0.9, 1.0, 0.8, 0.3, 0.5, -0.4, 0.0, 0.7, -1.0, -0.2, 0.2, -0.6])


@dataclasses.dataclass
class Fixed:
    neighbours: Neighbours
    block_size: int = 1

    def logits(self, hidden):
        return hidden


def law(logits, embeddings, content, temperature, semantic, top_k=20, top_p=1.0):
    """The formula in loops, and whether it gives way to the ordinary sampler."""
    p = special.softmax(logits / (temperature or 1))
    candidates = np.argsort(-p)[:top_k]
    before = np.cumsum(p[candidates]) - p[candidates]
    candidates = candidates[before < top_p * p[candidates].sum()]
    ordinary, scores = not set(candidates) <= set(content), np.zeros(len(p))
    for c in candidates:
        cosines = {n: 1 - distance.cosine(embeddings[c], embeddings[n]) for n in content if n != c}
        nearest = sorted(cosines, key=cosines.get, reverse=True)[: semantic - 1]
        scores[c] = p[c] + (0 if ordinary else sum(max(cosines[n], 0) * p[n] for n in nearest))
    return (scores / scores.sum() if temperature else 1.0 * (scores == scores.max())), ordinary


@pytest.mark.parametrize(
    ("options", "special_token", "falls_back"),
    [
        ({"temperature": 0.7, "semantic": 4, "top_k": 6}, 10, False),
        ({"temperature": 1.5, "semantic": 50, "top_p": 0.6}, 10, False),
        ({"temperature": 0, "semantic": 5, "top_k": 4}, 10, False),
        ({"temperature": 0.7, "semantic": 4, "top_k": 6}, 3, True),
    ],
)
def test_draws_have_the_exact_law(options, special_token, falls_back):
    content = [token for token in range(12) if token != special_token]
    expected, ordinary = law(LOGITS, EMBEDDINGS, content, **options)
    model = Fixed(find_neighbours(EMBEDDINGS, np.isin(range(12), content), options["semantic"]))
    keys = jax.random.split(jax.random.key(0), 40_000)
    drawn = jax.jit(jax.vmap(lambda key: Sampler(**options)(model, jnp.array(LOGITS), key)))(keys)
    counts, possible = np.bincount(drawn.value[:, 0], minlength=12), expected > 0
    assert ordinary == falls_back and np.all(drawn.fell_back == falls_back)
    assert not counts[~possible].any()
    if options["temperature"]:
        assert stats.chisquare(counts[possible], 40_000 * expected[possible]).pvalue > 1e-3
    # The case tells the two samplers apart, unless it falls back.
    plain, _ = law(LOGITS, EMBEDDINGS, content, **options | {"semantic": 1})
    assert (np.abs(plain - expected).max() > 0.02) != falls_back


def test_generate_follows_the_models_own_embeddings(calm, tmp_path):
    folder = hugging_face_folder("llama3", tmp_path)
    loaded, options = load(folder), {"temperature": 0, "semantic": 6, "top_k": 5}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    [output] = calm("generate", folder, "--prompt", "w5 w6", "--max-new-tokens", 12, *flags)[
        "outputs"
    ]
    prompt = loaded.tokenizer.encode("w5 w6")
    logits = jax.jit(lambda m, x: m.logits(m(x)))(
        loaded.model, np.array([prompt + output["tokens"]])
    )
    logits = np.array(logits[0, len(prompt) - 1 : -1], float)
    embeddings = np.array(loaded.model.embedding.weight.materialize())
    content = [i for i in range(len(embeddings)) if loaded.tokenizer.decode([i]).startswith("w")]
    laws, ordinary = zip(*(law(x, embeddings, content, **options) for x in logits), strict=True)
    assert output["tokens"] == np.argmax(laws, 1).tolist() != logits.argmax(1).tolist()
    assert output["fallbacks"] == sum(ordinary)
    Sampler(**options).equip(loaded.model, loaded.tokenizer)
    assert not hasattr(loaded.model, "neighbours")


def test_calm_and_bad_counts_are_refused():
    with pytest.raises(InputError, match="`semantic` need logits"):
        Sampler(semantic=4).check(random_calm())
    with pytest.raises(InputError, match="1 to 256 neighbours"):
        Sampler(semantic=0)


def test_the_control_keeps_the_weights_and_scatters_them_over_other_content_tokens(calm, tmp_path):
    is_content = np.arange(500) % 5 > 0
    nearest = find_neighbours(np.random.default_rng(0).normal(size=(500, 8)), is_content, 30)
    control = scattered(nearest)
    own, others = np.split(np.asarray(control.ids), [1], 1)
    np.testing.assert_array_equal(control.weights, nearest.weights)
    assert (own[:, 0] == np.arange(500)).all() and (others != own).all()
    counts = np.bincount(others.ravel(), minlength=500)
    assert not counts[~is_content].any() and stats.chisquare(counts[is_content]).pvalue > 1e-3
    assert (others[..., None] == np.asarray(nearest.ids)[:, None]).any(-1).mean() < 0.1

    command = "generate", hugging_face_folder("llama3", tmp_path), "--prompt", "w5 w6"
    options = "--temperature", 0, "--semantic", 6, "--top-k", 5, "--max-new-tokens", 12
    drawn = [calm(*command, *options, *more)["outputs"] for more in ([], ["--random-neighbours"])]
    assert drawn[0][0]["tokens"] != drawn[1][0]["tokens"]
    assert "Give both" in calm.refused(*command, "--random-neighbours")

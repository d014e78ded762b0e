"""From prompts as text to continuations as text."""

import collections
import dataclasses
import hashlib
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from calm_jax.decode import loop
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.temperature import Sample
from calm_jax.decode.transcript import Output, Transcript
from calm_jax.errors import InputError
from calm_jax.models import Autoencoder, LanguageModel
from calm_jax.text.tokenizer import Tokenizer

_BLOCKS_PER_UPDATE = 4  # while streaming, or looking for stop strings

_prefill = jax.jit(loop.prefill, static_argnames=("new_blocks", "rules"))
_decode = jax.jit(loop.decode, static_argnames="rules", donate_argnames="state")


@dataclasses.dataclass(frozen=True)
class Generation:
    outputs: list[Output]
    tokens_per_second: float  # new tokens over prefill and decode time, without compiling
    cache_bytes: int


def generate(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: str | Sequence[str],
    *,
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    candidates: int | None = None,
    exact: bool = False,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop: str | Sequence[str] = (),
    chat: bool = False,
    truncate: bool = False,
    seed: int = 0,
    batch_size: int = 16,
    on_text: Callable[[int, str], None] | None = None,
) -> Generation:
    """Continues each prompt until EOS, a `stop` string or `max_new_tokens`.

    A prompt's random draws depend on `seed`, its tokens, and how often it came before in
    `prompts`, so repeats are independent attempts and other prompts change nothing.

    Args:
        temperature: From 0, the likeliest, to 1. A token model also takes more than 1.
        candidates: CALM's draws for each block below temperature 1: 200 by default, or at most
            4,096 if `exact`.
        exact: Whether CALM uses `sample_exact` and not `sample_batch`. Logits need neither.
        top_k: A token model draws among this many likeliest tokens.
        top_p: And then among the fewest that hold this share of the probability.
        chat: Whether each prompt is a user's message, for the tokenizer's chat template.
        truncate: Whether a prompt that is too long loses its start instead of being refused.
        on_text: Called with a prompt's index and its next piece of text, in whole characters, as
            soon as it is drawn. The pieces of one prompt all come before those of the next.
    """
    if isinstance(model, Autoencoder):
        raise InputError("This model is an autoencoder, which continues nothing.")
    sampler = Sampler(
        temperature=temperature, candidates=candidates, exact=exact, top_k=top_k, top_p=top_p
    )
    sampler.check(model)
    prompts, stop = ([x] if isinstance(x, str) else x for x in (prompts, stop))
    if not prompts or max_new_tokens < 1 or batch_size < 1:
        raise InputError("Give at least one prompt; max_new_tokens and batch_size start at 1.")
    if "" in stop:
        raise InputError("A stop string cannot be empty.")
    encoded = [(tokenizer.encode_chat if chat else tokenizer.encode)(p) for p in prompts]
    rows = [_fit(model, tokenizer, ids, max_new_tokens, truncate) for ids in encoded]
    keys, rules = _keys(seed, encoded), loop.Rules(sampler, tokenizer.stops)
    transcript = Transcript(tokenizer, encoded, max_new_tokens, stop, on_text)
    new_blocks = -(-max_new_tokens // model.block_size)
    stride = _BLOCKS_PER_UPDATE if on_text or stop else new_blocks
    seconds, cache_bytes = 0.0, 0
    for first in range(0, len(rows), batch_size):
        indices = range(first, min(first + batch_size, len(rows)))
        batch = _batch([rows[i] for i in indices], keys[first : indices.stop], model.block_size)
        prefill = _prefill.lower(model, batch, new_blocks=new_blocks, rules=rules).compile()
        start = time.perf_counter()
        state = jax.block_until_ready(prefill(model, batch))
        seconds += time.perf_counter() - start
        stopped = np.zeros(len(indices), bool)
        state = _decode(model, state, 0, stopped, rules=rules)  # only compiles, off the clock
        cache_bytes = max(cache_bytes, sum(cache.nbytes for cache in state.caches))
        drawn = 1
        while not stopped.all():
            start = time.perf_counter()
            state = _decode(model, state, min(drawn + stride, new_blocks), stopped, rules=rules)
            drawn, samples = int(state.drawn), [np.array(part) for part in state.samples]
            seconds += time.perf_counter() - start
            for row, index in enumerate(indices):
                transcript.update(index, Sample._make(part[row, :drawn] for part in samples))
            stopped = np.array([index in transcript.outputs for index in indices])
    outputs = [transcript.outputs[index] for index in range(len(rows))]
    return Generation(outputs, sum(len(o.tokens) for o in outputs) / seconds, cache_bytes)


def _fit(
    model: LanguageModel, tokenizer: Tokenizer, ids: list[int], new_tokens: int, truncate: bool
) -> list[int]:
    """The prompt as whole blocks, filled up on the left, with room for the new tokens."""
    size, ids = model.block_size, ids or [tokenizer.eos]
    room = (model.context - new_tokens) // size * size
    if len(ids) > room:
        can_fit = room > len(tokenizer.prefix)
        if not (truncate and can_fit):
            raise InputError(
                f"A prompt of {len(ids)} tokens and {new_tokens} new ones exceed the model's "
                f"context of {model.context}, in blocks of {size}. Lower --max-new-tokens"
                + (", or drop the prompt's start with --truncate." if can_fit else ".")
            )
        ids = tokenizer.prefix + ids[len(tokenizer.prefix) - room :]
    return [tokenizer.filler(model.packing)] * (-len(ids) % size) + ids


def _batch(rows: list[list[int]], keys: jax.Array, block_size: int) -> loop.Prompts:
    lengths = np.array([len(row) for row in rows], np.int32)
    tokens = np.array([row + [0] * (lengths.max() - len(row)) for row in rows], np.int32)
    return loop.Prompts(tokens, lengths // block_size, keys)  # type: ignore[arg-type]


def _keys(seed: int, prompts: list[list[int]]) -> jax.Array:
    repeats: collections.Counter[str] = collections.Counter()
    digests = []
    for prompt in map(str, prompts):
        digests.append(hashlib.sha256(f"{seed} {repeats[prompt]} {prompt}".encode()).digest()[:8])
        repeats[prompt] += 1
    words = np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")

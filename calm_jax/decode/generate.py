"""From prompts as text to continuations as text."""

import collections
import dataclasses
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from calm_jax.decode import loop
from calm_jax.errors import InputError
from calm_jax.models import Autoencoder, LanguageModel
from calm_jax.text.tokenizer import Tokenizer

_CANDIDATES = 64  # draws for a block that the prompt leaves unfinished
_BLOCKS_PER_UPDATE = 4  # while streaming

_prefill = jax.jit(loop.prefill, static_argnames=("new_blocks", "candidates", "eos"))
_decode = jax.jit(loop.decode, static_argnames="eos", donate_argnames="state")


@dataclasses.dataclass(frozen=True)
class Output:
    """What follows one prompt. `tokens` includes a final EOS, and `text` no special token."""

    text: str
    tokens: list[int]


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
    seed: int = 0,
    batch_size: int = 16,
    on_text: Callable[[int, str], None] | None = None,
) -> Generation:
    """Continues each prompt at temperature 1, until EOS or `max_new_tokens`.

    A prompt's random draws depend on `seed`, its tokens, and how often it came before in
    `prompts`, so repeats are independent attempts and other prompts change nothing.

    Args:
        on_text: Called with a prompt's index and its next piece of text, in whole characters, as
            soon as it is drawn. The pieces of one prompt all come before those of the next.
    """
    if isinstance(model, Autoencoder):
        raise InputError(
            "This model is an autoencoder, which continues nothing. Give a CALM model."
        )
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if not prompts or max_new_tokens < 1 or batch_size < 1:
        raise InputError("Give at least one prompt; max_new_tokens and batch_size start at 1.")
    encoded = [tokenizer.encode(prompt) or [tokenizer.eos] for prompt in prompts]
    rows = [_align(model, tokenizer, ids) for ids in encoded]
    if (longest := max(map(len, rows))) + max_new_tokens > model.context:
        raise InputError(
            f"A prompt of {longest} tokens and {max_new_tokens} new ones exceed the model's "
            f"context of {model.context}. Shorten the prompt, or lower --max-new-tokens."
        )
    keys = _keys(seed, encoded)
    transcript = _Transcript(tokenizer, encoded, max_new_tokens, on_text)
    seconds, cache_bytes = 0.0, 0
    for first in range(0, len(rows), batch_size):
        batch = slice(first, first + batch_size)
        steps = _run(model, rows[batch], keys[batch], max_new_tokens, tokenizer.eos, bool(on_text))
        for tokens, elapsed, nbytes in steps:
            seconds, cache_bytes = seconds + elapsed, max(cache_bytes, nbytes)
            transcript.update(first, tokens)
    outputs = transcript.outputs
    return Generation(outputs, sum(len(o.tokens) for o in outputs) / seconds, cache_bytes)


def _align(model: LanguageModel, tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Pads on the left to whole blocks, if the model trained on that or has no block to go on."""
    missing = -len(ids) % model.block_size
    if model.packing == "documents":
        return [tokenizer.pad] * missing + ids
    filler = tokenizer.prefix or [tokenizer.eos]
    return filler * missing + ids if len(ids) < model.block_size else ids


def _keys(seed: int, prompts: list[list[int]]) -> jax.Array:
    repeats: collections.Counter[str] = collections.Counter()
    digests = []
    for prompt in map(str, prompts):
        digests.append(hashlib.sha256(f"{seed} {repeats[prompt]} {prompt}".encode()).digest()[:8])
        repeats[prompt] += 1
    words = np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def _run(
    model: LanguageModel, rows: list[list[int]], keys: jax.Array, limit: int, eos: int, stream: bool
) -> Iterator[tuple[list[np.ndarray], float, int]]:
    """Yields each row's new tokens so far, the seconds that took, and the cache's bytes."""
    size = model.block_size
    blocks, leftover = np.divmod(np.array([len(row) for row in rows], np.int32), size)
    whole = np.zeros((len(rows), blocks.max() * size), np.int32)
    unfinished = np.full((len(rows), size), -1, np.int32)
    for i, row in enumerate(rows):
        whole[i, : blocks[i] * size], unfinished[i, : leftover[i]] = np.split(
            row, [blocks[i] * size]
        )
    prompts = loop.Prompts(whole, blocks, unfinished, keys)  # type: ignore[arg-type]
    new_blocks = -(-(int(leftover.max()) + limit) // size)

    candidates = _CANDIDATES if leftover.any() else 0
    lowered = _prefill.lower(model, prompts, new_blocks=new_blocks, candidates=candidates, eos=eos)
    prefill = lowered.compile()
    start = time.perf_counter()
    state = jax.block_until_ready(prefill(model, prompts))
    elapsed = time.perf_counter() - start
    state = _decode(model, state, 0, eos=eos)  # draws nothing, and compiles off the clock
    nbytes = sum(cache.nbytes for cache in state.caches)

    count = 1
    while True:
        start = time.perf_counter()
        until = min(count + _BLOCKS_PER_UPDATE, new_blocks) if stream else new_blocks
        state = _decode(model, state, until, eos=eos)
        count, ended = int(state.drawn), bool(np.all(np.array(state.ended)))
        drawn = np.array(state.blocks)[:, :count].reshape(len(rows), -1)
        elapsed += time.perf_counter() - start
        yield [tokens[skip:] for tokens, skip in zip(drawn, leftover, strict=True)], elapsed, nbytes
        if ended or count == new_blocks:
            return
        elapsed = 0.0


class _Transcript:
    """Turns the tokens drawn so far into outputs, one prompt after another."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompts: list[list[int]],
        limit: int,
        on_text: Callable[[int, str], None] | None,
    ) -> None:
        self._tokenizer, self._prompts, self._limit = tokenizer, prompts, limit
        self._on_text = on_text
        self._shown = 0
        self.outputs: list[Output] = []

    def update(self, first: int, rows: list[np.ndarray]) -> None:
        for row in rows[len(self.outputs) - first :]:
            index, tokens, eos = len(self.outputs), row[: self._limit].tolist(), self._tokenizer.eos
            finished = eos in tokens or len(tokens) == self._limit
            tokens = tokens[: tokens.index(eos) + 1] if eos in tokens else tokens
            text = self._continuation(self._prompts[index], tokens)
            # A replacement character at the end may be the first bytes of a whole one.
            text = text if finished else text.rstrip("\ufffd")
            if self._on_text and len(text) > self._shown:
                self._on_text(index, text[self._shown :])
            self._shown = 0 if finished else max(self._shown, len(text))
            if not finished:
                return
            self.outputs.append(Output(text, tokens))

    def _continuation(self, prompt: list[int], tokens: list[int]) -> str:
        """Decoded after the prompt, since some tokenizers drop the space that starts a text."""
        before, after = self._tokenizer.decode(prompt), self._tokenizer.decode(prompt + tokens)
        return after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071 (not paths)

"""From prompts as text to continuations as text."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from calm_jax._util.paths import PathLike, several
from calm_jax.cache import CacheFormat
from calm_jax.cache.size import parse_bytes
from calm_jax.decode import loop
from calm_jax.decode.batch import Attempt
from calm_jax.decode.prompts import Prompts
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.scheduler import Request, Scheduler
from calm_jax.decode.transcript import Output
from calm_jax.errors import InputError
from calm_jax.models import LanguageModel, Model
from calm_jax.text.tokenizer import Tokenizer

_BLOCKS_PER_UPDATE = 4  # while streaming, or looking for stop strings

Prompt = str | Sequence[int] | np.ndarray | jax.Array


@dataclasses.dataclass(frozen=True)
class Generation:
    """The `outputs` of `generate`, one for each prompt, and what they cost."""

    outputs: list[Output]
    tokens_per_second: float  # new tokens over prefill and decode time, without compiling
    cache_bytes: int
    restarts: int = 0  # how often a sequence gave up its pages and was computed again


def generate(
    model: LanguageModel | Model,
    tokenizer: Tokenizer,
    prompts: Prompt | Sequence[Prompt],
    *,
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    candidates: int | None = None,
    exact: bool = False,
    by_token: bool = False,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    semantic: int | None = None,
    random_neighbours: bool = False,
    stop: str | Sequence[str] = (),
    chat: bool = False,
    truncate: bool = False,
    seed: int = 0,
    batch_size: int = 16,
    kv: CacheFormat | PathLike = "exact",
    kv_budget: int | str | None = None,
    on_text: Callable[[int, str], None] | None = None,
) -> Generation:
    """Continues each prompt until EOS, a `stop` string or `max_new_tokens`.

    A prompt's random draws depend on `seed`, its tokens, and how often it came before in
    `prompts`, so repeats are independent attempts and other prompts change nothing.

    Args:
        prompts: One or several, each a text or token ids. Ids are taken as they are, with no BOS.
        temperature: From 0, the likeliest, to 1. A model with logits also takes more than 1.
        candidates: CALM's draws for each block below temperature 1: 200 by default, 16 if
            `by_token`, or at most 4,096 if `exact`.
        exact: Whether CALM uses `sample_exact` and not `sample_batch`. Logits need neither.
        by_token: Whether CALM sharpens each token in turn, as a model with logits always does.
        top_k: A model with logits draws among this many likeliest tokens. With `by_token`, so
            does a `first_token` CALM model for the first token of each block.
        top_p: And then among the fewest that hold this share of the probability.
        min_p: And then among those with at least this share of the likeliest one's probability.
        semantic: Semantic Sampling, in which each of those tokens is weighed together with its
            nearest embeddings, this many with its own. `top_k` is then 20 by default.
        random_neighbours: Its control, in which random tokens take the nearest ones' weights.
        chat: Whether each prompt is a user's message, for the tokenizer's chat template.
        truncate: Whether a prompt that is too long loses its start instead of being refused.
        batch_size: How many sequences decode together. One that ends makes way for the next.
        kv: The cache's format, such as "k4v2", or a file from `calm allocate`.
        kv_budget: The cache's bytes, such as "2GiB". By default it is sized to the request.
        on_text: Called with a prompt's index and its next piece of text, in whole characters, as
            soon as it is drawn. The pieces of one prompt all come before those of the next.

    Example:
        ```python
        result = calm_jax.generate(loaded.model, loaded.tokenizer, "import os", temperature=0.5)
        print(result.outputs[0].text)
        ```
    """
    sampler = Sampler(
        temperature=temperature,
        candidates=candidates,
        exact=exact,
        by_token=by_token,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        semantic=semantic,
        random_neighbours=random_neighbours,
    )
    given, stop = several(prompts), several(stop)
    if given and isinstance(given[0], int | np.integer | jax.Array) and np.ndim(given[0]) == 0:
        given = [prompts]  # the ids of one prompt
    if not given or max_new_tokens < 1 or batch_size < 1:
        raise InputError("Give at least one prompt; `max_new_tokens` and `batch_size` start at 1.")
    block_size = getattr(model, "block_size", 1)  # `Prompts` refuses an autoencoder
    encoded = [_encoded(prompt, tokenizer, chat, block_size) for prompt in given]
    ready = Prompts(
        model, tokenizer, encoded, sampler, max_new_tokens, stop=stop, truncate=truncate
    )
    budget = None if kv_budget is None else parse_bytes(kv_budget)
    return continue_prompts(ready, seed, batch_size, CacheFormat.parse(kv), budget, on_text)


def _encoded(prompt: Prompt, tokenizer: Tokenizer, chat: bool, block_size: int) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer.encode_chat(prompt) if chat else tokenizer.encode(prompt)
    if chat:
        raise InputError("`chat` puts a text into the template. Give token ids without it.")
    ids = np.asarray(prompt)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"A prompt is a text or a list of token ids, not {prompt!r:.60}.")
    unknown = ids[(ids < 0) | (ids >= tokenizer.rows_needed(block_size))]
    if unknown.size:
        raise InputError(f"The prompt has the id {unknown[0]}, which is not in the vocabulary.")
    return ids.tolist()


def continue_prompts(
    prompts: Prompts,
    seed: int,
    batch_size: int,
    kv: CacheFormat,
    kv_budget: int | None = None,
    on_text: Callable[[int, str], None] | None = None,
) -> Generation:
    scheduler = Scheduler(
        prompts.model,
        [Request(prompt.blocks, prompt.key(seed, prompt.repeat)) for prompt in prompts],
        prompts.rules,
        new_blocks=prompts.new_blocks,
        slots=batch_size,
        kv=kv,
        budget=kv_budget,
    )
    transcript = prompts.transcript(prompts, prompts.max_new_tokens, on_text)
    watching = bool(on_text or prompts.stop)

    def update(attempt: Attempt, has_ended: bool) -> bool:
        if watching or has_ended:
            transcript.update(attempt.index, attempt.draws)
        return attempt.index in transcript.outputs

    scheduler.run(update, _BLOCKS_PER_UPDATE if watching else loop.MAX_STEPS)
    outputs = [transcript.outputs[index] for index in range(len(prompts))]
    speed = sum(len(output.tokens) for output in outputs) / scheduler.batch.seconds
    return Generation(outputs, speed, scheduler.batch.cache_bytes, scheduler.restarts)

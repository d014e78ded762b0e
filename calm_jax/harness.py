"""A model for lm-evaluation-harness. Importing this module registers it there as "calm"."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from calm_jax._util.progress import progress
from calm_jax._util.types import JsonObject
from calm_jax.cache import CacheFormat
from calm_jax.core.types import exact_products
from calm_jax.decode.generate import continue_prompts
from calm_jax.decode.prompts import Ending, Prompts, continuing
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.signals import Observer
from calm_jax.errors import InputError
from calm_jax.io.load import load
from calm_jax.kernels import vocabulary
from calm_jax.models import BlockTransformer, Transformer
from calm_jax.models.base import branches, computes_in, into_blocks
from calm_jax.settings.sampling import Distribution
from calm_jax.text.thinking import after_thinking

__all__ = ["HarnessModel"]

_SHORTEST = 32  # tokens, to which a request is padded
_CUTS = "top_k", "top_p", "min_p"
# Settings of other engines, at the values at which they do nothing.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "n", "typical_p", "length_penalty"), 1),
    **dict.fromkeys(("frequency_penalty", "no_repeat_ngram_size"), 0),
}


class _Scoring(NamedTuple):
    """A request for a likelihood, in whole blocks up to its continuation."""

    place: int
    ids: list[int]
    scored: int  # how many of the last ids are the continuation


@functools.partial(jax.jit, static_argnums=1)
def _score(
    model: Transformer | BlockTransformer, kv: CacheFormat, tokens: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """−log p of each token after the first block, and whether it is the likeliest."""
    hidden = model.extend(branches(model, kv), tokens)[0] if kv.bits else model(tokens)
    blocks = into_blocks(tokens, model.block_size)
    states = model.token_states(hidden[:, :-1], blocks[:, 1:])
    likeliest = vocabulary.argmax(states, model.output_table.as_table())
    return model.loss_given(hidden, tokens), (likeliest == blocks[:, 1:]).reshape(len(tokens), -1)


@register_model("calm")
class HarnessModel(TemplateLM):
    """Anything that `calm_jax.load` opens, as one of the harness's models.

    Args:
        pretrained: The model.
        kv: The format of its cache, for likelihoods too.
        dtype: As for `load`.
        weight_dtype: `load`'s `param_dtype`.
        batch_size: Requests at a time.
        max_length: By default its context.
        max_gen_toks: Where a task names none.
        by_token: Whether CALM sharpens each token in turn. Greedy decoding needs that.
        seed: For tasks that sample.

    Example:
        ```python
        model = HarnessModel("runs/token", kv="k4v2")
        results = lm_eval.simple_evaluate(model, tasks=["lambada_openai"])
        ```
    """

    def __init__(
        self,
        pretrained: str,
        kv: str = "exact",
        dtype: str | None = None,
        weight_dtype: str | None = None,
        batch_size: int | str | None = 8,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        by_token: bool = True,
        seed: int = 0,
        device: object = None,  # the harness always passes these two
        max_batch_size: object = None,
    ) -> None:
        super().__init__()
        loaded = load(pretrained, dtype=dtype, param_dtype=weight_dtype, for_decoding=True)
        self._model = continuing(loaded.model)
        self._tokenizer = loaded.tokenizer
        self._name = str(pretrained)
        self._kv = CacheFormat.parse(kv)
        self._batch_size = int(str(batch_size)) if str(batch_size).isdecimal() else 8  # or "auto"
        self._by_token = by_token
        self._seed = seed
        self.max_length = max_length or self._model.context
        self.max_gen_toks = max_gen_toks

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.first_token

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        text = self._tokenizer.render_chat(
            chat_history, add_generation_prompt=add_generation_prompt
        )
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"].strip()  # which the model is to go on with
        return text[: text.rindex(last) + len(last)]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **options: object
    ) -> list[int]:
        ids, prefix = self._tokenizer.encode_marked(string), self._tokenizer.prefix
        return ids if add_special_tokens is False or ids[:1] == prefix else prefix + ids

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, list[int], list[int]]], **options: object
    ) -> list[tuple[float, bool]]:
        model = self._model
        if not isinstance(model, Transformer | BlockTransformer):
            raise InputError(
                "This task compares likelihoods, and CALM has none: it only draws samples. Choose "
                "a generative task, such as gsm8k or triviaqa."
            )
        size = model.block_size
        results = {}
        with progress("Scoring", len(requests)) as advance, exact_products(computes_in(model)):
            for part, tokens in self._batches(requests):
                losses, greedy = jax.device_get(_score(model, self._kv, tokens))
                for row, (place, ids, scored) in enumerate(part):
                    own = row, slice(len(ids) - size - scored, len(ids) - size)
                    results[place] = -float(losses[own].sum(dtype=float)), bool(greedy[own].all())
                advance(len(part))
        return [results[place] for place in range(len(requests))]

    def _batches(
        self, requests: Sequence[tuple[object, list[int], list[int]]]
    ) -> Iterator[tuple[list[_Scoring], np.ndarray]]:
        """Requests of a like length together, in a few shapes."""
        by_length = collections.defaultdict(list)
        for place, (_, context, wanted) in enumerate(requests):
            ids = self._joined(context, wanted)
            unit = max(2 ** (len(ids) - 1).bit_length() // 4, _SHORTEST) * self._model.block_size
            by_length[math.ceil(len(ids) / unit) * unit].append(_Scoring(place, ids, len(wanted)))
        for length, group in by_length.items():
            rows = min(self._batch_size, len(group))
            for start in range(0, len(group), rows):
                part = group[start : start + rows]
                tokens = np.zeros((rows, length), np.int32)
                for row, request in enumerate(part):
                    tokens[row, : len(request.ids)] = request.ids
                yield part, tokens

    def _joined(self, context: list[int], wanted: list[int]) -> list[int]:
        size = self._model.block_size
        if len(wanted) > self.max_length - (size - 1) * 2:
            raise InputError(f"A continuation of {len(wanted)} tokens exceeds the context.")
        # A token model's last token is only scored. Blocks are filled up as a prompt's are.
        room = self.max_length + 1 if size == 1 else self.max_length - 2 * (size - 1)
        context = context[len(wanted) - room :]
        filling = [self._tokenizer.filler(self._model.packing)] * (-len(context) % size)
        return filling + context + wanted

    def loglikelihood_rolling(self, requests: Sequence[Instance], **options: object) -> list[float]:
        size = self._model.block_size
        longest = self.max_length if size == 1 else self.max_length - 2 * size
        windows = [
            (index, make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, longest, 1
            )
        ]
        scores = self._loglikelihood_tokens([(None, before, own) for _, (before, own) in windows])
        totals = [0.0] * len(requests)
        for (index, _), (score, _) in zip(windows, scores, strict=True):
            totals[index] += score
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        texts, groups = [""] * len(requests), collections.defaultdict(list)
        for index, request in enumerate(requests):
            groups[repr(request.args[1])].append(index)
        for indices in groups.values():
            options = dict(normalize_gen_kwargs(requests[indices[0]].args[1], self.max_gen_toks))
            limit, stop = options.pop("max_gen_toks"), [s for s in options.pop("until", ()) if s]
            if limit >= self.max_length:
                raise InputError(
                    f"The task asks for {limit:,} new tokens, which leaves no room for a prompt "
                    f"in a context of {self.max_length:,}. Lower max_gen_toks in gen_kwargs."
                )
            encoded = [self.tok_encode(requests[index].args[0]) for index in indices]
            prompts = Prompts(
                self._model,
                self._tokenizer,
                [ids[limit - self.max_length :] for ids in encoded],
                Observer(self._sampler(options), signals=()),
                Ending(limit, stop, may_think=True),
                truncate=True,
            )
            drawn = continue_prompts(prompts, self._seed, self._batch_size, self._kv)
            for index, prompt, output in zip(indices, prompts, drawn.outputs, strict=True):
                texts[index] = _reply(prompts.opening(prompt) + output.text)
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _sampler(self, options: JsonObject) -> Sampler:
        asked = {
            key: value for key, value in options.items() if value not in (None, _NEUTRAL.get(key))
        }
        samples = asked.pop("do_sample", False)
        known = {key: asked.pop(key) for key in Distribution().to_dict() if key in asked}
        if asked:
            raise InputError(f"The task asks for {', '.join(asked)}, which calm-jax lacks.")
        if known.get("top_k") in (0, -1):  # as `transformers` and vLLM turn it off
            del known["top_k"]
        if not samples:  # the cuts then change nothing, and CALM would refuse them
            known = {key: value for key, value in known.items() if key not in _CUTS}
            known["temperature"] = 0.0
        return Sampler(**known, by_token=self._by_token)


def _reply(text: str) -> str:
    """What follows the thinking, as with the harness's `think_end_token`. An open one has none."""
    reply = after_thinking(text)
    return text if reply == text else (reply or "").lstrip()

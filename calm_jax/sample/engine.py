"""A bank from our own engine."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jinja2
import numpy as np
from jax.sharding import Mesh

from calm_jax._store.digests import running_digest
from calm_jax._util.paths import Path
from calm_jax.answers.banks.verifier import Verifier
from calm_jax.answers.banks.writer import begun_with
from calm_jax.cache import CacheFormat
from calm_jax.cache.size import parse_bytes
from calm_jax.core.mesh import as_mesh
from calm_jax.decode.prompts import Prompts
from calm_jax.decode.sampler import Sampler
from calm_jax.errors import InputError
from calm_jax.io.load import Loaded, load
from calm_jax.models import LanguageModel
from calm_jax.sample.bank import BankJob, DrawingCost, Wanted, stored_rows
from calm_jax.sample.drawing import Decoding, blocks_in, draw_attempts
from calm_jax.sample.options import EngineOptions
from calm_jax.text.chat import Chat
from calm_jax.text.columns import Row
from calm_jax.text.thinking import THINKING_TOKENS, opened_by, reply_start
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.weights.bfloat16 import Bfloat16
from calm_jax.weights.packed import in_tiles_of, is_packed


@contextlib.contextmanager
def open_model(name: str, own: EngineOptions, mesh: str | Mesh | None) -> Iterator[Loaded]:
    CacheFormat.parse(own.kv)  # a mistake should not wait for the model
    with jax.set_mesh(as_mesh(mesh)):
        yield load(
            name,
            dtype=own.dtype,
            param_dtype=own.weight_dtype,
            sampling_steps=own.sampling_steps,
            offload=own.offload,
            for_decoding=True,
        )


def decoding_for(own: EngineOptions, sampling: Mapping[str, Any], **others: Any) -> Decoding:
    keys = "candidates", "exact", "by_token", "semantic", "random_neighbours"
    method = {key: getattr(own, key) for key in keys}
    shares = {key: float(sampling[key]) for key in ("temperature", "top_p", "min_p")}
    return Decoding(
        sampler=Sampler(**{**sampling, **shares, **method}),
        kv=CacheFormat.parse(own.kv),
        truncate=own.truncate,
        agreement_draws=own.agreement_draws,
        **others,
    )


def fill_from_model(
    job: BankJob,
    loaded: Loaded,
    decoding: Decoding,
    own: EngineOptions,
    settings: Mapping[str, Any],
    verifier: Verifier | None,
    batch_size: int,
) -> dict[str, Any]:
    model: Any = loaded.model
    kv_budget = None if own.kv_budget is None else parse_bytes(own.kv_budget)
    begun = begun_with(job.out) or {}
    # Outside a chat, only its attempts tell a model that thinks from its base model.
    opens = opened_by(job.task.prompt(job.task.questions[0]))
    may_think = bool(loaded.tokenizer.thinking_mark) and not decoding.chat and not opens
    is_limit_ours = not decoding.max_new_tokens and (not begun or "thinking_tokens" in begun)
    if may_think and is_limit_ours:
        settings = {**settings, "thinking_tokens": THINKING_TOKENS}
    if not begun or "rotary" in begun:
        settings = {**settings, "rotary": _rotary(model)}
    if begun:
        limit = decoding.max_new_tokens or begun.get("max_new_tokens")  # the default may have grown
        decoding = dataclasses.replace(decoding, max_new_tokens=limit)
        if "fallback" not in begun:
            decoding = decoding.with_plain_fallback(model, str(job.out))
    prompts = decoding.prompts(model, loaded.tokenizer, job.task)
    settings = {
        "weights": _digest(model, widened=own.weight_dtype is None),
        "tokenizer": loaded.tokenizer.fingerprint,
        **_sampler_settings(decoding.sampler, model),
        "kv": dataclasses.asdict(decoding.kv),
        "max_new_tokens": prompts.max_new_tokens,
        **{key: getattr(decoding, key) for key in ("truncate", "agreement_draws", "seed")},
        "sampling_steps": own.sampling_steps,
        **_once_misread(model, loaded.tokenizer, decoding.chat),
        **settings,
    }

    def draw_with(prompts: Prompts, wanted: Wanted, store: Callable[[Row], None]) -> DrawingCost:
        return draw_attempts(
            prompts,
            job.task,
            decoding,
            job.attempts,
            store,
            system=job.system,
            wanted=wanted,
            verifier=verifier,
            batch_size=batch_size,
            kv_budget=kv_budget,
        )

    def draw(wanted: Wanted, store: Callable[[Row], None]) -> DrawingCost:
        """An attempt that turns out to think is drawn again with its key, and room to finish."""
        thinking: set[tuple[str, int]] = set()

        def store_unless_thinking(row: Row) -> None:
            is_cut_short = row["stop_reason"] == "length" and reply_start(row["text"]) != 0
            if "thinking_tokens" in settings and is_cut_short:
                thinking.add((row["question_id"], row["attempt"]))
            else:
                store(row)

        cost = draw_with(prompts, wanted, store_unless_thinking)
        if not thinking:
            return cost
        unlimited = dataclasses.replace(decoding, max_new_tokens=None)
        longer = unlimited.prompts(model, loaded.tokenizer, job.task, thinks=True)
        return cost.redone(draw_with(longer, lambda q, number: (q.id, number) in thinking, store))

    result = job.fill(settings, draw, in_order=True)
    if decoding.sampler.draws_candidates(model):
        result["fallback_share"] = _fallback_share(job.out, model)
    return result


def _fallback_share(out: Path, model: LanguageModel) -> float:
    """The mean over the bank's attempts, of which older ones hold only a count."""
    shares = [row["fallbacks"] / blocks_in(row["tokens"], model) for row in stored_rows(out)]
    return sum(shares) / max(len(shares), 1)


def _sampler_settings(sampler: Sampler, model: Any) -> dict[str, Any]:
    """Keys that the first banks lack appear only where they change a draw."""
    settings = dataclasses.asdict(sampler)
    del settings["plain_fallback"]
    for key in (key for key in ("by_token", "min_p", "random_neighbours") if not settings[key]):
        del settings[key]
    if sampler.counts_blocks(model) and not sampler.plain_fallback:
        settings["fallback"] = "by token"
    return settings


def _rotary(model: Any) -> dict[str, Any]:
    """Users turn on YaRN in config.json, which changes no weight."""
    backbone = model.config.to_dict().get("backbone", {})
    return {key: backbone.get(key) for key in ("rope_theta", "rope_scaling", "yarn")}


def _once_misread(model: Any, tokenizer: Tokenizer, chat: Chat | None) -> dict[str, Any]:
    """What the first two releases read otherwise, so that their banks take no other rows."""
    settings: dict[str, Any] = {}
    yarn = model.config.backbone.yarn
    if yarn and yarn.attention_factor:
        settings["attention_factor"] = yarn.attention_factor
    if chat:
        undefined = dict.fromkeys(("tools", "documents"), jinja2.Undefined())
        before = dataclasses.replace(chat, arguments={**undefined, **chat.arguments})
        with contextlib.suppress(InputError):  # the template then failed, and no bank was begun
            if tokenizer.encode_chat("?", before) != tokenizer.encode_chat("?", chat):
                settings["tools"] = "none"
    return settings


def _digest(model: Any, widened: bool) -> str:
    """The same wherever the model is stored, and different once it has trained further.

    If `widened`, matrices that stayed in bfloat16 count as the float32 ones that they equal.
    """
    digest = running_digest()
    for node in jax.tree.leaves(model, is_leaf=is_packed):
        if widened and isinstance(node, Bfloat16):
            node = (node if node.is_table else node.T).materialize()
        for array in jax.tree.leaves(in_tiles_of(0, jax.device_get(node))):
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()[:12]

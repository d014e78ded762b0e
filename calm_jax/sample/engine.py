"""A bank from our own engine."""

import contextlib
import dataclasses

import jax
import jinja2
import numpy as np

from calm_jax._store.digests import running_digest
from calm_jax._util.paths import Path
from calm_jax._util.types import JsonObject
from calm_jax.cache import CacheFormat
from calm_jax.cache.size import parse_bytes
from calm_jax.decode.prompts import Prompts, continuing
from calm_jax.decode.sampler import Sampler
from calm_jax.errors import InputError
from calm_jax.heads.denoiser import Schedule
from calm_jax.io.load import Loaded, opened
from calm_jax.models import LanguageModel
from calm_jax.sample.bank import BankJob, DrawingCost, DrawnBank, Store, Wanted, stored_rows
from calm_jax.sample.drawing import Decoding, blocks_in, draw_attempts
from calm_jax.sample.verifiers import open_verifier
from calm_jax.text.chat import Chat
from calm_jax.text.columns import Row
from calm_jax.text.thinking import THINKING_TOKENS, opened_by, reply_start
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.weights.bfloat16 import Bfloat16
from calm_jax.weights.packed import in_tiles_of, is_packed

# A bank's record has these even at their defaults, and any other setting only where it is changed.
_ALWAYS_RECORDED = "temperature", "candidates", "exact", "top_k", "top_p", "semantic"


def fill_from_model(job: BankJob) -> DrawnBank:
    kv = CacheFormat.parse(job.settings.kv)  # a mistake should not wait for the model
    with opened(job.settings.model, job.settings, for_decoding=True) as loaded:
        return _Engine(job, loaded, kv).fill()


class _Engine:
    def __init__(self, job: BankJob, loaded: Loaded, kv: CacheFormat) -> None:
        settings = job.settings
        sampling = job.sampling(lambda: loaded.tokenizer.sampling, str(settings.model))
        self._job = job
        self._loaded = loaded
        self._model = continuing(loaded.model)
        self._system = job.system(sampling)
        self._decoding = Decoding(
            sampler=Sampler.of(sampling),
            kv=kv,
            max_new_tokens=settings.max_new_tokens or job.begun.get("max_new_tokens"),
            chat=job.chat,
            thinking_budget=settings.thinking_budget,
            truncate=settings.truncate,
            agreement_draws=settings.agreement_draws,
            seed=settings.seed,
        )
        self._prompts = self._decoding.prompts(self._model, loaded.tokenizer, job.task)
        self._kv_budget = None if settings.kv_budget is None else parse_bytes(settings.kv_budget)
        self._verifier = None
        if settings.verifier:
            self._verifier = open_verifier(settings.verifier, settings.dtype)

    def fill(self) -> DrawnBank:
        drawn = self._job.fill(self._identity(), self._draw)
        if not self._decoding.sampler.draws_candidates(self._model):
            return drawn
        return dataclasses.replace(
            drawn, fallback_share=_fallback_share(self._job.out, self._model)
        )

    @property
    def _waits_for_thinking(self) -> bool:
        """Outside a chat, only its attempts tell a model that thinks from its base model."""
        job = self._job
        opens = opened_by(job.task.prompt(job.task.questions[0]))
        may_think = bool(self._loaded.tokenizer.thinking_mark) and not job.chat and not opens
        has_fixed_limit = bool(job.begun) and "thinking_tokens" not in job.begun
        return may_think and not job.settings.max_new_tokens and not has_fixed_limit

    def _weights(self) -> str:
        """Their digest. A bank of release 2 keeps its own, which counted a head's `Schedule`."""
        widened = self._job.settings.weight_dtype is None
        digest = _digest(self._model, widened)
        stored: str = self._job.begun.get("weights", digest)
        if stored != digest and stored == _digest(self._model, widened, with_schedule=True):
            return stored
        return digest

    def _identity(self) -> JsonObject:
        settings, sampler = self._job.settings, self._decoding.sampler
        backbone = self._loaded.model.config.to_dict().get("backbone", {})
        identity = {
            "system": self._system,
            "weights": self._weights(),
            # Users turn on YaRN in config.json, which changes no weight.
            "rotary": {key: backbone.get(key) for key in ("rope_theta", "rope_scaling", "yarn")},
            "tokenizer": self._loaded.tokenizer.fingerprint,
            **{name: getattr(sampler, name) for name in _ALWAYS_RECORDED},
            **sampler.changed(),
            "kv": dataclasses.asdict(self._decoding.kv),
            "max_new_tokens": self._prompts.max_new_tokens,
            "truncate": settings.truncate,
            "agreement_draws": settings.agreement_draws,
            "sampling_steps": settings.sampling_steps,
        }
        if sampler.counts_blocks(self._model):
            identity["fallback"] = "by token"
        if self._waits_for_thinking:
            identity["thinking_tokens"] = THINKING_TOKENS
        if self._job.chat and _reads_tools(self._loaded.tokenizer, self._job.chat):
            identity["tools"] = "none"
        return identity

    def _draw(self, wanted: Wanted, store: Store) -> DrawingCost:
        """An attempt that turns out to think is drawn again with its key, and room to finish."""
        thinking: set[tuple[str, int]] = set()

        def store_unless_thinking(row: Row) -> None:
            if row["stop_reason"] == "length" and reply_start(row["text"]) != 0:
                thinking.add((row["question_id"], row["attempt"]))
            else:
                store(row)

        first_store = store_unless_thinking if self._waits_for_thinking else store
        cost = self._draw_with(self._prompts, wanted, first_store)
        if not thinking:
            return cost
        unlimited = dataclasses.replace(self._decoding, max_new_tokens=None)
        longer = unlimited.prompts(self._model, self._loaded.tokenizer, self._job.task, thinks=True)
        return cost.redone(self._draw_with(longer, lambda q, n: (q.id, n) in thinking, store))

    def _draw_with(self, prompts: Prompts, wanted: Wanted, store: Store) -> DrawingCost:
        return draw_attempts(
            prompts,
            self._job.task,
            self._decoding,
            self._job.settings.attempts,
            store,
            system=self._system,
            wanted=wanted,
            verifier=self._verifier,
            batch_size=self._job.settings.batch_size,
            kv_budget=self._kv_budget,
        )


def _fallback_share(out: Path, model: LanguageModel) -> float:
    """The mean over the bank's attempts."""
    shares = [row["fallbacks"] / blocks_in(row["tokens"], model) for row in stored_rows(out)]
    return sum(shares) / max(len(shares), 1)


def _reads_tools(tokenizer: Tokenizer, chat: Chat) -> bool:
    """Whether the template tells `tools` of None from none at all."""
    undefined = dict.fromkeys(("tools", "documents"), jinja2.Undefined())
    without = dataclasses.replace(chat, arguments={**undefined, **chat.arguments})
    with contextlib.suppress(InputError):  # it cannot do without
        return tokenizer.encode_chat("?", without) != tokenizer.encode_chat("?", chat)
    return False


def _digest(model: LanguageModel, widened: bool, with_schedule: bool = False) -> str:
    """The same wherever the model is stored, and different once it has trained further.

    If `widened`, matrices that stayed in bfloat16 count as the float32 ones that they equal.
    """
    digest = running_digest()
    for node in jax.tree.leaves(model, is_leaf=lambda n: is_packed(n) or isinstance(n, Schedule)):
        if isinstance(node, Schedule) and not with_schedule:
            continue
        if widened and isinstance(node, Bfloat16):
            node = (node if node.is_table else node.T).materialize()
        for array in jax.tree.leaves(in_tiles_of(0, jax.device_get(node))):
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()[:12]

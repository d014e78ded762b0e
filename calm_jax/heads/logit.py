"""The logit head: diffusion on a latent that has a part for each token, trained by cross-entropy.

Each part of the latent is its token's code c. The head observes all parts at once as
y = a²c + a·ε, with normal noise ε and a signal a that rises from 0. By Bayes' rule the observation
adds y·c to a token's logit, since all codes have one length. The network gives the rest: what the
context and the other parts say. A step draws tokens from those logits and observes them further.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from calm_jax._util.config import Count, Positive
from calm_jax.core.random import by_row, categorical
from calm_jax.core.types import Frozen
from calm_jax.errors import InputError
from calm_jax.heads.base import HeadCosts, HeadSetting, TokenHeadConfig
from calm_jax.heads.denoiser import Steps
from calm_jax.heads.predictor import Terms, Upcoming
from calm_jax.kernels import vocabulary
from calm_jax.layers.linear import Embedding, Linear
from calm_jax.layers.mlp_stack import mlp_stack
from calm_jax.layers.norms import RmsNorm, standardize

_EXPANSION = 2  # of the MLPs


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogitHeadConfig(TokenHeadConfig):
    """The default sizes are tiny-calm's."""

    kind: ClassVar[str] = "logit"
    has_table = True

    blocks: Count = 1
    samples: Count = 1  # noisy observations of each block in training
    sampling_steps: Steps = 2
    rank: Count | None = None  # of the logits, by default half of the width
    signal: Positive = 0.8  # at the last step
    in_order: bool = False  # a token reads only those before it, and the second is drawn once
    temperature: Positive = 1.0  # divides the network's logits in drawing, and not in training

    @property
    def learns_distributions(self) -> bool:
        return self.in_order

    def build_on_codes(
        self, width: int, block_size: int, codes: Frozen, *, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> "LogitHead":
        head = InOrderHead if self.in_order else LogitHead
        return head(self, width, block_size, codes[...], dtype=dtype, rngs=rngs)

    def check(self, setting: HeadSetting) -> None:
        if not setting.draws_first_token or setting.block_size == 1:
            raise InputError(
                "The logit head draws a first token and then the others. "
                "It needs token_loss=1, first_token=true and a block_size above 1."
            )

    def table_width(self, width: int) -> int:
        return self.rank or max(width // 2, 1)

    def costs(self, setting: HeadSetting, remat: bool) -> HeadCosts:
        width, size, vocab_size = setting.width, setting.block_size, setting.vocab_size
        rank, code, later = self.table_width(width), setting.latent_size // size, size - 1
        token = 3 * _EXPANSION * self.blocks * width**2 + rank * (width + vocab_size)
        recent, observing = size * rank * width, later**2 * code * width
        weighing = code * vocab_size  # of a token's own observation
        once = size * recent + token
        if self.in_order:
            first_step = observing + max(later - 1, 1) * token
            step = observing + (later - 1) * (token + weighing) if later > 1 else 0
            drawing = later * recent + (self.sampling_steps - 1) * step
            training = recent + token + self.samples * (observing + later * (recent + token))
        else:
            first_step = observing + later * (token + weighing)
            drawing = (self.sampling_steps - 1) * first_step
            training = once + self.samples * first_step
        scored = 1 + self.samples * later
        return HeadCosts(
            shared_flops=2 * (once + first_step),  # draws that begin alike share the first step
            draw_flops=2 * drawing,
            training_flops=2 * training,
            activations=scored * width * (8 * self.blocks + 6),
            gathered_weights=vocab_size * rank,
            scored_tokens=scored,
            table_width=rank,
        )


class LogitHead(nnx.Module):
    """A `Head` that draws a block's first token, and then the rest of its latent as one vector.

    One network scores every token of the block, so each of them teaches it about all the others.
    That includes the first token, so it is its own `Predictor`.
    """

    GAIN = 2  # lets the logits grow as fast as those of a table of the full width

    def __init__(
        self,
        config: LogitHeadConfig,
        width: int,
        block_size: int,
        codes: Float[Array, "vocab code"],
        *,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        rank, later = config.table_width(width), block_size - 1
        self.config, self.width, self.block_size = config, width, block_size
        self.codes = Frozen(codes)
        self.token_embedding = Embedding(len(codes), rank, dtype=dtype, rngs=rngs)
        self.places = nnx.Param(jnp.zeros(block_size * width, jnp.float32))
        self.signal_in = nnx.Param(jnp.zeros(width, jnp.float32))
        self.recent = Linear(block_size * rank, width, bias=False, rngs=rngs)
        outputs = width if config.in_order else later * width
        self.latent_in = Linear(later * codes.shape[1], outputs, bias=False, std=0.1, rngs=rngs)
        self.blocks = mlp_stack(config.blocks, width, _EXPANSION * width, rngs=rngs)
        self.norm = RmsNorm(width, 1e-6)
        self.out = Linear(width, rank, bias=False, std=0.05, rngs=rngs)

    def state(
        self, hidden: Float[Array, "*positions width"], blocks: Int[Array, "*positions k"]
    ) -> Float[Array, "*positions state"]:
        """The backbone's state, followed by the block that it has just read."""
        return jnp.concatenate([hidden, self._embed(blocks).reshape(*hidden.shape[:-1], -1)], -1)

    def _embed(self, tokens: Array) -> Array:
        return standardize(self.token_embedding(tokens)).astype(self.token_embedding.dtype)

    def _place(self, state: Array) -> Float[Array, "k width"]:
        return self.places[...].reshape(self.block_size, -1).astype(state.dtype)

    def _scorer(self, x: Array) -> Array:
        return self.GAIN * self.out(self.norm(self.blocks(x)))

    def _logits(self, scorer: Array) -> Array:
        logits = self.token_embedding.weight.matmul(scorer, transposed=True).astype(jnp.float32)
        return logits / self.config.temperature

    def _first(self, state: Array) -> Array:
        hidden, last = jnp.split(state, [self.width], -1)
        return self._scorer(hidden + self._place(state)[0] + self.recent(last))

    def first_logits(self, state: Float[Array, "*positions state"]) -> Float[Array, "*positions v"]:
        return self._logits(self._first(state))

    def _context(self, state: Array, *begun: Array) -> Float[Array, "*positions later width"]:
        """What each later token knows for sure, given the embeddings of the block's first tokens.

        Of the K tokens before it, the unknown are 0.
        """
        rows = begun[-1].shape[:-1]
        state, *embeddings = (jnp.broadcast_to(x, (*rows, x.shape[-1])) for x in (state, *begun))
        hidden, last = jnp.split(state, [self.width], -1)
        known = jnp.concatenate([last, *embeddings, jnp.zeros_like(last)], -1)
        starts = np.arange(1, self.block_size) * begun[0].shape[-1]
        recent = jnp.stack([known[..., start : start + last.shape[-1]] for start in starts], -2)
        return hidden[..., None, :] + self._place(state)[1:] + self.recent(recent)

    def _denoise(self, context: Array, observed: Array, signal: Array) -> Array:
        """What scores the later tokens. `signal` broadcasts against `observed`."""
        estimate = (observed / (1 + signal**2)).astype(context.dtype)
        parts = self.latent_in(estimate.reshape(*estimate.shape[:-2], -1))
        x = context + parts.reshape(*estimate.shape[:-1], -1)
        return self._scorer(x + (signal * self.signal_in[...]).astype(x.dtype))

    def loss(
        self,
        state: Float[Array, "*positions state"],
        target: Int[Array, "*positions k"],
        key: PRNGKeyArray,
        *,
        rows: Int[Array, "batch"] | None = None,
        remat: bool = False,
    ) -> Float[Array, "*positions"]:
        """The first token's cross-entropy, plus the later tokens' under noise."""
        first, later = self._predictions(state, target, key, rows, remat)
        return vocabulary.cross_entropy(*first) + vocabulary.cross_entropy(*later).sum(-1).mean(-1)

    def terms(
        self, state: Array, upcoming: Upcoming, key: PRNGKeyArray, rows: Array | None, remat: bool
    ) -> Terms:
        first, later = self._predictions(state, upcoming.tokens, key, rows, remat)
        return Terms(later, first, {})

    def _predictions(
        self, state: Array, targets: Array, key: PRNGKeyArray, rows: Array | None, remat: bool
    ) -> tuple[vocabulary.Prediction, vocabulary.Prediction]:
        """Of the first token, and of the later ones as [*positions, samples, K − 1]."""
        signal_key, noise_key = jax.random.split(key)
        codes, table = self.codes[...], self.token_embedding.weight.materialize()
        later = jnp.broadcast_to(targets[..., 1:], (self.config.samples, *targets[..., 1:].shape))
        # Every draw has a step at each end, so each end gets two fifths of the training.
        share = 5 * by_row(jax.random.uniform, signal_key, later.shape[:-1], rows, 1) - 2
        signal = self.config.signal * share.clip(0, 1)[..., None, None]
        noise = by_row(jax.random.normal, noise_key, codes[later].shape, rows, 1)
        observed = signal**2 * codes[later] + signal * noise
        score = jax.checkpoint(type(self)._scoring) if remat else type(self)._scoring
        scorer, later_table = score(self, state, targets, observed, signal)
        noisy = vocabulary.Prediction(
            jnp.moveaxis(scorer, 0, -3), later_table, jnp.moveaxis(later, 0, -2)
        )
        return vocabulary.Prediction(self._first(state), table, targets[..., 0]), noisy

    def _scoring(
        self, state: Array, targets: Array, observed: Array, signal: Array
    ) -> tuple[Array, Array]:
        """In training, what scores the later tokens, and through which table."""
        scorer = self._denoise(self._context(state, self._embed(targets[..., 0])), observed, signal)
        table = jnp.concatenate([self.token_embedding.weight.materialize(), self.codes[...]], -1)
        return jnp.concatenate([scorer, observed.astype(scorer.dtype)], -1), table

    def sample_after(
        self,
        state: Float[Array, "*#positions state"],
        first: Int[Array, "*positions"],
        key: PRNGKeyArray,
        n: int,
    ) -> Float[Array, "n *positions l"]:
        """`n` independent latents of blocks that begin with `first`."""
        codes = self.codes[...].astype(jnp.float32)
        context = self._context(state, self._embed(first))
        signals = jnp.linspace(0, self.config.signal, self.config.sampling_steps)
        shape, keys = (n, *context.shape[:-1]), jax.random.split(key, (len(signals), 2))

        def guess(observed: Array, signal: Array, key: PRNGKeyArray) -> Array:
            logits = self._logits(self._denoise(context, observed, signal)) + observed @ codes.T
            return codes[categorical(key, logits, shape)]

        def step(
            carry: tuple[Array, Array], inputs: tuple[Array, ...]
        ) -> tuple[tuple[Array, Array], None]:
            (observed, latents), (signal, gain, keys) = carry, inputs
            observed += gain * latents + gain**0.5 * jax.random.normal(keys[0], latents.shape)
            return (observed, guess(observed, signal, keys[1])), None

        # Nothing is observed at first, so all n draws share those logits.
        latents = guess(jnp.zeros((*shape[1:], codes.shape[1])), signals[0], keys[0, 1])
        start = jnp.zeros_like(latents), latents
        steps = signals[1:], jnp.diff(signals**2), keys[1:]
        (_, latents), _ = lax.scan(step, start, steps)
        begun = jnp.broadcast_to(codes[first], (*shape[:-1], codes.shape[1]))
        return jnp.concatenate([begun, latents.reshape(*shape[:-1], -1)], -1)

    def sample(
        self, state: Float[Array, "*positions state"], key: PRNGKeyArray, n: int
    ) -> Float[Array, "n *positions l"]:
        first_key, rest_key = jax.random.split(key)
        first = categorical(first_key, self.first_logits(state), (n, *state.shape[:-1]))
        return self.sample_after(state, first, rest_key, 1)[0]


class InOrderHead(LogitHead):
    """A logit head in which a token reads only the observations of those before it.

    The network then predicts a token from what precedes it, as a token model does, and so can learn
    a teacher's whole distribution. The second token depends only on the first, so its first guess
    is kept, and the later steps read it as they do the first token.
    """

    def _inputs(self, context: Array, observed: Array, signal: Array) -> Array:
        """Each later token's, before the MLPs."""
        later = self.block_size - 1
        estimate = (observed / (1 + signal**2)).astype(context.dtype)
        padded = jnp.concatenate([jnp.zeros_like(estimate), estimate], -2)
        before = jnp.stack([padded[..., place : place + later, :] for place in range(later)], -3)
        x = context + self.latent_in(before.reshape(*estimate.shape[:-1], -1))
        return x + (signal * self.signal_in[...]).astype(x.dtype)

    def _scoring(
        self, state: Array, targets: Array, observed: Array, signal: Array
    ) -> tuple[Array, Array]:
        first, second = self._embed(targets[..., 0]), self._embed(targets[..., 1])
        context = self._context(state, first, jnp.where(signal[..., 0] > 0, second, 0))
        scorer = self._scorer(self._inputs(context, observed, signal))
        return scorer, self.token_embedding.weight.materialize()

    def sample_after(
        self,
        state: Float[Array, "*#positions state"],
        first: Int[Array, "*positions"],
        key: PRNGKeyArray,
        n: int,
    ) -> Float[Array, "n *positions l"]:
        codes, later = self.codes[...].astype(jnp.float32), self.block_size - 1
        signals = jnp.linspace(0, self.config.signal, self.config.sampling_steps)
        draws, keys = (n, *first.shape), jax.random.split(key, (len(signals), 2))

        # No token reads the last one, so it is neither observed nor guessed at first.
        guessed, nothing = max(later - 1, 1), jnp.zeros((*first.shape, later, codes.shape[1]))
        x = self._inputs(self._context(state, self._embed(first)), nothing, signals[0])
        logits = self._logits(self._scorer(x[..., :guessed, :]))
        guesses = categorical(keys[0, 1], logits, (*draws, guessed))
        tokens = jnp.pad(guesses, [*[(0, 0)] * len(draws), (0, later - guessed)])
        context = self._context(state, self._embed(first), self._embed(tokens[..., 0]))
        is_read = np.arange(later)[:, None] < later - 1

        def step(
            carry: tuple[Array, Array], inputs: tuple[Array, ...]
        ) -> tuple[tuple[Array, Array], None]:
            (observed, tokens), (signal, gain, keys) = carry, inputs
            noise = jax.random.normal(keys[0], observed.shape)
            observed += is_read * (gain * codes[tokens] + gain**0.5 * noise)
            x = self._inputs(context, observed, signal)[..., 1:, :]
            logits = self._logits(self._scorer(x)) + observed[..., 1:, :] @ codes.T
            redrawn = categorical(keys[1], logits, (*draws, later - 1))
            return (observed, tokens.at[..., 1:].set(redrawn)), None

        if later > 1:
            start = jnp.broadcast_to(nothing, (n, *nothing.shape)), tokens
            (_, tokens), _ = lax.scan(step, start, (signals[1:], jnp.diff(signals**2), keys[1:]))
        block = jnp.concatenate([jnp.broadcast_to(first, draws)[..., None], tokens], -1)
        return codes[block].reshape(*draws, -1)

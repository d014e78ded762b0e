"""The robust autoencoder: K tokens to one vector and back. Blocks never see each other."""

import abc
import dataclasses
from typing import Annotated, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from calm_jax._util.config import Bound, Count, Fraction, NonNegative, Positive
from calm_jax.core.random import by_row
from calm_jax.core.types import Posterior
from calm_jax.errors import InputError
from calm_jax.kernels import vocabulary
from calm_jax.layers.linear import Embedding, Linear
from calm_jax.layers.mlp_stack import MlpStack, mlp_stack
from calm_jax.layers.norms import RmsNorm
from calm_jax.models.base import Reveal, into_blocks
from calm_jax.models.config import ModelConfig

# Half of the layers work on tokens and half on blocks.
_Even = Annotated[int, Bound(lambda n: n >= 0 and n % 2 == 0, "even")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoencoderConfig(ModelConfig):
    """The shape of an autoencoder. The defaults are the paper's.

    For one of your own, subclass it with a `kind` and a `build`; see `BaseAutoencoder`.
    """

    kind: ClassVar[str] = "autoencoder"
    family = "autoencoder"

    vocab_size: Count = 128_257
    block_size: Count = 4  # K
    latent_size: Count = 128  # l
    width: Count = 512
    feed_forward: Count = 1280
    encoder_layers: _Even = 2
    decoder_layers: _Even = 2
    token_dropout: Fraction = 0.15
    latent_dropout: Fraction = 0.15
    random_tokens: Fraction = 0.0  # the share that training draws evenly from the vocabulary
    kl_weight: NonNegative = 0.001  # β
    kl_floor: NonNegative = 0.5  # λ
    norm_eps: Positive = 1e-6
    per_token: bool = False  # code each token alone, in l/K numbers whose mean square is 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per_token and self.latent_size % self.block_size:
            raise InputError(
                f"per_token gives each of {self.block_size} tokens an equal part of the latent, so "
                f"latent_size cannot be {self.latent_size}."
            )

    @property
    def coder(self) -> "AutoencoderConfig":
        """The sizes of the encoder and the decoder, to which a block may be a single token."""
        if not self.per_token:
            return self
        code_size = self.latent_size // self.block_size
        return dataclasses.replace(self, block_size=1, latent_size=code_size, per_token=False)

    def build(self, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "BaseAutoencoder":
        return Autoencoder(self, dtype=dtype, rngs=rngs)


class Corruption(NamedTuple):
    """The random draws of one training loss."""

    keep_tokens: Bool[Array, "*batch n*k"]
    noise: Float[Array, "*batch n l"]
    keep_latents: Bool[Array, "*batch n l"]


def _stage(config: AutoencoderConfig, layers: int, rngs: nnx.Rngs) -> MlpStack:
    return mlp_stack(layers // 2, config.width, config.feed_forward, config.norm_eps, rngs=rngs)


class Encoder(nnx.Module):
    def __init__(self, config: AutoencoderConfig, *, rngs: nnx.Rngs) -> None:
        self.per_token, config = config.per_token, config.coder
        self.token_layers = _stage(config, config.encoder_layers, rngs)
        self.squeeze = Linear(config.block_size * config.width, config.width, rngs=rngs)
        self.block_layers = _stage(config, config.encoder_layers, rngs)
        self.norm = RmsNorm(config.width, config.norm_eps)
        self.to_latent = Linear(config.width, 2 * config.latent_size, rngs=rngs)

    def __call__(self, x: Float[Array, "*blocks k width"]) -> Posterior:
        if not self.per_token:
            return self._moments(x)
        mean, log_std = self._moments(x[..., None, :])
        mean *= jax.lax.rsqrt(jnp.mean(mean**2, -1, keepdims=True))
        return Posterior(*(part.reshape(*x.shape[:-2], -1) for part in (mean, log_std)))

    def _moments(self, x: Array) -> Posterior:
        x = self.squeeze(self.token_layers(x).reshape(*x.shape[:-2], -1))
        moments = self.to_latent(self.norm(self.block_layers(x)))
        return Posterior(*jnp.split(moments.astype(jnp.float32), 2, axis=-1))


class Decoder(nnx.Module):
    def __init__(self, config: AutoencoderConfig, *, rngs: nnx.Rngs) -> None:
        self.parts, config = config.block_size if config.per_token else 1, config.coder
        self.from_latent = Linear(config.latent_size, config.width, rngs=rngs)
        self.block_layers = _stage(config, config.decoder_layers, rngs)
        self.expand = Linear(config.width, config.block_size * config.width, rngs=rngs)
        self.token_layers = _stage(config, config.decoder_layers, rngs)
        self.norm = RmsNorm(config.width, config.norm_eps)

    def __call__(self, z: Float[Array, "*blocks l"]) -> Float[Array, "*blocks k width"]:
        return self.finish(self.spread(z))

    def spread(self, z: Float[Array, "*blocks l"]) -> Float[Array, "*blocks k width"]:
        parts = z.reshape(*z.shape[:-1], self.parts, -1) if self.parts > 1 else z
        x = self.block_layers(self.from_latent(parts))
        return self.expand(x).reshape(*z.shape[:-1], -1, x.shape[-1])

    def finish(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        return self.norm(self.token_layers(x))


class BaseAutoencoder(nnx.Module):
    """What CALM and the trainer need of an autoencoder.

    A subclass sets `config`, and implements `encode`, `decode` and `loss`.
    """

    config: AutoencoderConfig

    @abc.abstractmethod
    def encode(self, tokens: Int[Array, "*batch n*k"]) -> Posterior:
        """The posterior of each of the `n` blocks, as [*batch, n, latent_size]."""

    @abc.abstractmethod
    def decode(self, latents: Float[Array, "*blocks l"]) -> Int[Array, "*blocks k"]:
        """The tokens of each latent vector."""

    @abc.abstractmethod
    def loss(
        self, tokens: Int[Array, "*batch n*k"], key: PRNGKeyArray, /, *, rows: Array | None = None
    ) -> tuple[Float[Array, "*batch n"], dict[str, Float[Array, "*batch n"]]]:
        """Each block's loss, and any metrics to log by name. For `rows`, see `Calm.loss`."""

    def codes(self) -> Float[Array, "vocab code"]:
        """Each token's part of a latent's mean, if the autoencoder codes `per_token`."""
        raise InputError(
            "A head that trains on tokens needs the built-in autoencoder. Use tiny-paper-calm."
        )

    def decode_lazily(self, latents: Float[Array, "n l"]) -> Reveal:
        """`reveal(rows, position)`, which equals `decode(latents)[rows, position]`.

        Samplers ask for few of the tokens, so a subclass may save work here.
        """
        tokens = self.decode(latents)
        return lambda rows, position: tokens[rows, position]

    def unstacked(self) -> Self:
        """The form that decodes fastest."""
        return self


class Autoencoder(BaseAutoencoder):
    """A variational autoencoder over blocks of K tokens. The decoder reuses the embedding.

    Parameters are float32, and `dtype` is what the layers compute in.

    >>> config = AutoencoderConfig(vocab_size=50, latent_size=8, width=16, feed_forward=32)
    >>> model = Autoencoder(config, rngs=nnx.Rngs(0))
    >>> posterior = model.encode(jnp.arange(12))
    >>> posterior.mean.shape, model.decode(posterior.mean).shape
    ((3, 8), (3, 4))
    """

    def __init__(
        self, config: AutoencoderConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.embedding = Embedding(config.vocab_size, config.width, dtype=dtype, rngs=rngs)
        self.encoder = Encoder(config, rngs=rngs)
        self.decoder = Decoder(config, rngs=rngs)

    def encode(self, tokens: Int[Array, "*batch n*k"]) -> Posterior:
        return self.encoder(self.embedding(into_blocks(tokens, self.config.block_size)))

    def codes(self) -> Float[Array, "vocab code"]:
        return self.encoder(self.embedding(jnp.arange(self.config.vocab_size)[:, None])).mean

    def decode(self, latents: Float[Array, "*blocks l"]) -> Int[Array, "*blocks k"]:
        """The likeliest token at each position, found without the full logits."""
        return self.likeliest(self.states(latents))

    def states(self, latents: Float[Array, "*blocks l"]) -> Float[Array, "*blocks k width"]:
        """The first half of `decode`, which is cheap beside the product with the vocabulary."""
        return self.decoder(latents.astype(self.embedding.dtype))

    def decode_lazily(self, latents: Float[Array, "n l"]) -> Reveal:
        """Runs the token layers and the vocabulary only for the tokens that are asked for."""
        spread = self.decoder.spread(latents.astype(self.embedding.dtype))
        return lambda rows, position: self.likeliest(self.decoder.finish(spread[rows, position]))

    def likeliest(self, states: Float[Array, "*positions width"]) -> Int[Array, "*positions"]:
        """The second half of `decode`."""
        return vocabulary.argmax(states, self.embedding.weight.as_table())

    def logits(self, latents: Float[Array, "*blocks l"]) -> Float[Array, "*blocks k vocab"]:
        """The decoder's full logits, for analysis."""
        return self.embedding.weight.matmul(self.states(latents), transposed=True)

    def corruption(
        self,
        key: PRNGKeyArray,
        tokens: Int[Array, "*batch n*k"],
        rows: Int[Array, "batch"] | None = None,
    ) -> Corruption:
        """Draws the noise and both dropout masks for `loss`. For `rows`, see `Calm.loss`."""
        config = self.config
        latent_shape = *into_blocks(tokens, config.block_size).shape[:-1], config.latent_size
        token_key, noise_key, latent_key = jax.random.split(key, 3)
        return Corruption(
            by_row(jax.random.uniform, token_key, tokens.shape, rows) >= config.token_dropout,
            by_row(jax.random.normal, noise_key, latent_shape, rows),
            by_row(jax.random.uniform, latent_key, latent_shape, rows) >= config.latent_dropout,
        )

    def loss(
        self,
        tokens: Int[Array, "*batch n*k"],
        corruption: Corruption | PRNGKeyArray,
        *,
        rows: Int[Array, "batch"] | None = None,
    ) -> tuple[Float[Array, "*batch n"], dict[str, Float[Array, "*batch n"]]]:
        """Each block's Σₖ cross-entropy + β Σⱼ max(λ, KLⱼ), and its parts by name.

        Args:
            tokens: Whole blocks.
            corruption: A random key, or the draws that `corruption` made from one.
            rows: With a key, as for `Calm.loss`.
        """
        if not isinstance(corruption, Corruption):
            corruption = self.corruption(corruption, tokens, rows)
        prediction, penalty, parts = self._terms(tokens, corruption)
        cross_entropy = vocabulary.cross_entropy(*prediction)
        return cross_entropy.sum(-1) + penalty, {"cross_entropy": cross_entropy.mean(-1), **parts}

    def summed_loss(
        self,
        tokens: Int[Array, "*batch n*k"],
        key: PRNGKeyArray,
        *,
        rows: Int[Array, "batch"] | None = None,
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """The sums of what `loss` gives, whose gradient computes no logit a second time."""
        prediction, penalty, parts = self._terms(tokens, self.corruption(key, tokens, rows))
        cross_entropy = vocabulary.summed_cross_entropy(*prediction, 1.0)
        sums = {name: part.sum() for name, part in parts.items()}
        sums["cross_entropy"] = cross_entropy / self.config.block_size
        return cross_entropy + penalty.sum(), sums

    def _terms(
        self, tokens: Array, corruption: Corruption
    ) -> tuple[vocabulary.Prediction, Array, dict[str, Array]]:
        """The decoder's prediction, each block's KL penalty, and the posterior's metrics."""
        config = self.config
        mean, log_std = self.encode(jnp.where(corruption.keep_tokens, tokens, 0))
        std = jnp.exp(log_std)
        latents = (mean + std * corruption.noise) / (1 - config.latent_dropout)
        prediction = vocabulary.Prediction(
            self.states(jnp.where(corruption.keep_latents, latents, 0)),
            self.embedding.weight.as_table(),
            into_blocks(tokens, config.block_size),
        )
        kl = (mean**2 + std**2 - 1) / 2 - log_std
        penalty = config.kl_weight * jnp.maximum(kl, config.kl_floor).sum(-1)
        return prediction, penalty, {"kl": kl.sum(-1), "std": std.mean(-1)}

"""FLOPs per token: two for each use of a matrix weight, and thrice that with its gradient."""

from calm_jax.layers.backbone import BackboneConfig
from calm_jax.models import AutoencoderConfig, CalmConfig


def _coder(config: AutoencoderConfig, layers: int, latents: int) -> int:
    """The weights that one block meets in the encoder or the decoder."""
    mlps = layers // 2 * (config.block_size + 1) * 3 * config.width * config.feed_forward
    return mlps + config.width * (config.block_size * config.width + latents)


def _encoder(config: AutoencoderConfig) -> int:
    return 2 * _coder(config, config.encoder_layers, 2 * config.latent_size)


def _decoder(config: AutoencoderConfig) -> int:
    logits = config.block_size * config.width * config.vocab_size
    return 2 * (_coder(config, config.decoder_layers, config.latent_size) + logits)


def _backbone(config: BackboneConfig, attended: int) -> int:
    """For one position that attends to this many."""
    kv_width = config.width * config.num_kv_heads // config.heads
    weights = config.width * (2 * config.width + 2 * kv_width + 3 * config.feed_forward)
    return 2 * config.layers * (weights + 2 * attended * config.width)


def _calm_trunk(config: CalmConfig, context: int) -> int:
    size = config.block_size
    return 4 * (size + 1) * config.backbone.width**2 + _backbone(config.backbone, context // size)


def autoencoder_flops(config: AutoencoderConfig) -> float:
    """To encode and decode."""
    return (_encoder(config) + _decoder(config)) / config.block_size


def calm_inference_flops(config: CalmConfig, autoencoder: AutoencoderConfig, window: int) -> float:
    """With a full window in the cache, as the paper counts."""
    head = config.head.sampling_flops(config.backbone.width, config.latent_size)
    return (_calm_trunk(config, window) + head + _decoder(autoencoder)) / config.block_size


def calm_training_flops(config: CalmConfig, autoencoder: AutoencoderConfig, window: int) -> float:
    """Causal attention reads half of the window on average."""
    head = config.head.training_flops(config.backbone.width, config.latent_size)
    return (
        3 * (_calm_trunk(config, window // 2) + head) + _encoder(autoencoder)
    ) / config.block_size

"""Training FLOPs per token: two for each use of a matrix weight, thrice that with a gradient."""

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


def _backbone(config: BackboneConfig, positions: int) -> int:
    """For one position. Causal attention reads half of the window on average."""
    kv_width = config.width * config.num_kv_heads // config.heads
    weights = config.width * (2 * config.width + 2 * kv_width + 3 * config.feed_forward)
    return 2 * config.layers * (weights + positions * config.width)


def autoencoder_training_flops(config: AutoencoderConfig) -> float:
    return 3 * (_encoder(config) + _decoder(config)) / config.block_size


def calm_training_flops(config: CalmConfig, autoencoder: AutoencoderConfig, window: int) -> float:
    size, width = config.block_size, config.backbone.width
    compressor = 2 * (size + 1) * 2 * width**2
    backbone = _backbone(config.backbone, window // size)
    head = config.head.training_flops(width, config.latent_size)
    return (3 * (compressor + backbone + head) + _encoder(autoencoder)) / size

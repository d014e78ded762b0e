# Seconds on a CPU, for a vocabulary of a few thousand. docs/reference/recipe.md gives the reasons.
model:
  kind: autoencoder
  block_size: 4
  latent_size: 32
  per_token: true
  width: 24
  encoder_layers: 0
  decoder_layers: 0
  token_dropout: 0
  latent_dropout: 0
  random_tokens: 0.1
  kl_weight: 0.01
data: {window: 256, batch_size: 8}
optimizer: {lr: 3e-2, warmup: 20, weight_decay: 0, decay_until: 1000}
steps: 1000
checkpoint_every: 500

# For hour-calm and day-calm, with a vocabulary of about 32,000. Untuned.
model:
  kind: autoencoder
  block_size: 4
  latent_size: 64
  per_token: true
  width: 64
  encoder_layers: 0
  decoder_layers: 0
  token_dropout: 0
  latent_dropout: 0
  random_tokens: 0.1
  kl_weight: 0.01
data: {window: 1024, batch_size: 64}
optimizer: {lr: 2e-2, warmup: 50, weight_decay: 0, decay_until: 4000}
steps: 4000
valid_every: 2000

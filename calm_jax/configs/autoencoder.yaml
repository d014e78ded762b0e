# The paper's autoencoder: 76M parameters with Llama 3's vocabulary.
model:
  kind: autoencoder
  block_size: 4
  latent_size: 128
  width: 512
  feed_forward: 1280
  token_dropout: 0.15
  latent_dropout: 0.15
  kl_weight: 0.001
  kl_floor: 0.5
data: {window: 2048, batch_size: 256}
optimizer: {lr: 3e-4, warmup: 1000}
steps: 30000
valid_every: 5000

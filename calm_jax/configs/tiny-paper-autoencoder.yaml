# The paper's recipe in minutes on a CPU, for a vocabulary of a few thousand.
model:
  kind: autoencoder
  block_size: 4
  latent_size: 32
  width: 128
  feed_forward: 320
  token_dropout: 0.1
  latent_dropout: 0.12
data: {window: 256, batch_size: 8}
optimizer: {lr: 2e-3, warmup: 100, decay_until: 1500}
steps: 1500
checkpoint_every: 500

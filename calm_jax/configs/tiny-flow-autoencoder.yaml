# Codes a block as a whole, for tiny-flow-calm.
model:
  kind: autoencoder
  block_size: 4
  latent_size: 32
  width: 64
  feed_forward: 160
  token_dropout: 0.1
  latent_dropout: 0.12
  kl_weight: 0.004
data: {window: 256, batch_size: 8}
optimizer: {muon: true, lr: 1.2e-2, warmup: 50, decay_until: 1000}
steps: 1000
checkpoint_every: 500

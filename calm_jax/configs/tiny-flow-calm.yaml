# A flow head on tiny-flow-autoencoder. Unlike tiny-calm, it takes any K and latent size.
model:
  kind: calm
  block_size: 4
  latent_size: 32
  token_loss: 1
  first_token: true
  backbone: {layers: 2, width: 128, feed_forward: 352, heads: 4}
  head: {kind: flow, blocks: 2, samples: 4, sampling_steps: 6, solver: euler}
data: {window: 256, batch_size: 8}
optimizer: {muon: true, lr: 8e-3, warmup: 50, decay_until: 2000}
steps: 2000
checkpoint_every: 500

# The paper's recipe at tiny-calm's size, on top of tiny-paper-autoencoder.
model:
  kind: calm
  block_size: 4
  latent_size: 32
  backbone: {layers: 2, width: 128, feed_forward: 352, heads: 4}
  head: {kind: energy, blocks: 2}
data: {window: 256, batch_size: 8}
optimizer: {lr: 2e-3, warmup: 100, decay_until: 3000}
steps: 3000
checkpoint_every: 500

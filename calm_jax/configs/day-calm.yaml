# About 120M parameters with a vocabulary of 32,768, and a day on one GPU. Untuned.
base: hour-calm
model:
  backbone: {layers: 10, width: 768, feed_forward: 2048, heads: 12}
data: {window: 1024, batch_size: 256}
optimizer: {lr: 1.5e-3, warmup: 500, decay_until: 80000}
steps: 80000
valid_every: 4000

# day-calm's backbone as a token model, with about as many training FLOPs. Untuned.
base: hour-transformer
model:
  backbone: {layers: 10, width: 768, feed_forward: 2048, heads: 12}
data: {window: 1024, batch_size: 256}
optimizer: {lr: 1.5e-3, warmup: 500, decay_until: 29000}
steps: 29000
valid_every: 4000

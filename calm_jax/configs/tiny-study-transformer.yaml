# The token model that tiny-study trains.
model:
  kind: transformer
  backbone: {layers: 2, width: 128, feed_forward: 352, heads: 4}
data: {window: 256, batch_size: 8}
optimizer: {muon: true, lr: 4e-3, warmup: 50, decay_until: 2000}
steps: 2000
checkpoint_every: 500

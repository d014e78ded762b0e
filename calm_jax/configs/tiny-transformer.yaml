# Minutes on a CPU: a token model on tiny-calm's backbone.
model:
  kind: transformer
  backbone: {layers: 2, width: 128, feed_forward: 352, heads: 4}
data: {window: 256, batch_size: 8}
optimizer: {lr: 2e-3, warmup: 100, decay_until: 3000}
steps: 3000
checkpoint_every: 500

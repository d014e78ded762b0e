# day-calm's backbone and tokens, as a block decoder. Untuned.
base: hour-block
model:
  backbone: {layers: 10, width: 768, feed_forward: 2048, heads: 12}
  decoder_width: 512
  decoder_feed_forward: 1536
data: {window: 1024, batch_size: 256}
optimizer: {lr: 1.5e-3, warmup: 500, decay_until: 80000}
steps: 80000
valid_every: 4000

# CALM-M's compressor and backbone under a block decoder as wide as its autoencoder. Untuned.
model:
  kind: block
  block_size: 4
  backbone: {layers: 16, width: 1024, feed_forward: 2752, heads: 16}
  decoder_layers: 2
  decoder_width: 512
  decoder_feed_forward: 1280
data: {window: 8192, batch_size: 256}
optimizer: {lr: 3e-4, warmup: 2000}
steps: 250000
valid_every: 5000
keep_every: 50000

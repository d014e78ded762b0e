# The paper's CALM-M: 372M parameters with Llama 3's vocabulary.
model:
  kind: calm
  block_size: 4
  latent_size: 128
  backbone: {layers: 16, width: 1024, feed_forward: 2752, heads: 16}
  head: {kind: energy, blocks: 4, samples: 8, targets: 100, alpha: 1.0}
data: {window: 8192, batch_size: 256}
optimizer: {lr: 3e-4, warmup: 2000}
steps: 250000
valid_every: 5000
keep_every: 50000

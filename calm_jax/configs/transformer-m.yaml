# The paper's token baseline on CALM-M's backbone: 465M parameters with Llama 3's vocabulary.
model:
  kind: transformer
  backbone: {layers: 16, width: 1024, feed_forward: 2752, heads: 16}
data: {window: 2048, batch_size: 1024}
optimizer: {lr: 3e-4, warmup: 2000}
steps: 250000
valid_every: 5000
keep_every: 50000

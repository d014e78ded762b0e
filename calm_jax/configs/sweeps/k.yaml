# K, the tokens in a block. A window has 2048 backbone positions, and a batch 2M tokens.
model: calm-s
autoencoder: autoencoder
grid:
  K:
    1: {block_size: 1, window: 2048, batch_size: 1024}
    2: {block_size: 2, window: 4096, batch_size: 512}
    4: {block_size: 4, window: 8192, batch_size: 256}
    8: {block_size: 8, window: 16384, batch_size: 128}
set: {eval.window: 2048}
tiny:
  grid:
    block_size: [1, 2, 4, 8]
  # K = 1 costs four times as much as the preset, so all get a third of its steps.
  set:
    steps: 1000
    decay_until: 1000
    autoencoder: {steps: 750, decay_until: 750}
    eval.samples: 4

# The model of the paper's ablations: 201M parameters with Llama 3's vocabulary.
base: calm-m
model:
  backbone: {layers: 12, width: 768, feed_forward: 2048}
  head: {blocks: 3}
steps: 50000

# Transformer-S: 281M parameters.
base: transformer-m
model:
  backbone: {layers: 12, width: 768, feed_forward: 2048}

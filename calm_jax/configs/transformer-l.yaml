# Transformer-L: 849M parameters.
base: transformer-m
model:
  backbone: {width: 1536, feed_forward: 4096}

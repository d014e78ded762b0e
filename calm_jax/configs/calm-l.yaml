# CALM-L: 735M parameters. The shape is inferred from the paper's parameter count.
base: calm-m
model:
  backbone: {width: 1536, feed_forward: 4096}

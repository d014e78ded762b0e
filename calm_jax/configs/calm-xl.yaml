# CALM-XL: 1.83B parameters. The shape is inferred from the paper's parameter count.
base: calm-m
model:
  backbone: {width: 2560, feed_forward: 6880}

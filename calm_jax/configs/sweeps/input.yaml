# What the backbone reads of a block.
model: calm-s
autoencoder: autoencoder
grid:
  input: [discrete, continuous, sum]

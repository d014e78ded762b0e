# N, the head's samples in the energy loss.
model: calm-s
autoencoder: autoencoder
grid:
  head.samples: [2, 4, 8, 12]

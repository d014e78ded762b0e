# α, the exponent of the energy loss. The paper's run at 0.75 diverged.
model: calm-s
autoencoder: autoencoder
grid:
  head.alpha: [0.75, 1, 1.25, 1.5, 1.75, 2]

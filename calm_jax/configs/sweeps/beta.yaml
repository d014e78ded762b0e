# β, the weight of the autoencoder's KL term.
model: calm-s
autoencoder: autoencoder
grid:
  autoencoder.kl_weight: [0.0001, 0.001, 0.01, 0.1]

# M, the posterior's samples in the energy loss.
model: calm-s
autoencoder: autoencoder
grid:
  head.targets: [1, 16, 100, 200]
set: {head.share_target_noise: false}  # as in the paper, where M sets each position's variance
tiny:
  set: {}

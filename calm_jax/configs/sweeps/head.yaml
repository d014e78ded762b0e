# The generative head.
model: calm-s
autoencoder: autoencoder
grid:
  head.kind: [energy, flow, diffusion]
set: {eval.samples: 4}  # a draw of the diffusion head takes 100 steps

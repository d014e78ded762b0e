modes: [attempts]
models:
  token: {train: tiny-transformer, overrides: steps=2}
  calm: {train: tiny-calm, autoencoder: tiny-autoencoder, questions: 50}
weights: [dense, awq3]
calibration: questions

# The same as hour-autoencoder, trained for longer. Untuned.
base: hour-autoencoder
optimizer: {decay_until: 20000}
steps: 20000

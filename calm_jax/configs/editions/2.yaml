# The keys that presets had up to their second edition. Runs and sweeps that began then keep them.
block-m: {remat: true}
calm-m: {remat: true}
transformer-m: {remat: true}
day-block: {remat: true}
day-calm: {remat: true}
day-transformer: {remat: true}
tiny-autoencoder: {model: {random_tokens: 0}}
hour-autoencoder: {model: {random_tokens: 0}}

# The autoencoder's regularisers, added one by one.
model: calm-s
autoencoder: autoencoder
grid:
  regularisers:
    none: {autoencoder: {kl_weight: 0, token_dropout: 0, latent_dropout: 0}}
    KL: {autoencoder: {kl_floor: 0, token_dropout: 0, latent_dropout: 0}}
    clipped KL: {autoencoder: {token_dropout: 0, latent_dropout: 0}}
    clipped KL and token dropout: {autoencoder: {latent_dropout: 0}}
    clipped KL and latent dropout: {autoencoder: {token_dropout: 0}}
    clipped KL and both: {}

# l, the latent size. A larger latent takes more dropout.
model: calm-s
autoencoder: autoencoder
grid:
  l:
    32: {latent_size: 32, autoencoder: {token_dropout: 0.05, latent_dropout: 0.05}}
    64: {latent_size: 64, autoencoder: {token_dropout: 0.1, latent_dropout: 0.1}}
    128: {latent_size: 128}
    256: {latent_size: 256, autoencoder: {token_dropout: 0.2, latent_dropout: 0.2}}
tiny:
  grid:
    l:
      16: {latent_size: 16, autoencoder: {token_dropout: 0.05, latent_dropout: 0.05}}
      32: {latent_size: 32}
      64: {latent_size: 64, autoencoder: {token_dropout: 0.15, latent_dropout: 0.15}}
      128: {latent_size: 128, autoencoder: {token_dropout: 0.2, latent_dropout: 0.2}}

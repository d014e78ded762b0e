# What each part of tiny-flow-calm contributes: `calm sweep benchmarks/recipe.yaml`.
# Every point but the first gives up a part, at half the preset's length.
model: tiny-flow-calm
autoencoder: tiny-flow-autoencoder
set: {steps: 1000, decay_until: 1000, eval.samples: 4}
grid:
  change:
    none: {}
    no first token: {first_token: false}
    no first token or token loss: {first_token: false, token_loss: 0}
    energy head: {head: {kind: energy, samples: 8}, lr: 2e-3}
    AdamW: {muon: false, lr: 4e-3}
    constant rate: {decay_until: null}
    8 samples: {head.samples: 8}
    the paper's autoencoder:
      autoencoder:
        {width: 128, feed_forward: 320, kl_weight: 0.001, muon: false, lr: 2e-3, warmup: 100,
         steps: 1500, decay_until: 1500}

# Minutes on a CPU, with no download: it trains a token model and a CALM model to add.
task: addition
shots: 0
max_new_tokens: 8
questions: 120
tuning_questions: 40
memory: 2MiB  # too little for the dense CALM model
deadline: 0.05
attempts: 8
max_attempts: 64
models:
  token:
    train: tiny-study-transformer
    # The last digit of a sum is learnt suddenly, at a step that rounding errors can move by hundreds.
    # Many heads and a low rate bring that before step 1,000, long before the rate decays.
    overrides: layers=1 heads=8 width=64 feed_forward=176 window=64 batch_size=16 muon=false lr=1.3e-3 b2=0.99 warmup=100 steps=3000 decay_until=3000
    questions: 7500
    vocab_size: 279  # the words of the prompt, and single digits
  calm:
    train: tiny-paper-calm
    overrides: head.kind=flow sampling_steps=4 width=96 feed_forward=256 latent_size=16 window=64 batch_size=16 lr=4e-3 steps=2500 decay_until=2500
    autoencoder: tiny-paper-autoencoder
    autoencoder_overrides: width=48 feed_forward=96 latent_size=16 window=64 lr=5e-3 steps=500 decay_until=500
    questions: 7500
    vocab_size: 279
weights: [dense, rtn4]
selectors: [majority, confidence]

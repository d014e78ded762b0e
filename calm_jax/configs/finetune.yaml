# A gentle recipe for --init, which supplies the model.
data: {window: 512, batch_size: 8}
optimizer: {lr: 5e-5, warmup: 20}
steps: 500
checkpoint_every: 100

# Attempts of about 350 tokens, whose caches take most of the memory. It trains its own models.
task: multiplication
style: steps
shots: 0
questions: 200
tuning_questions: 40
dtype: bfloat16
modes: [resources]
max_attempts: 1024  # this and batch_size are beyond what the budget allows
batch_size: 512
models:
  # Each stops where a greedy attempt gets about 60% of the tuning questions right. Accuracy rises
  # steeply there, so another machine's rounding may move it a long way.
  token:
    train: tiny-transformer
    overrides: window=608 batch_size=4 dtype=null steps=1200 decay_until=1200
    questions: 20000
    vocab_size: 260  # single bytes
  block:
    train: tiny-block
    overrides: window=608 batch_size=4 dtype=null steps=2000 decay_until=2000 decoder_width=128
    questions: 20000
    vocab_size: 260
selectors: [majority, weighted, confidence, lowest_window, tail]
cases:
  long-attempts:
    memory: 3.75MiB
    deadline: 0.75
    kv: [exact, k4v2]
    decoding:
      whole: {temperature: 0.4}
      pruned: {temperature: 0.4, strategy: prune}
  one-greedy-attempt:
    modes: [attempts]
    attempts: 1
    kv: [exact, k4v2]
    decoding: {temperature: 0}

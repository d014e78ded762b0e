# The budget leaves the dense model in float32, as on a CPU, room for only a few attempts.
task: addition
shots: 8  # a prompt long enough that KIVI's layout quantizes most of it
max_new_tokens: 6
questions: 60
tuning_questions: 15
memory: 550MiB
deadline: 1.5
attempts: 4
max_attempts: 32
batch_size: 16
dtype: float32
models:
  smollm2: HuggingFaceTB/SmolLM2-135M-Instruct
weights: [dense, lossless, rtn4]
kv: [exact, k4v4, k4v2, k2v4]
decoding: {temperature: 0.7}
selectors: [majority, weighted, confidence]

# Where compression could pay, for SmolLM2-135M. Its bfloat16 weights take 257 MiB.
task: addition
shots: 5
max_new_tokens: 8
questions: 200
tuning_questions: 40
dtype: bfloat16
modes: [resources]
deadline: 1
max_attempts: 1024  # this and batch_size are beyond what the budgets allow on two cores
batch_size: 512
models:
  smollm2: HuggingFaceTB/SmolLM2-135M-Instruct
weights: [dense, lossless, rtn8, gptq4]
calibration: questions
decoding: {temperature: 0.7}
selectors: [majority, weighted, confidence]
cases:
  everything-fits: {memory: 512MiB}
  dense-barely-fits: {memory: 266MiB}
  dense-does-not-fit: {memory: 250MiB}
  caches-fill-the-rest: {memory: 266MiB, weights: [dense], kv: [exact, k8v4-tokenwise]}
  caches-dominate: {memory: 208MiB, deadline: 3, weights: [gptq4], kv: [exact, k8v4-tokenwise]}
  one-greedy-attempt:
    modes: [attempts]
    attempts: 1
    deadline: null
    weights: [dense, rtn8, gptq4]
    decoding: {temperature: 0}

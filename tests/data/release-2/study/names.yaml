task: task.jsonl
questions: 3
tuning_questions: 2
shots: 1
seed: 3
memory: 2MiB
deadline: 1
models: [lossless]
cases:
  plain: {kv: [exact, k4v2-r128, k8v4-tokenwise], modes: [attempts]}
  chat: {system_prompt: Be brief., thinking: false, template: frame.txt, dtype: bfloat16}
  judged: {grader: exact, verifier: lossless, selectors: [majority, first, verifier]}
  compressed: {weights: [lossless+offload, rtn8, gptq4], calibration: frame.txt, modes: [attempts]}
  decoded:
    modes: [resources]
    decoding:
      first: {strategy: search, temperature: 1/3, top_k: 5, top_p: 0.9, beam: 3, batch_size: 4}
      second: {by_token: true, min_p: 0.1, max_new_tokens: 9, thinking_budget: 4, style: direct}
      third: {semantic: 4, random_neighbours: true}

task: task.jsonl
questions: 2
tuning_questions: 2
attempts: 2
max_new_tokens: 4
models: [lossless]
decoding: {temperature: 0.7, min_p: 0.1}

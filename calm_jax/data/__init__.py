"""Token shards: preparing them, and reading them for training and evaluation."""

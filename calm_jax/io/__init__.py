"""Stored models: our runs, and checkpoints in the original's format and Hugging Face's."""

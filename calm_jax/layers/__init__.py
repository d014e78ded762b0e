"""Layers, up to the Llama backbone. Each computes in the dtype of its input."""

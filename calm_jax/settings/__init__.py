"""Every setting of every workflow, declared once. Nothing here imports JAX or NumPy."""

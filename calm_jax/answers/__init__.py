"""Repeated attempts, without JAX: tasks, graders, banks, selectors and statistics."""

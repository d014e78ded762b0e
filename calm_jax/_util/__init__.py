"""Plumbing: paths, progress, configs and results."""

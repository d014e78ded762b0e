"""Scores and costs of a model."""

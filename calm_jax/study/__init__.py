"""Draws banks of attempts from a model."""

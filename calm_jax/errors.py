"""The errors that a user can act on."""

__all__ = ["InputError", "Interrupted", "TrainingError"]


class InputError(ValueError):
    """A file, option or config is wrong. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """A run cannot go on. Its checkpoints are intact."""


class Interrupted(Exception):
    """A run was asked to stop, and saved first."""

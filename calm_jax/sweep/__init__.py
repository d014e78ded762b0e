"""Grids of training runs, scored and set side by side."""

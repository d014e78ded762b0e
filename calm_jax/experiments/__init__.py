"""What sweeps and studies share: a grid of cells, and a folder that keeps their results."""

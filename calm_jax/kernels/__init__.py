"""Hot operations, a folder each: `api` chooses among a reference and the tuned forms."""

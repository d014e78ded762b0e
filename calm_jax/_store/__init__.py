"""How everything that calm-jax stores is written, locked, identified and migrated."""

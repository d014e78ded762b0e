"""Array types, the device mesh and the sharding rules."""

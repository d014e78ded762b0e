"""Estimates from configs alone: FLOPs, memory, and what the chips offer."""

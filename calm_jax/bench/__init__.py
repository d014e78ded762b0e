"""Benchmarks. Each times its contenders warm and interleaved, in one process."""

"""What the C++ kernels share: their build, their threads, and their way into XLA."""

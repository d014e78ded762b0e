"""Makes models smaller: lossless coding and quantization of weights, and bit allocation."""

"""GPU kernels as the threads of a warp see them, for every NVIDIA card from Ampere on.

The tensor cores' `mma` takes each operand from the registers of 32 threads. The order of the terms
in a sum is free, so a thread can load any 16 bytes, unpack them where they are, and hand them over.
Pallas's arrays cannot express that without moving numbers between threads. So these kernels are
Pallas kernels whose arrays are single registers, with a few instructions of their own.
"""

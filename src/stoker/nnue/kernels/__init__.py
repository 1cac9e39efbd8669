"""The network's kernels in C and Triton, and their PyTorch reference."""

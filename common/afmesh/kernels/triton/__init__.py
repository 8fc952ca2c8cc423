"""Triton twins of the reference kernels, and the kernels that move frames."""

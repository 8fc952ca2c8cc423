"""The operations that models are made of: plain torch in `reference`, and a Triton twin of each for CUDA."""

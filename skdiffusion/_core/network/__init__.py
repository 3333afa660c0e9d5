"""The diffusion network, and its ways to infer what is not observed."""

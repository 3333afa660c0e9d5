"""Sequential Monte Carlo: the particle filters."""

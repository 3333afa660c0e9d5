"""Mathematics that knows no model: Gaussians, products, k-means and optimisers."""

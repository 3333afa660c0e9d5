"""Fisher scores of patches of sequences, and the ridge regression on them."""

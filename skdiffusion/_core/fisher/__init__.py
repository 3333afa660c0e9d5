"""Fisher scores of sequences, and the ridge and the clusters that use them."""

"""Clustering of whole sequences."""

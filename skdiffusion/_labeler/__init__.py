"""A label for every frame: classifiers of windows, joined and smoothed by an HMM."""

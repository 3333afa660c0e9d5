"""Hidden Markov models: the `estimator`, and its `blueprint`."""

"""A linear network in closed form: canonical `variates` of `windows` of frames."""

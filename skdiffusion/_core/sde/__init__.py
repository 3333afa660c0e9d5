"""One step of a diffusion, which networks and switching diffusions share."""

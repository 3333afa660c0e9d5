"""Where training starts: `network` chooses, among `subspace` fits and `oscillators`."""

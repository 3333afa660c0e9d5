"""What all densities share: the way from X to a core model, and back."""

"""One file for each public density, and what they share."""

"""The views of a bank: each scores the classes from one aspect of a sequence."""

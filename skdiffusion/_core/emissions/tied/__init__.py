"""Families whose states share parameters.

`ties` has the arithmetic, `mixture` and `student` tie some parameters of those
families, and `whole` ties all of any family's.
"""

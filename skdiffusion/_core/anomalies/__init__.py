"""How odd the frames and the recordings of some sequences are.

`views` measures each frame of each feature in several ways, most of them by the
`nearest` patch of the training data. `scores` joins those measures, on the scale that
they have in held-out data.
"""

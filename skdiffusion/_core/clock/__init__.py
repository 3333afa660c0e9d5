"""A network with a hidden clock.

    frame = mean_path(clock) + slow units + noise(clock)

The *clock* moves forward at a hidden speed, over a grid of *points*. It runs once from
a sequence's beginning to its end or, if it is *cyclic*, round and round. The *slow
units* are Ornstein-Uhlenbeck processes, which absorb a subject's offsets.

`filter` keeps one Gaussian of the slow units for each point, and `space` runs it on
sequences. `model` trains one class, and `paths` describes and draws frames. What all
classes share is their `course`.
"""

"""The recursions over a `Chain`, at a cost proportional to its number of arcs.

They take the frames' log densities, of shape ``(n_states, n_frames)``, and the offsets
of the sequences. `forward_backward` sums over paths: by `dense` or `scaled` where that
is exact, and else by `log_space`. `viterbi` finds the best path.
"""

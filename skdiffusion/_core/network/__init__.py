"""The diffusion network.

`model` is the network as training sees it, and `params` its parameters. `state_space`
writes them, on some sequences, as one record. The engines are functions of that record:
`kalman`, `gaussian` and `particles`, of which `batched` speeds up the plain case.
`infer` chooses among them, and `statistics` makes EM's E-step of their results.

A new term of the drift that is linear in its parameters is a regressor of
`sde.standard_form`. It reaches the engines through `sde.transitions.tabulate`, and its
column of the sufficient statistics is placed by `statistics._select`. `batched` knows
only the plain case, so `infer.choose` must keep any new option away from it.
"""

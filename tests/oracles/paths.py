"""A Markov chain's answers, from a list of all its paths or from plain logarithms.

`log_density` has one row a frame and one column a state. `exits` is each state's
probability of ending the sequence, or None where the length is given.
"""

from itertools import product
from types import SimpleNamespace

import numpy as np
from scipy.special import logsumexp


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, dtype=float))


def all_paths(start, transitions, exits, n_frames, *, ended=True):
    """Return every path of states, and the logarithm of its prior probability."""
    paths = np.array(list(product(range(len(start)), repeat=n_frames)))
    log_prior = log(start)[paths[:, 0]]
    log_prior += log(transitions)[paths[:, :-1], paths[:, 1:]].sum(axis=1)
    if exits is not None:
        log_prior += log(1 - np.asarray(exits))[paths[:, :-1]].sum(axis=1)
        if ended:
            log_prior += log(exits)[paths[:, -1]]
    return paths, log_prior


def enumerated(start, transitions, exits, log_density, known=None, *, ended=True):
    """Sum and maximise over the paths that agree with the `known` states."""
    n_frames, n_states = log_density.shape
    paths, joint = all_paths(start, transitions, exits, n_frames, ended=ended)
    joint += log_density[np.arange(n_frames), paths].sum(axis=1)
    if known is not None:
        joint[((paths != known) & (known >= 0)).any(axis=1)] = -np.inf
    total = logsumexp(joint)
    shares = np.exp(joint - total) if total > -np.inf else np.zeros(len(paths))
    visits = np.eye(n_states)[paths]
    return SimpleNamespace(
        log_likelihood=total,
        states=np.einsum("p,pts->ts", shares, visits),
        arcs=np.einsum("p,pti,ptj->ij", shares, visits[:, :-1], visits[:, 1:]),
        best_path=paths[joint.argmax()],
        best_score=joint.max(),
        paths=paths,
        shares=shares,
    )


def filtered(start, transitions, exits, log_density, known=None):
    """Return each frame's state probabilities, and log density, given its past."""
    prefixes = [
        enumerated(
            start,
            transitions,
            exits,
            log_density[:stop],
            None if known is None else known[:stop],
            ended=False,
        )
        for stop in range(1, len(log_density) + 1)
    ]
    totals = [prefix.log_likelihood for prefix in prefixes]
    return np.array([own.states[-1] for own in prefixes]), np.diff(totals, prepend=0)


def log_likelihood(start, transitions, log_density):
    """Multiply the frames' matrices in logarithms, in pairs, for a long sequence."""
    matrices = log(transitions) + log_density[:, None, :]
    matrices[0] = log(start) + log_density[0]
    while len(matrices) > 1:
        even = len(matrices) // 2 * 2
        terms = matrices[0:even:2, :, :, None] + matrices[1:even:2, None]
        products = np.logaddexp.reduce(terms, axis=2)
        matrices = np.concatenate([products, matrices[even:]])
    return logsumexp(matrices[0, 0])


def with_covariates(start, logits, log_density):
    """Return every path and its joint log density; `logits` has a matrix a frame."""
    n_frames, n_states = log_density.shape
    paths = np.array(list(product(range(n_states), repeat=n_frames)))
    log_moves = logits - logsumexp(logits, axis=2, keepdims=True)
    joint = log(start)[paths[:, 0]] + log_density[np.arange(n_frames), paths].sum(1)
    joint += log_moves[np.arange(1, n_frames), paths[:, :-1], paths[:, 1:]].sum(axis=1)
    return paths, joint

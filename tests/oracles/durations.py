"""An HMM with minimum durations, from a list of all paths through its own states.

`log_density` has one row a frame and one column a state. A start of None means that
the chain had been running for long.
"""

from itertools import product
from types import SimpleNamespace

import numpy as np


def successors(transitions, durations, state, age):
    """Yield what may follow a state that has lasted for `age` frames."""
    if age < durations[state]:
        yield state, age + 1, 1.0
        return
    for other, chance in enumerate(transitions[state]):
        yield other, age if other == state else 1, chance


def long_run(transitions, durations):
    """Return the limit of the probability of each state and age."""
    pairs = [(i, age + 1) for i, last in enumerate(durations) for age in range(last)]
    step = np.eye(len(pairs)) / 2
    for row, pair in enumerate(pairs):
        for *following, chance in successors(transitions, durations, *pair):
            step[row, pairs.index(tuple(following))] += chance / 2
    for _ in range(50):
        step = step @ step
        step /= step.sum(axis=1, keepdims=True)
    return dict(zip(pairs, step[0], strict=True))


def enumerated(start, transitions, exits, durations, log_density, *, ended=True):
    """Sum and maximise over all paths, and all ages of the first state."""
    n_frames, n_states = log_density.shape
    firsts = (
        long_run(transitions, durations)
        if start is None
        else {(state, 1): chance for state, chance in enumerate(start)}
    )
    rows = []
    for (first, age), prior in firsts.items():
        for rest in product(range(n_states), repeat=n_frames - 1):
            path, lasted, chance = (first, *rest), age, prior
            choices = np.zeros((n_states, n_states))
            for before, after in zip(path, rest, strict=False):
                if lasted < durations[before]:
                    chance *= before == after
                else:
                    chance *= transitions[before, after]
                    chance *= 1 if exits is None else 1 - exits[before]
                    choices[before, after] += 1
                lasted = lasted + 1 if before == after else 1
            if exits is not None and ended:
                chance *= exits[path[-1]] * (lasted >= durations[path[-1]])
            rows.append((path, chance, choices))
    paths, joint, choices = map(np.array, zip(*rows, strict=True))
    joint = joint * np.exp(log_density[np.arange(n_frames), paths].sum(axis=1))
    shares = joint / joint.sum()
    return SimpleNamespace(
        log_likelihood=np.log(joint.sum()),
        states=np.einsum("p,pts->ts", shares, np.eye(n_states)[paths]),
        choices=np.einsum("p,pij->ij", shares, choices),
        best_path=paths[joint.argmax()],
        best_score=np.log(joint.max()),
    )

"""The loss of a bank's calibrator, one sequence at a time."""

import math

TRUST_STD = 0.5
SCALE_STD = 0.6


def loss(weights, defaults, evidence, labels, counts):
    """Return the loss at some weights, with the best common scale for them.

    ``evidence[name][i][k]`` is what a source says of sequence i and class k. A source
    without a weight counts once.
    """
    total = 0.0
    for i, (label, count) in enumerate(zip(labels, counts, strict=True)):
        rows = [
            [weights.get(name, 1.0) * value for value in table[i]]
            for name, table in evidence.items()
        ]
        odds = [math.exp(sum(column)) for column in zip(*rows, strict=True)]
        total -= count * math.log(odds[label] / sum(odds))
    ratios = [weights[name] / defaults[name] for name in defaults]
    return total + min(penalty(ratios, step / 1000) for step in range(-4000, 4000))


def penalty(ratios, log_scale):
    trusts = [ratio / math.exp(log_scale) for ratio in ratios]
    squares = sum(((trust - 1) / TRUST_STD) ** 2 for trust in trusts)
    return (squares + (log_scale / SCALE_STD) ** 2) / 2

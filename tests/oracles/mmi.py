"""The objective of maximum mutual information (MMI), one sequence at a time.

Its numbers are stated here again, so that a change of the recipe does not go unseen.
"""

import math

INVERSE_TEMPERATURE = 8.0
MARGIN = 2.0
PENALTY = 0.1
N_RIVALS = 3
LEAST_LOG_POSTERIOR = -6.0


def log_posteriors(scores, x, label, priors):
    """Return those of one sequence, with its own class handicapped by the margin."""
    n_frames = sum(not all(math.isnan(value) for value in frame) for frame in x)
    factor = INVERSE_TEMPERATURE / n_frames / math.sqrt(len(x[0]))
    logits = [
        factor * score + math.log(prior) - (MARGIN if k == label else 0.0)
        for k, (score, prior) in enumerate(zip(scores, priors, strict=True))
    ]
    top = max(logits)
    log_total = top + math.log(sum(math.exp(logit - top) for logit in logits))
    return [logit - log_total for logit in logits]


def objective(scores, X, y, weights, displacement):
    """Return the weighted log posteriors of the labels, less the penalty."""
    priors = class_shares(y, weights)
    total = -PENALTY / 2 * sum(step**2 for step in displacement)
    for row, x, label, weight in zip(scores, X, y, weights, strict=True):
        total += weight * log_posteriors(row, x, label, priors)[label]
    return total


def pruned(scores, first_scores, X, y, weights):
    """Return the scores, in which a class that is out of a contest keeps its first."""
    priors, result = class_shares(y, weights), []
    for row, first, x, label in zip(scores, first_scores, X, y, strict=True):
        start = log_posteriors(first, x, label, priors)
        others = sorted(set(range(len(row))) - {label}, key=lambda k: -start[k])
        rivals = [k for k in others[:N_RIVALS] if start[k] >= LEAST_LOG_POSTERIOR]
        contest = [label, *rivals] if rivals else []
        result.append([row[k] if k in contest else first[k] for k in range(len(row))])
    return result


def class_shares(y, weights):
    totals = [0.0] * (max(y) + 1)
    for label, weight in zip(y, weights, strict=True):
        totals[label] += weight
    return [total / sum(totals) for total in totals]

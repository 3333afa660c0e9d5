"""What a name gets when it is exported: its public path, and shared documentation.

A line ``{name}`` in the docstring of a public class or method stands for the passage of
that name. One that begins with "takes" opens the section of parameters.
"""

import inspect
import re
from textwrap import indent
from typing import Any

_PASSAGES = {
    "takes_sequences": """\
Parameters
----------
X : list of array-like of shape (n_frames, n_features)
    The sequences.""",
    "takes_sequences_with_gaps": """\
Parameters
----------
X : list of array-like of shape (n_frames, n_features)
    The sequences. NaN marks a missing entry.""",
    "takes_recordings": """\
Parameters
----------
X : list of array-like of shape (n_frames, n_features)
    The recordings.""",
    "takes_sequences_or_table": """\
Parameters
----------
X : sequences
    Each of shape (n_frames, n_features).""",
    "takes_names_and_returns_names": """\
Parameters
----------
input_features : array-like of str, default=None
    By default `feature_names_in_`, or else "x0", "x1" and so on.

Returns
-------
ndarray of str objects""",
    "takes_frame_and_time": """\
Parameters
----------
frame : array-like of shape (n_features,)
    With NaN, or a mask, where an entry is missing.
time : number, datetime or timedelta, default=None
    Its time. Needed if, and only if, the model has ``dt="index"``, or was
    fitted on unevenly spaced dates.""",
    "takes_training_data": """Parameters
----------
X : list of array-like of shape (n_frames, n_features)
    The sequences of the fit.
sample_weight : array-like of shape (n_sequences,), default=None
    Their weights in the fit.""",
    "ignored_y": """\
y : ignored
    There for pipelines.""",
    "ax": """\
ax : matplotlib Axes, default=None
    Where to draw. None makes a new figure.""",
    "returns_self": """\
Returns
-------
self""",
    "returns_fitted": """\
Returns
-------
self : estimator
    Fitted; or, if an error is raised, as it was before.""",
    "column_attributes": """\
n_features_in_ : int
    The number of columns of each sequence.
feature_names_in_ : ndarray of shape (n_features,)
    Their names, if the sequences were DataFrames whose column names are strings.""",
    "training_attributes": """\
history_ : ndarray of shape (n_iter,)
    The objective after each iteration: the log-likelihood plus the log prior,
    divided by the total weight of the sequences.
validation_history_ : ndarray of shape (n_iter,) or (0,)
    The `score` of the held-out sequences after each iteration.
n_iter_ : int
    The number of iterations of the best restart.
converged_ : bool
    Whether `tol` or `early_stopping` ended it.
{column_attributes}""",
    "training_parameters": """\
max_iter : int, default=1000
    The most iterations. With 0, the model stays at its start values.
tol : float or "auto", default="auto"
    With "auto", training stops when the rate at which the gains shrink shows that
    little is left to gain, and slow EM is accelerated. With a number, it stops when
    an iteration gains less than this in the objective, per frame. With 0 it runs
    exactly `max_iter` iterations.
n_iter_no_change : int, default=5
    How many iterations are judged together, with ``tol="auto"`` or a noisy
    objective, and how many `early_stopping` waits for a better held-out score.
n_init : int, default=1
    The number of restarts, of which the best is kept.
warm_start : bool, default=False
    Whether `fit` goes on from the fitted parameters.
learning_rate : float, default=0.05
    The first step size of ``solver="gradient"``, in units of the model's noise.
batch_size : int, default=32
    The number of sequences in one step of ``solver="gradient"``.
criterion : callable, default=None
    What a gradient solver maximises in place of the summed log-likelihood.
    ``criterion(log_likelihoods, sample_weight)`` gets one entry for each training
    sequence, and returns a number and its derivative for each log-likelihood.
early_stopping : bool, default=False
    Whether to keep the parameters that score best on held-out sequences.
validation_fraction : float, default=None
    The share of the sequences that is held out and scored after each iteration.
    None means none, or 0.1 with `early_stopping`.
callback : callable, default=None
    Called after each iteration with a copy of the estimator as fitted so far.
    Training ends if it returns true.
random_state : int, RandomState instance or None, default=None
    Fixes the start, the batches and all Monte Carlo noise.
n_jobs : int, default=None
    The number of threads. It does not change any result.
verbose : int, default=0
    Whether to show a progress bar over the iterations of each start.""",
}


def publish(namespace: dict[str, Any]) -> None:
    """Fill in the docstrings, and name each export by its package, so files can move.

    pickle and skops store a class as its ``__module__`` and its name. `inspect` looks
    for the source there too, so it finds that of the methods but not of a whole class.
    """
    for public in map(namespace.__getitem__, namespace["__all__"]):
        public.__module__ = namespace["__name__"]
        members = [member for _, member in inspect.getmembers(public, callable)]
        for member in public, *members:
            # A class method, or one under `available_if`, wraps the function.
            own = inspect.unwrap(getattr(member, "__func__", member))
            if own.__doc__ and (filled := _filled(own.__doc__)) != own.__doc__:
                own.__doc__ = filled


def _filled(text: str) -> str:
    return re.sub(
        r"(?m)^( *)\{(\w+)\}$", lambda m: indent(_filled(_PASSAGES[m[2]]), m[1]), text
    )

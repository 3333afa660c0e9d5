"""The parts of the densities' docstrings that are the same for all of them."""

from __future__ import annotations

from textwrap import indent
from typing import TypeVar

Class = TypeVar("Class", bound=type)

_PARAMETERS = """\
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
    Whether to show a progress bar over the iterations of each start."""

_ATTRIBUTES = """\
history_ : ndarray of shape (n_iter,)
    The objective after each iteration: the log-likelihood plus the log prior,
    divided by the total weight of the sequences.
validation_history_ : ndarray of shape (n_iter,) or (0,)
    The `score` of the held-out sequences after each iteration.
n_iter_ : int
    The number of iterations of the best restart.
converged_ : bool
    Whether `tol` or `early_stopping` ended it.
n_features_in_ : int
    The number of columns of each sequence.
feature_names_in_ : ndarray of shape (n_columns,)
    Their names, if the sequences were DataFrames."""


def with_training_docs(cls: Class) -> Class:
    """Fill in ``{training_parameters}`` and ``{training_attributes}``."""
    doc = cls.__doc__ or ""
    for name, text in ("parameters", _PARAMETERS), ("attributes", _ATTRIBUTES):
        mark = f"{{training_{name}}}"
        margin = doc.partition(mark)[0].rpartition("\n")[2]
        doc = doc.replace(margin + mark, indent(text, margin))
    cls.__doc__ = doc
    return cls

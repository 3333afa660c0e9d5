"""Compile all that a stored model needs, so that later processes compile nothing.

    python -m skdiffusion.compile model.joblib examples.joblib

Numba compiles a loop for the types that it is called with, so the model is asked every
kind of question about the examples, and about copies of them that take other routes
through the code. Opening a stored object can run any code, so open only your own.
"""

from __future__ import annotations

import argparse
import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline

from skdiffusion._core.runtime import cache
from skdiffusion._core.runtime.target import CPU_NAME, NUMBA_SETTINGS, WIDTH
from skdiffusion._core.runtime.threads import LONG
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._live import online_filter

# Other methods, such as `predict_proba` and `explain`, run the same loops as these.
_METHODS = (
    "predict",
    "transform",
    "score_samples",
    "score_frames",
    "score_classes",
    "score_novelty",
    "decode",
    "filter",
    "smooth",
    "impute",
    "residuals",
)
_REFUSALS = ValueError, TypeError, AttributeError, NotImplementedError
_N_TOGETHER = 20  # more than a SIMD vector has lanes
_N_LIVE = 300  # frames; a bank asks its other views only late in a word
_VERY_LONG = 500_000  # frames
_OUTLIER = 1e9  # times a value, so that probabilities underflow


def _main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m skdiffusion.compile",
        description="Compile what a stored model needs, and keep it on disk.",
    )
    parser.add_argument("model", type=Path, help="stored by pickle, joblib or skops")
    parser.add_argument("examples", type=Path, help="a few sequences, stored likewise")
    files = parser.parse_args(arguments)
    if missing := [str(file) for file in vars(files).values() if not file.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the faults that the copies were given
        answered = _exercise(_load(files.model), _load(files.examples))
        _exercise_rare_routes()
    if cache.UNSAVED:
        sys.exit(
            f"{len(cache.UNSAVED)} compiled loops could not be stored. Set "
            "NUMBA_CACHE_DIR to a folder that can be written, and has room."
        )
    print(f"Compiled for {CPU_NAME} with {WIDTH} lanes: {', '.join(answered)}.")
    if NUMBA_SETTINGS["CPU_NAME"] is None or NUMBA_SETTINGS["CPU_FEATURES"] is None:
        print(
            "Another kind of processor will compile again. To prevent that, set "
            'NUMBA_CPU_NAME and NUMBA_CPU_FEATURES="", both here and there.'
        )


def _load(file: Path) -> Any:
    if file.suffix != ".skops":
        return joblib.load(file)
    import skops.io

    return skops.io.load(file, trusted=skops.io.get_untrusted_types(file=file))


def _exercise(model: Any, X: Any) -> list[str]:
    """Ask all that the model can answer, and return the names of those methods."""
    model = getattr(model, "best_estimator_", model)
    questions = dict(_questions(model))
    if not questions:
        raise TypeError(f"Expected a fitted model, got a {type(model).__name__}.")
    # Its main method must take the examples as they are, or the rest would mean little.
    next(iter(questions.values()))(X)
    answered = set()
    for batch in _batches(list(X)):
        for name, ask in questions.items():
            with suppress(*_REFUSALS):  # then production is refused too
                ask(batch)
                answered.add(name)
    if isinstance(model, Pipeline):  # whose last step has methods that it lacks
        answered.update(
            _exercise(model[-1], model[:-1].transform(X) if model[:-1] else X)
        )
    return sorted(answered)


def _exercise_rare_routes() -> None:
    """Take a chain of states where no examples can be relied on to take it.

    An underflow calls for exact recursions, and a very long sequence is cut into
    pieces. All models share the code of both.
    """
    steps = np.repeat([0.0, 1.0], 500)[:, None]
    cases = {"left-to-right": steps[::-1], "ergodic": np.resize(steps, (_VERY_LONG, 1))}
    for topology, x in cases.items():
        hmm = HMMDensity(2, topology=topology, max_iter=1).fit([steps])
        for ask in hmm.score_samples, hmm.decode, hmm.smooth, hmm.partial_fit:
            ask([x])


def _questions(model: Any) -> Iterator[tuple[str, Callable[[Any], object]]]:
    for name in _METHODS:
        if hasattr(model, name):
            yield name, getattr(model, name)
    if hasattr(model, "forecast"):
        yield "forecast", partial(model.forecast, n_frames=2, quantiles=[0.5])
    if hasattr(model, "online_filter") or isinstance(model, Pipeline):
        yield "online_filter", partial(_follow, model)
    if hasattr(model, "partial_fit"):
        yield "partial_fit", partial(_adapt, model)


def _follow(model: Any, X: list[Any]) -> None:
    """Give a filter the first sequence: two single frames, and the rest as a block."""
    live = online_filter(model)
    for rows in slice(1), slice(1, 2), slice(2, _N_LIVE):
        live.extend(_rows(X[0], rows))
    if hasattr(live, "pending"):
        live.pending()


def _rows(sequence: Any, rows: slice) -> Any:
    """Slice by position; pandas before 3 would slice an index of floats by label."""
    return getattr(sequence, "iloc", sequence)[rows]


def _adapt(model: Any, X: list[Any]) -> None:
    labels = model.predict(X) if is_classifier(model) else None
    copy.deepcopy(model).partial_fit(X, labels)


def _batches(X: list[Any]) -> Iterator[list[Any]]:
    """Yield the examples and spoiled copies, together and alone, short and long."""
    yield X
    X = [_rows(x, slice(LONG)) for x in X]
    for spoil in None, _gaps, _dead_feature, _outlier, _overload:
        with suppress(*_REFUSALS):  # text cannot be multiplied
            own = [x * spoil(np.shape(x)) if spoil else x for x in X]
            yield own * -(-_N_TOGETHER // len(own))
            yield own[:1]
            yield [_rows(own[0], slice(1))]
            yield [np.concatenate(own)]


def _gaps(shape: tuple[int, ...]) -> np.ndarray:
    """Return factors that remove a whole frame, and single entries."""
    factors = np.ones(shape)
    factors.flat[1::7] = factors[len(factors) // 2] = np.nan
    return factors


def _dead_feature(shape: tuple[int, ...]) -> np.ndarray:
    factors = np.ones(shape)
    factors[..., 0] = np.nan
    return factors


def _outlier(shape: tuple[int, ...]) -> np.ndarray:
    factors = np.ones(shape)
    factors[len(factors) // 2] = _OUTLIER
    return factors


def _overload(shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, _OUTLIER)


if __name__ == "__main__":
    _main()

"""Whatever the shapes, scales and missing entries: finite results, or a clear error."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from ragged import ESTIMATORS, TRANSFORMERS, outputs
from sklearn.base import clone, is_classifier, is_clusterer

seeded = settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def recordings(draw, symbols=False):
    """Draw sequences; each column has its own kind, scale and origin."""
    lengths = draw(st.lists(st.integers(1, 40), min_size=2, max_size=19))
    rng, n = np.random.default_rng(draw(st.integers(0, 99))), sum(lengths)
    kinds = {
        "noise": lambda: rng.normal(size=n),
        "walk": lambda: rng.normal(size=n).cumsum(),
        "heavy": lambda: rng.standard_cauchy(n) ** 3,
        "constant": lambda: np.ones(n),
        "ramp": lambda: np.arange(n),
        "spikes": lambda: 1.0 * (rng.random(n) < 0.03),
    }
    columns = []
    for _ in range(draw(st.sampled_from([1, 2, 3, 5, 17]))):
        scale = 10.0 ** draw(st.sampled_from([0, -4, 6, -100, 100]))
        origin = draw(st.sampled_from([0, 1e8]))
        columns.append(scale * (origin + kinds[draw(st.sampled_from(list(kinds)))]()))
    frames = np.column_stack(columns)
    if symbols:
        frames = 1.0 * rng.integers(draw(st.integers(1, 50)), size=frames.shape)
    frames[rng.random(frames.shape) < draw(st.sampled_from([0, 0, 0.1, 0.7]))] = np.nan
    frames[rng.random(n) < draw(st.sampled_from([0, 0, 0.3]))] = np.nan
    return np.split(frames, np.cumsum(lengths)[:-1])


def fit_unless_refused(estimator, X):
    y = np.arange(len(X)) % 2
    if np.isnan(np.vstack(X)).all(axis=0).any():
        with pytest.raises(ValueError, match="NaN in every frame"):
            clone(estimator).fit(X, y)
        return None
    return clone(estimator).fit(X, y)


@pytest.mark.parametrize("name", ESTIMATORS)
@seeded
@given(data=st.data())
def test_scores_are_finite_and_ignore_their_batch(name, data):
    X = data.draw(recordings(symbols="symbol" in name or name == "counts"))
    if (model := fit_unless_refused(ESTIMATORS[name], X)) is None:
        return
    scores = outputs(model, X)
    assert np.isfinite(scores).all()
    assert_allclose(outputs(model, X[-1:]), scores[-1:], rtol=1e-6, atol=1e-6)
    if is_classifier(model) or is_clusterer(model):
        assert_allclose(model.predict_proba(X).sum(axis=1), 1)
        return
    totals = [frames.sum() for frames in model.score_frames(X)]
    assert_allclose(totals, scores, rtol=1e-6, atol=1e-6)
    (filled,), seen = model.impute(X[:1]), ~np.isnan(X[0])
    assert np.isfinite(filled).all()
    assert_array_equal(filled[seen], X[0][seen])
    assert np.isfinite(model.sample(n_frames=3)).all()


@pytest.mark.parametrize("name", TRANSFORMERS)
@seeded
@given(X=recordings())
def test_a_transformer_makes_no_infinity_and_no_nan_of_its_own(name, X):
    X = [np.vstack([x, np.nan_to_num(x[:1], nan=1.0)]) for x in X]
    result = outputs(clone(TRANSFORMERS[name]).fit(X), X)
    assert not np.isinf(result).any()
    assert np.isnan(np.vstack(X)).any() or not np.isnan(result).any()

"""Counts, symbols and real values in one frame."""

import pickle

import numpy as np
import pandas as pd
import pytest
import skops.io
from emissions import Poisson, assert_gradient, fit
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.utils import estimator_checks

from skdiffusion import (
    CategoricalDensity,
    ColumnDensity,
    DiagonalGMMDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    PoissonDensity,
    StudentTDensity,
)
from skdiffusion.testing import check_density


def logs(missing=0.0, n_sequences=6):
    """Return tables from two states, and those states."""
    rng, X = np.random.default_rng(0), []
    states = (rng.random((n_sequences, 60)) < 0.08).cumsum(axis=1) % 2
    for busy in states:
        x = pd.DataFrame(
            {
                "load": 3 * busy + rng.standard_t(4, 60),
                "status": np.where(rng.random(60) < 0.1 + 0.8 * busy, "slow", "ok"),
                "calls": rng.poisson(2 + 6 * busy),
                "heat": rng.normal(size=60),
            }
        )
        X.append(x.mask(rng.random(x.shape) < missing))
    return X, states


def product(**params):
    parts = [
        ("count", PoissonDensity(), "calls"),
        ("real", StudentTDensity(covariance_type="full"), [-1, "load"]),
        ("word", CategoricalDensity(), ["status"]),
    ]
    return ColumnDensity(parts, **params)


def hmm(**params):
    return HMMDensity(
        2, emission=product(), topology="ergodic", random_state=0, **params
    )


X, STATES = logs(0.1)


def test_it_is_the_sum_of_its_parts_fitted_apart():
    short = {"max_iter": 4, "tol": 0, "alpha": 0.5}
    model, total = fit(product(**short), X), 0
    for (name, template, _), (_, part, columns) in zip(
        model.densities, model.densities_, strict=True
    ):
        own = [x.iloc[:, columns] for x in X]
        alone = fit(clone(template).set_params(**short), own).score_samples(own)
        assert model.named_densities_[name] is part
        assert_allclose(part.score_samples(own), alone)
        total += alone
    assert_allclose(model.score_samples(X), total)
    assert_gradient(model, X[:2])


def test_an_hmm_decodes_fills_forecasts_and_samples():
    model = fit(hmm(max_iter=5), X)
    right = (np.array(model.decode(X)) == STATES).mean()
    assert max(right, 1 - right) > 0.95
    parts = [state.named_densities_ for state in model.emissions_]
    rates = np.array([part["count"].rates_[0] for part in parts])
    chances = np.array([part["word"].probabilities_[0] for part in parts])
    (ahead,) = model.forecast(X[:1], 3)
    assert_allclose(ahead.mean[:, 2], ahead.probabilities @ rates)
    assert_allclose(ahead.symbol_probabilities, ahead.probabilities @ chances)
    words, shares = np.array(["ok", "slow"]), model.smooth(X)[0].probabilities
    assert_array_equal(ahead.symbols[:, 0], words[ahead.symbol_probabilities.argmax(1)])
    filled = model.impute(X)[0]
    assert_allclose(
        filled.calls, np.where(X[0].calls.isna(), shares @ rates, X[0].calls)
    )
    likeliest = words[(shares @ chances).argmax(axis=1)]
    assert_array_equal(
        filled.status, np.where(X[0].status.isna(), likeliest, X[0].status)
    )
    assert filled.load.dtype == float
    (sample,) = model.sample(n_frames=40, random_state=0)
    assert set(sample[:, 1]) == {"ok", "slow"}
    assert np.isfinite(model.score([pd.DataFrame(sample, columns=X[0].columns)]))
    online = model.online_filter()
    for _, frame in X[0].iterrows():
        online.update(frame)
    assert online.log_likelihood == pytest.approx(model.score(X[:1]))


def test_states_that_only_the_symbols_tell_apart():
    noise = [x.assign(load=x.heat[::-1].to_numpy(), calls=1) for x in logs()[0]]
    right = (np.array(fit(hmm(max_iter=5), noise).decode(noise)) == STATES).mean()
    assert max(right, 1 - right) > 0.85


def test_parts_are_set_searched_and_edited_by_name():
    model = product().set_params(real=GMMDensity(), real__n_components=2, alpha=1)
    assert clone(model).get_params()["real__n_components"] == 2
    with pytest.raises(ValueError, match="Invalid parameter 'none'"):
        model.set_params(none__alpha=1)
    grid = {"emission__count__alpha": [1e4, 0.1]}
    search = fit(GridSearchCV(hmm(max_iter=3), grid, cv=2), X)
    assert search.best_params_ == {"emission__count__alpha": 0.1}
    best = search.best_estimator_
    before = best.score(X)
    best.emissions_[0].named_densities_["count"].rates_ *= 10
    assert best.score(X) < before


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([("a", GMMDensity(), [0, 2])], "Column 'calls' of X belongs to no part"),
        (
            [("a", GMMDensity(), [0, 1, 2]), ("b", GMMDensity(), "heat")],
            r"'heat' of X belongs to the parts \['a', 'b'\]",
        ),
        ([("a", GMMDensity(), "lode")], "Part 'a' has 'lode', which is no column"),
        ([("a", GMMDensity(), [])], "no columns"),
        ([("a", PoissonDensity(), range(3))], "In part 'a': Negative values"),
        ([("a", GMMDensity(0), range(3))], "In part 'a': n_components"),
        ([("a", GMMDensity(), 0), ("a", GMMDensity(), [1, 2])], "cannot name a part"),
        ([("alpha", GMMDensity(), range(3))], "cannot name a part"),
        ([("a", HMMDensity(), range(3))], "cannot be part"),
        ([(GMMDensity(), 0)], r"list of \(name, density, columns\)"),
    ],
)
def test_wrong_parts_are_named(parts, message):
    numbers = [x.drop(columns="status") for x in X]
    for model in ColumnDensity(parts), HMMDensity(emission=ColumnDensity(parts)):
        with pytest.raises((ValueError, TypeError), match=message):
            model.fit(numbers)


def test_nested_parts_a_pooled_prior_and_a_known_state():
    pooled = DiagonalGMMDensity(prior_type="pooled")
    inner = ColumnDensity([("own", Poisson(), 1), ("load", pooled, 0)])
    outer = ColumnDensity([("heat", GMMDensity(), 2), ("rest", inner, [0, 1])])
    known = [
        x.assign(status=states).to_numpy(float)
        for x, states in zip(X, STATES, strict=True)
    ]
    model = HMMDensity(2, emission=outer, topology="ergodic", state_column=1).fit(known)
    rest = [
        state.named_densities_["rest"].named_densities_ for state in model.emissions_
    ]
    assert_allclose([part["own"].rates_[0] for part in rest], [2, 8], rtol=0.2)
    assert model.get_params()["emission__rest__load__prior_type"] == "pooled"


def test_weights_storage_bags_and_later_batches():
    short = {"max_iter": 2, "tol": 0}
    expected = fit(hmm(**short), [*X, X[0]]).score_samples(X)
    model = fit(hmm(**short), X, sample_weight=[2, 1, 1, 1, 1, 1])
    assert_allclose(model.score_samples(X), expected)
    stored = skops.io.dumps(model)
    trusted = skops.io.get_untrusted_types(data=stored)
    assert all(name.startswith("skdiffusion.") and "._" not in name for name in trusted)
    for copy in skops.io.loads(stored, trusted), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.score_samples(X), model.score_samples(X))
        assert copy.partial_fit(X[:1]).score(X[:1]) > model.score(X[:1])
    dask, bag = pytest.importorskip("dask"), pytest.importorskip("dask.bag")
    with dask.config.set(scheduler="synchronous"):
        model = fit(hmm(**short), bag.from_sequence([*X, X[0]], npartitions=2))
    assert_allclose(model.score_samples(X), expected)


def test_only_a_part_with_a_scale_needs_to_vary_at_first():
    model = product().fit([x.assign(calls=0) for x in X]).partial_fit(X)
    assert model.named_densities_["count"].rates_ > 1
    with pytest.raises(ValueError, match="'heat' of X was constant"):
        product().fit([x.assign(heat=0.0) for x in X]).partial_fit(X)


@pytest.mark.parametrize("build", [product, hmm])
def test_a_later_batch_brings_a_new_symbol(build):
    later = [X[0].assign(status="down")]
    model = fit(build(max_iter=2), X)
    before = model.score(later)
    assert model.partial_fit(later).score(later) > before + 100
    assert [list(own) for own in model.categories_] == [["down", "ok", "slow"]]


def test_an_hmm_ties_the_parameters_of_parts():
    model = fit(hmm(tied=["count__rates", "real__df"], max_iter=3), X)
    left, right = (state.named_densities_ for state in model.emissions_)
    assert left["count"].rates_ == right["count"].rates_
    assert left["real"].df_ == right["real"].df_
    assert (left["real"].location_ != right["real"].location_).all()
    for wrong in "rates", "count__means":
        with pytest.raises(ValueError, match="tied"):
            hmm(tied=wrong).fit(X)


def test_a_discriminative_bank():
    tables, states = logs(0.1, 20)
    y = states.mean(axis=1) > 0.5
    bank = LikelihoodBankClassifier(product(), discriminative=True)
    assert bank.fit(tables, y).score(tables, y) >= 0.85


def test_the_checks():
    check_density(product(), X)
    wrong = type("Wrong", (Poisson,), {"moments": lambda self, p, x: (0.0, 1.0)})
    with pytest.raises(AssertionError, match="In part 'count': moments"):
        check_density(product().set_params(count=wrong()), X)
    # The other checks of scikit-learn each have their own number of columns.
    for name in "set_params", "get_params_invariance", "no_attributes_set_in_init":
        getattr(estimator_checks, f"check_{name}")("ColumnDensity", product())

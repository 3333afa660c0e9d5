"""An argument that changes after the fit never makes another model in silence."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from skdiffusion import (
    CategoricalDensity,
    ColumnDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    FisherScores,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    PoissonDensity,
    SequenceMixture,
    StudentTDensity,
)
from skdiffusion.preprocessing import SequenceScaler

X = list(np.random.default_rng(0).poisson(3, (4, 12, 2)).astype(float))
SHORT = {"max_iter": 2, "tol": 0, "random_state": 0}
DENSITIES = {
    "mixture": GMMDensity(2),
    "diagonal": DiagonalGMMDensity(2),
    "student": StudentTDensity(),
    "counts": PoissonDensity(),
    "symbols": CategoricalDensity(),
    "columns": ColumnDensity([("a", PoissonDensity(), 0), ("b", GMMDensity(), 1)]),
    "hmm": HMMDensity(2, emission=GMMDensity()),
    "switching": HMMDensity(2, emission=DiffusionNetworkDensity(0)),
    "network": DiffusionNetworkDensity(1),
}
OTHER_VALUES = {
    "activation": "linear",
    "covariance_type": "tied",
    "densities": [("a", PoissonDensity(), 1), ("b", GMMDensity(), 0)],
    "emission": StudentTDensity(),
    "a": StudentTDensity(),
    "b": StudentTDensity(),
    "frozen": "biases",
    "hidden_dispersion_init": 0.0,
    "init": "random",
    "input_function": np.sin,
    "measurement_noise": True,
    "prior_type": "pooled",
    "solver": "gradient",
    "tied": "means",
    "topology": "ergodic",
}
# The manual lets these change the scores of a fitted network.
LIVE = "dt", "inference", "n_particles", "resample", "step"


def fit(name, **settings):
    return clone(DENSITIES[name]).set_params(**SHORT | settings).fit(X)


@pytest.mark.parametrize("name", DENSITIES)
def test_every_argument_gives_the_same_answer_or_asks_for_a_fit(name):
    stored = pickle.dumps(fit(name))
    expected = pickle.loads(stored).score_samples(X)
    refused = []
    for key, value in DENSITIES[name].get_params().items():
        own = key.rpartition("__")[2]
        if own in (*LIVE, "alpha", "n_jobs"):
            continue
        other = OTHER_VALUES.get(own, not value if isinstance(value, bool) else 3)
        model = pickle.loads(stored)
        model.score_samples(X)
        try:
            assert_array_equal(
                model.set_params(**{key: other}).score_samples(X), expected
            )
        except ValueError as error:
            refused.append(str(error))
    assert refused
    assert all("has changed since the fit" in each for each in refused), refused


@pytest.mark.parametrize(
    "method", ["score", "score_frames", "decode", "impute", "aic", "partial_fit", "fit"]
)
@pytest.mark.parametrize(
    "change", [{"n_states": 3}, {"emission": None}, {"emission__n_components": 2}]
)
def test_every_method_asks_for_a_fit_and_one_mends_it(method, change):
    model = fit("hmm", warm_start=True).set_params(**change)
    with pytest.raises(
        ValueError, match=f"{next(iter(change))} has changed.*fit again"
    ):
        getattr(model, method)(X)
    expected = clone(model).fit(X).score(X)
    assert model.set_params(warm_start=False).fit(X).score(X) == expected


@pytest.mark.parametrize("forth", [True, False])
@pytest.mark.parametrize(
    ("density", "name", "values"),
    [
        (StudentTDensity(), "covariance_type", ("diag", "full")),
        (
            HMMDensity(2, emission=StudentTDensity()),
            "emission__covariance_type",
            ("diag", "full"),
        ),
        (
            ColumnDensity([("a", StudentTDensity(), [0, 1])]),
            "a__covariance_type",
            ("diag", "full"),
        ),
        (CategoricalDensity(), "probabilities_init", ([1 / 12] * 12, [1 / 14] * 14)),
        (HMMDensity(), "min_duration", ([1, 1], [1, 1, 1])),
    ],
)
def test_a_warm_start_names_the_argument_that_reshapes_the_attributes(
    density, name, values, forth
):
    before, after = values if forth else values[::-1]
    model = clone(density).set_params(**SHORT, warm_start=True, **{name: before}).fit(X)
    with pytest.raises(ValueError, match=f"{name.rpartition('__')[2]} has changed"):
        model.set_params(**{name: after}).fit(X)
    assert np.isfinite(model.set_params(**{name: before}).fit(X).score(X))


def test_a_warm_start_goes_on_unless_it_lacks_a_table():
    mixture = fit("mixture", warm_start=True).set_params(covariance_type="tied").fit(X)
    assert_allclose(*mixture.covariances_)
    with pytest.raises(ValueError, match="exitprob_init has changed"):
        fit("hmm", warm_start=True).set_params(exitprob_init="last").fit(X)


def test_an_attribute_of_an_inner_density_is_read_again_after_any_edit():
    model = HMMDensity(2, emission=DENSITIES["columns"], **SHORT).fit(X)
    part, scores = model.emissions_[1].named_densities_["a"], [model.score(X)]
    part.rates_[0] += 1
    scores.append(model.score(X))
    part.rates_ = [2.0]
    scores.append(model.score(X))
    part.rates_[0] = 5.0
    scores.append(model.score(X))
    model.emissions_[1] = model.emissions_[0]
    assert len({*scores, model.score(X)}) == 5


def test_an_array_that_is_edited_in_place_is_noticed_until_it_is_put_back():
    capacitance, arcs = np.ones(3), [[0.5, 0.5], [0.5, 0.5]]
    for model, values in (
        (fit("network", capacitance=capacitance), capacitance),
        (fit("hmm", topology=arcs), arcs[0]),
    ):
        expected, first = model.score(X), values[0]
        values[0] = 0.25
        for each in model, pickle.loads(pickle.dumps(model)):
            with pytest.raises(ValueError, match="has changed since the fit"):
                each.score(X)
        values[0] = first
        assert model.score(X) == expected


def test_the_states_and_the_members_are_guarded_too():
    (state, _) = fit("switching").emissions_
    (member, _) = (
        LikelihoodBankClassifier(fit("network")).fit(X, [0, 1] * 2).estimators_
    )
    for density in state, member:
        with pytest.raises(ValueError, match="activation has changed"):
            density.set_params(activation="linear").score(X)


def test_the_exact_step_is_another_linear_network():
    with pytest.raises(ValueError, match="step has changed"):
        fit("network", activation="linear").set_params(step="exact").score(X)


def test_a_new_rate_is_read_at_once():
    net = fit(
        "network", n_hidden=0, activation="linear", frozen="weights", weights_init=0
    )
    before = net.forecast(X[:1], times=[2.0])[0]
    after = net.set_params(dt=2.0).forecast(X[:1], 1)[0]
    assert_allclose([after.mean, after.std], [before.mean, before.std])


def test_training_goes_on_under_new_constraints():
    model = fit("diagonal")
    means, variances = model.means_.copy(), model.variances_.copy()
    model.set_params(frozen="means", alpha=1.0).partial_fit([2 * x for x in X])
    assert_allclose(model.means_, means)
    assert not np.allclose(model.variances_, variances)
    assert np.isfinite(model.score(X))


def test_statistics_are_not_continued_about_another_origin():
    with pytest.raises(ValueError, match="has changed since the fit"):
        fit("network").set_params(frozen="biases").partial_fit(X)


@pytest.mark.parametrize("wrong", [{"solver": "nonsense"}, {"max_iter": -1}])
@pytest.mark.parametrize(
    "nest",
    [
        lambda inner: HMMDensity(emission=inner),
        lambda inner: HMMDensity(emission=[GMMDensity(), inner]),
        lambda inner: ColumnDensity([("all", inner, [0, 1])]),
        lambda inner: HMMDensity(emission=ColumnDensity([("all", inner, [0, 1])])),
        lambda inner: LikelihoodBankClassifier(HMMDensity(emission=inner)),
        lambda inner: SequenceMixture(HMMDensity(emission=inner)),
        lambda inner: FisherScores(HMMDensity(emission=inner)),
    ],
)
def test_the_arguments_of_an_inner_density_are_checked(nest, wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))}.* must be"):
        nest(GMMDensity(**wrong)).fit(X, [0, 1] * 2)


CHECKPOINTS = []


def keep(model):
    CHECKPOINTS.append(model)


def test_a_checkpoint_inside_a_pipeline_holds_plain_state():
    alone = HMMDensity(2, callback=keep, **SHORT).fit(X)
    pipeline = make_pipeline(SequenceScaler(), clone(alone)).fit(X)
    checkpoint = CHECKPOINTS[-1]
    assert vars(checkpoint).keys() == vars(alone).keys()
    stored = pickle.dumps(checkpoint)
    assert b"sklearn" not in stored
    scaled = pipeline[0].transform(X)
    assert pickle.loads(stored).score(scaled) == pipeline.score(X)

"""Hard and illegal input to `DiffusionNetworkDensity`."""

import pickle

import numpy as np
import pytest
from networks import changed, draw, draw_many, random_network, timed, with_holes
from numpy.testing import assert_allclose, assert_array_equal
from oracles import network as oracle
from sklearn.base import clone

from skdiffusion import DiffusionNetworkDensity

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SOLVERS = ("em", "cg", "gradient")
KINDS = {
    "default": {},
    "linear": {"activation": "linear", "covariance_type": "full"},
    "exact": {"n_hidden": 0, "covariance_type": "full"},
    "exact linear": {"n_hidden": 0, "activation": "linear"},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def network(solver="em", **params):
    settings = {"n_hidden": 2, "max_iter": 3 if solver == "em" else 1, "tol": 0}
    return DiffusionNetworkDensity(solver=solver, random_state=0, **(settings | params))


def walks(n_features=2, lengths=(20, 11, 25, 16), seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((n, n_features)).cumsum(axis=0) for n in lengths]


def assert_sound(net, X):
    for name in "weights_", "biases_", "leak_", "dispersion_", "history_":
        assert np.isfinite(getattr(net, name)).all(), name
    assert np.isfinite(net.score_samples(X)).all()
    for bunch in net.filter(X[:1]) + net.smooth(X[:1]) + net.forecast(X[:1], 3):
        assert all(np.isfinite(values).all() for values in bunch.values())
    assert np.isfinite(net.sample(2, n_frames=5)).all()


@every_kind
@pytest.mark.parametrize(("shift", "scale"), [(1e8, 1.0), (0.0, 1e-4), (0.0, 1e150)])
def test_the_units_of_the_data_do_not_matter(kind, shift, scale, monkeypatch):
    X = [x.round(2) for x in walks(3)]
    X[1][3, 0] = np.nan
    moved = [shift + scale * x for x in X]
    plain, net = (network(input_columns=2, **kind).fit(own) for own in (X, moved))
    jacobian = [np.isfinite(x[:, :2]).sum() * np.log(scale) for x in X]
    assert_allclose(
        net.score_samples(moved) + jacobian, plain.score_samples(X), atol=1e-4
    )
    # Particles in float32 round differently, which moves a parameter by about 1e-5.
    monkeypatch.setattr("skdiffusion._core.network.batched.filter._MOST_VALUES", 0)
    plain, net = plain.fit(X), net.fit(moved)
    assert_allclose(net.dispersion_[:2] / scale, plain.dispersion_[:2], rtol=1e-6)
    assert_allclose(net.leak_, plain.leak_, atol=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("activation", ["logistic", "linear"])
def test_the_unit_of_time_does_not_matter(solver, activation):
    X = walks()
    # Adam takes full steps from an optimum too, in directions that rounding picks.
    settings = {"activation": activation, "frozen": "initial"}
    plain = network(solver, **settings).fit(X)
    indexed = [timed(x, 5 + 1e-3 * np.arange(len(x))) for x in X]
    for dt, own in (1e-3, X), ("index", indexed):
        net = network(solver, dt=dt, **settings).fit(own)
        assert_allclose(net.score_samples(own), plain.score_samples(X), atol=1e-4)
        assert_allclose(net.leak_ * 1e-3, plain.leak_, atol=1e-5)


@pytest.mark.parametrize("n_hidden", [0, 2])
def test_a_score_is_the_same_alone_in_a_batch_and_on_threads(n_hidden, monkeypatch):
    net, rng = random_network(n_hidden, 3, dt="index"), np.random.default_rng(0)
    X = draw_many(net, rng, [9, 1, 14]) + draw_many(net, rng, [12, 3, 7], missing=0.1)
    scores, smoothed = net.score_samples(X), net.smooth(X)
    for x, score, bunch in zip(X, scores, smoothed, strict=True):
        assert_allclose(net.score_samples([x]), score, atol=1e-10)
        for name, values in net.smooth([x])[0].items():
            assert_allclose(values, bunch[name], atol=1e-9)
    assert_allclose(net.score_samples(X[::-1]), scores[::-1], atol=1e-10)
    assert_allclose([own.sum() for own in net.score_frames(X)], scores, atol=1e-10)
    monkeypatch.setattr("skdiffusion._core.network.infer._CHUNK_PARTICLES", 200)
    assert_allclose(changed(net, n_jobs=2).score_samples(X), scores, atol=1e-10)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_fit_repeats_on_threads_and_survives_pickling(solver, monkeypatch):
    monkeypatch.setattr("skdiffusion._core.network.infer._CHUNK_PARTICLES", 1500)
    X = walks()
    net = network(solver).fit(X)
    for other in (
        clone(net).set_params(n_jobs=2).fit(X),
        pickle.loads(pickle.dumps(net)),
    ):
        assert_array_equal(other.score_samples(X), net.score_samples(X))


@pytest.mark.parametrize("activation", ["logistic", "linear"])
def test_a_weight_counts_a_sequence_that_often(activation):
    X, net = walks(), network(n_hidden=0, activation=activation)
    weighted = clone(net).fit(X, sample_weight=[2, 0, 1, 1])
    repeated = net.fit([X[0], X[0], X[2], X[3]])
    assert_allclose(weighted.score_samples(X), repeated.score_samples(X), atol=1e-7)


def test_alpha_pulls_towards_a_process_without_memory():
    X = walks()
    weak, strong = (
        network(activation="linear", alpha=alpha).fit(X) for alpha in (0.01, 1e6)
    )
    assert np.exp(-strong.leak_).max() < 1e-3 < 0.5 < np.exp(-weak.leak_[:2]).min()
    assert np.abs(strong.weights_ / strong.leak_[:, None]).max() < 1e-3


def with_deltas(x):
    return np.hstack([x, np.diff(x, axis=0, prepend=x[:1])])


def with_blank_start(x):
    x = x.copy()
    x[0], x[1, 0], x[-1] = np.nan, np.nan, np.nan
    return x


HARD = {
    "constant column": lambda x: np.column_stack([x, np.full(len(x), 7.0)]),
    "all constant": lambda x: np.full(x.shape, 7.0),
    "duplicated column": lambda x: np.column_stack([x, x[:, 0]]),
    "lagged column": lambda x: np.column_stack([x[1:], x[:-1, 0]]),
    "deltas": with_deltas,
    "ramp": lambda x: np.column_stack([x, np.arange(len(x))]),
    "half zeros": lambda x: x * (np.arange(len(x)) < len(x) / 2)[:, None],
    "one frame": lambda x: x[:1],
    "far last frame": lambda x: np.vstack([x, [1e4, -1e4]]),
    "blank start": with_blank_start,
    "mostly missing": lambda x: with_holes(np.random.default_rng(len(x)), x, 0.8),
}


@pytest.mark.parametrize("harden", HARD.values(), ids=HARD)
@pytest.mark.parametrize(
    ("solver", "alpha", "kind"),
    [("em", 0, kind) for kind in KINDS]
    + [("em", 0.1, "default"), ("cg", 0, "exact"), ("gradient", 0, "linear")],
)
def test_hard_data_gives_a_sound_model(harden, solver, alpha, kind):
    X = [harden(x) for x in walks()]
    net = network(solver, alpha=alpha, n_tracking_particles=20, **KINDS[kind]).fit(X)
    assert_sound(net, X)
    if net.n_hidden == 0 and not np.isnan(np.vstack(X)).any():
        # The variance floor leaves Gram matrices about half of their digits.
        assert np.diff(net.history_).min(initial=0) > -1e-7 * abs(net.history_[0])


@every_kind
def test_a_constant_column_adds_the_same_to_every_frame(kind):
    X = walks()
    wide = [np.column_stack([np.full(len(x), -3.0), x]) for x in X]
    plain, net = network(**kind).fit(X), network(**kind).fit(wide)
    added = np.concatenate(net.score_frames(wide)) - np.concatenate(
        plain.score_frames(X)
    )
    assert np.ptp(added) < 1e-6


@every_kind
@pytest.mark.parametrize("solver", SOLVERS)
def test_steps_from_one_to_740_milliseconds(kind, solver):
    rng, X = np.random.default_rng(0), []
    for _ in range(4):
        gaps = rng.choice([0.001, 0.008, 0.74], 50, p=[0.3, 0.6, 0.1])
        times = np.cumsum(gaps * rng.uniform(1, 1.01, 50))
        frames = oracle.ornstein_uhlenbeck(rng, times, np.array([1.0, 30.0]), 0.0, 2.0)
        X.append(timed(frames, times))
    net = network(solver, dt="index", **kind).fit(X)
    assert_sound(net, X)
    assert_allclose(net.dispersion_[:2], 2.0, rtol=4 / np.sqrt(2 * 200))


def test_a_sequence_of_nothing_has_a_density_of_one():
    net, blank = random_network(2), np.full((5, 2), np.nan)
    assert_allclose(net.score_samples([blank]), 0.0, atol=1e-12)
    assert np.isfinite(net.impute([blank])).all()


def test_an_outlier_has_its_log_space_value():
    net = random_network(0, covariance_type="full")
    x, _ = draw(net, np.random.default_rng(0), 10)
    x[4, 0] += 60 * net.dispersion_[0]
    expected = oracle.product_of_gaussians(net, x).sum()
    assert expected < -1800
    assert_allclose(net.score_samples([x]), expected, rtol=1e-12)


@pytest.mark.parametrize("activation", ["logistic", "linear"])
@pytest.mark.parametrize("size", [60, 1e100, 1e200, 1e308])
def test_an_outlier_never_gives_nan(activation, size):
    net = random_network(2, activation=activation, covariance_type="full")
    X = draw_many(net, np.random.default_rng(0), [10, 10])
    expected = net.score_samples(X)[1]
    X[0][4] = size, np.nan
    far, other = net.score_samples(X)
    assert far < -1000
    assert np.isfinite(far) == (size < 1e150)
    assert other == expected


def test_a_million_frames():
    net = random_network(0, 1, activation="linear")
    x = np.random.default_rng(0).standard_normal((1_000_000, 1))
    mean, ((variance,),) = oracle.step(net, x[:-1], net.dt)
    steps = -((x[1:] - mean) ** 2 / variance + np.log(2 * np.pi * variance)).sum() / 2
    assert_allclose(net.score_samples([x]), steps + net.score([x[:1]]), rtol=1e-10)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_hidden", -1),
        ("n_hidden", 1.5),
        ("n_hidden", 10**6),
        ("n_particles", 0),
        ("n_particles", 10**10),
        ("n_tracking_particles", 0),
        ("n_tracking_particles", 10**10),
        ("activation", "relu"),
        ("activation_gain", np.nan),
        ("dt", 0),
        ("dt", np.inf),
        ("dt", "time"),
        ("covariance_type", "tied"),
        ("resample", "no"),
        ("standardize", "no"),
        ("capacitance", 0.0),
        ("capacitance", [1.0, 1.0]),
        ("connections", np.ones((2, 2))),
        ("connections", np.ones(4)),
        ("weights_init", np.ones(4)),
        ("input_columns", 5),
        ("input_columns", [0, 0]),
        ("input_columns", [True, False]),
        ("input_columns", 0.5),
        ("input_function", 3),
        ("input_function", lambda t: 1.0),
        ("leak_init", -1.0),
        ("dispersion_init", 0.0),
        ("hidden_dispersion_init", [0.0, 1.0]),
        ("frozen", ["leaks"]),
        ("solver", "viterbi"),
        ("alpha", -1),
    ],
)
def test_a_bad_argument_is_refused_by_name(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        network().set_params(**{name: value}).fit(walks())


def test_paths_that_would_not_fit_the_memory_are_refused_at_once():
    with pytest.raises(ValueError, match="working memory"):
        network(activation="logistic", n_particles=10**7).fit(walks())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net, X: net.sample(n_frames=10**10), "working memory"),
        (lambda net, X: net.sample(times=[0, 1, 1]), "rise"),
        (lambda net, X: net.sample(times=[]), "times"),
        (lambda net, X: net.sample(times=[0, 1], n_frames=3), "times"),
        (lambda net, X: net.sample(dispersion=-1), "dispersion"),
        (lambda net, X: net.sample(inputs=[1.0]), "inputs"),
        (lambda net, X: net.forecast(X), "n_frames"),
        (lambda net, X: net.forecast(X, 10**10), "working memory"),
        (lambda net, X: net.forecast(X, times=[0, 1]), "positive"),
        (lambda net, X: net.monte_carlo_error(X, n_repeats=1), "n_repeats"),
        (lambda net, X: changed(net, n_particles=10**10).score(X), "n_particles"),
        (lambda net, X: changed(net, n_tracking_particles=10**10).filter(X), "memory"),
        (lambda net, X: changed(net, n_tracking_particles=10**7).smooth(X), "memory"),
        (
            lambda net, X: (
                changed(net, n_tracking_particles=10**10)
                .online_filter()
                .update(X[0][0])
            ),
            "memory",
        ),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(random_network(1), walks())


def test_a_missing_input_names_its_sequence():
    X = walks(3)
    X[2][4, 2] = np.nan
    with pytest.raises(ValueError, match="input current of sequence 2"):
        network(input_columns=2).fit(X)

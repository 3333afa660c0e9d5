"""Each display draws the numbers that its estimator gives."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from ragged import densities, strokes
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

from skdiffusion import (
    DiffusionNetworkDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    SequenceAnomalyDetector,
)
from skdiffusion.plotting import (
    AnomalyDisplay,
    ClockDisplay,
    EvidenceDisplay,
    ExplanationDisplay,
    ForecastDisplay,
    HistoryDisplay,
    SampleDisplay,
    SegmentDisplay,
    StateDisplay,
)
from skdiffusion.preprocessing import SequenceScaler

X, y, _ = strokes()


@pytest.fixture(autouse=True)
def no_window():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


def legend(display):
    display.figure_.canvas.draw()
    return [text.get_text() for text in display.ax_.get_legend().get_texts()]


@pytest.mark.parametrize("name", list(densities()))
def test_samples_lie_over_the_data(name):
    _, ax = plt.subplots()
    model = densities()[name].fit(X)
    display = SampleDisplay.from_estimator(model, X, feature=1, against=0, ax=ax)
    assert display.ax_ is ax
    assert len(ax.lines) == len(X) + 5
    assert_array_equal(ax.lines[2].get_xydata(), X[2])
    assert len({line.get_ydata()[0] for line in ax.lines[-5:]}) == 5
    assert legend(display) == ["data", "samples"]


def test_times_and_inputs_reach_samples_and_forecasts():
    frames = [
        pd.DataFrame({"u": 1.0, "x": x[:, 0]}, 5 + np.arange(len(x)) ** 1.5) for x in X
    ]
    net = DiffusionNetworkDensity(0, dt="index", input_columns="u").fit(frames)
    display = SampleDisplay.from_estimator(net, frames, feature="x", n_samples=1)
    assert_allclose(display.samples[0][:, 0], frames[0].index - 5)

    given = np.ones(4)
    display = ForecastDisplay.from_estimator(
        net, frames[0], 4, feature="x", inputs=given
    )
    later = display.future_times - display.times[-1]
    (expected,) = net.forecast(frames[:1], times=later, inputs=given)
    assert_allclose(display.ax_.lines[1].get_ydata(), expected.mean[:, 0])
    edges = display.ax_.collections[0].get_paths()[0].vertices
    widths = [np.ptp(edges[edges[:, 0] == t, 1]) for t in display.future_times]
    assert_allclose(widths, 2 * 1.644854 * expected.std[:, 0], rtol=1e-6)
    with pytest.raises(ValueError, match="not forecast"):
        ForecastDisplay.from_estimator(net, frames[0], 4, feature="u", inputs=given)


def test_states_colour_their_frames():
    x = [0.0, 0.1, 5.0, 5.1, 4.9, 0.2]
    hmm = HMMDensity(2, topology="ergodic", random_state=0).fit([np.array(x)])
    display = StateDisplay.from_estimator(hmm, x)
    spans = [
        [tuple(path.get_extents().intervalx) for path in band.get_paths()]
        for band in display.ax_.collections
    ]
    assert sorted(spans) == [[(0, 1.5), (4.5, 5)], [(1.5, 4.5)]]
    assert legend(display) == ["state 0", "state 1"]


def test_evidence_is_the_posterior_of_each_beginning():
    bank = LikelihoodBankClassifier(densities()["hmm"], sharpness=1.0)
    model = make_pipeline(SequenceScaler(), bank).fit(X, y)
    display = EvidenceDisplay.from_estimator(model, X[0])
    drawn = np.transpose([line.get_ydata() for line in display.ax_.lines])
    beginnings = [X[0][: n + 1] for n in range(len(X[0]))]
    assert_allclose(drawn, model.predict_proba(beginnings))
    few = EvidenceDisplay.from_estimator(model, X[0][:8], n_points=3)
    assert few.lengths.tolist() == [3, 6, 8]


def test_histories():
    hmm = densities()["hmm"].set_params(validation_fraction=0.2).fit(X)
    display = HistoryDisplay.from_estimator(hmm)
    assert legend(display) == ["training", "held out"]
    assert_array_equal(display.ax_.lines[0].get_xydata().T, [[1, 2, 3], hmm.history_])
    assert_array_equal(display.plot().ax_.lines[1].get_ydata(), hmm.validation_history_)


def test_names_stay_text():
    names = np.array([r"$\broken{$", "<b>&", "_hidden"])
    frames = [pd.DataFrame(x, columns=names[:2]) for x in X]
    bank = LikelihoodBankClassifier(densities()["hmm"]).fit(frames, names[y])
    assert legend(EvidenceDisplay.from_estimator(bank, frames[0])) == names.tolist()
    assert legend(HistoryDisplay.from_estimator(bank)) == names.tolist()
    display = StateDisplay.from_estimator(bank.estimators_[0], frames[0])
    assert legend(display)
    assert display.ax_.get_ylabel() == names[0]


def test_refused():
    mixture = densities()["diagonal"]
    with pytest.raises(NotFittedError):
        SampleDisplay.from_estimator(mixture, X)
    with pytest.raises(TypeError, match="can decode"):
        StateDisplay.from_estimator(mixture.fit(X), X[0])
    with pytest.raises(TypeError, match="needs a classifier"):
        EvidenceDisplay.from_estimator(mixture, X[0])
    with pytest.raises(ValueError, match="no column of X"):
        SampleDisplay.from_estimator(mixture, X, feature=2)
    assert not plt.get_fignums()


@pytest.mark.parametrize("dt", [1.0, "index"])
def test_a_bank_with_a_clock_is_drawn_from_its_online_filter(dt):
    frames = [pd.DataFrame(x, 0.1 * np.arange(len(x)), ["a", "b"]) for x in X]
    model = make_pipeline(SequenceScaler(), LikelihoodBankClassifier(dt=dt))
    live = model.fit(frames, y)[-1].online_filter()
    expected = [
        live.update(row, time=time if dt == "index" else None).probabilities
        for time, row in model[0].transform(frames)[0].iterrows()
    ]
    display = EvidenceDisplay.from_estimator(model, frames[0], n_points=5)
    assert_allclose(display.probabilities, np.array(expected)[display.lengths - 1])


def test_a_new_legend_has_the_same_entries():
    bank = LikelihoodBankClassifier(densities()["hmm"]).fit(X, y)
    hmm = bank.estimators_[0]
    for display in (
        SampleDisplay.from_estimator(hmm, X),
        StateDisplay.from_estimator(hmm, X[0]),
        ForecastDisplay.from_estimator(hmm, X[0], 3),
        HistoryDisplay.from_estimator(bank),
        EvidenceDisplay.from_estimator(bank, X[0]),
        ExplanationDisplay.from_estimator(bank, X[0]),
        SegmentDisplay.from_predictions(["a", None, "b"], ["a", "c", "b"]),
    ):
        first = legend(display)
        display.ax_.legend(loc="lower left")
        assert legend(display) == first != []


def test_a_new_legend_draws_names_as_the_first_does():
    names = [r"$\broken{$", "_hidden", "$5 or $6", r"a \$"]
    display = HistoryDisplay(histories=dict.fromkeys(names, np.arange(3.0))).plot()
    canvas, first = display.figure_.canvas, display.ax_.get_legend().get_texts()
    canvas.draw()
    widths = [text.get_window_extent().width for text in first]
    second = display.ax_.legend().get_texts()
    canvas.draw()
    assert_allclose([text.get_window_extent().width for text in second], widths, atol=1)


@pytest.mark.parametrize(("clock", "key"), [(True, "clock"), ("cyclic", "phase")])
def test_sequences_against_the_clock(clock, key):
    net = DiffusionNetworkDensity(clock=clock).fit(X[::3])
    display = ClockDisplay.from_estimator(net, X[::3], feature=1)
    data, mean = (line.get_xydata() for line in display.ax_.lines)
    assert_allclose(data[:, 0], np.concatenate([x[key] for x in net.smooth(X[::3])]))
    assert_allclose(data[:, 1], np.vstack(X[::3])[:, 1])
    assert_allclose(mean[:, 1], net.clock_path_[:, 1])
    with pytest.raises(TypeError, match="has a clock"):
        ClockDisplay.from_estimator(HMMDensity(2).fit(X), X)


def test_the_signal_the_score_and_the_alarms():
    x = pd.DataFrame(
        np.random.default_rng(0).normal(size=(900, 2)), columns=["a", "$b"]
    )
    x.loc[700, "$b"] = 12.0
    model = make_pipeline(SequenceScaler(), SequenceAnomalyDetector()).fit([x[:500]])
    display, seen = AnomalyDisplay.from_estimator(model, x), model[0].transform([x])
    assert display.ax_.get_ylabel() == "$b"
    assert_allclose(display.ax_.lines[0].get_ydata(), seen[0]["$b"])
    assert_allclose(
        display.score_ax_.lines[0].get_ydata(), model[1].score_frames(seen)[0]
    )
    spans = [
        path.get_extents().intervalx for path in display.ax_.collections[0].get_paths()
    ]
    assert np.diff(spans).sum() == (model[1].predict_frames(seen)[0] < 0).sum()
    with pytest.raises(TypeError, match="needs a detector"):
        AnomalyDisplay.from_estimator(HMMDensity(2).fit(X), X[0])

"""A symbol is a name: its type and its code's size change nothing."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    FisherScores,
    HMMDensity,
    LikelihoodBankClassifier,
    SequenceMixture,
)
from skdiffusion.plotting import ExplanationDisplay, ForecastDisplay, SampleDisplay
from skdiffusion.preprocessing import split_table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

WORDS = np.array(["fog", "rain", "sun"])
y = np.arange(8) % 2
_rng = np.random.default_rng(0)
CODES = [
    _rng.choice(3, 12 + i, p=np.roll([0.6, 0.3, 0.1], label))
    for i, label in enumerate(y)
]
GAPPY = [np.where(np.arange(len(x)) == 2, np.nan, x) for x in CODES]
NAMES = {
    "large": np.array([101, 2050, 9000]),
    "huge": np.array([3, 10**12, 10**13]),
    "beyond floats": 2**60 + np.arange(3),
    "text": WORDS,
}


def hmm(**options):
    settings = {"emission": CategoricalDensity(), "max_iter": 3, "random_state": 0}
    return HMMDensity(2, topology="ergodic", **settings | options)


def words(x, missing=None):
    return [missing if np.isnan(code) else str(WORDS[int(code)]) for code in x]


def test_a_negative_number_is_a_symbol_only_in_a_categorical():
    with pytest.raises(ValueError, match="Negative values in data: sequence 0"):
        hmm().fit([x - 1 for x in CODES])
    signs = hmm().fit([pd.Series(x - 1, dtype="category") for x in CODES])
    assert_array_equal(signs.categories_, [[-1, 0, 1]])
    expected = hmm().fit(CODES).score_samples(CODES)
    assert_allclose(signs.score_samples([x - 1 for x in CODES]), expected)


@pytest.mark.parametrize("model", [CategoricalDensity(), hmm()])
@pytest.mark.parametrize("name", NAMES)
def test_names_change_nothing_and_come_back(name, model):
    names = NAMES[name]
    X = [names[x] for x in CODES]
    plain, named = clone(model).fit(CODES), clone(model).fit(X)
    assert_allclose(named.score_samples(X), plain.score_samples(CODES), rtol=1e-12)
    assert_allclose(named.bic(X), plain.bic(CODES), rtol=1e-12)
    assert_array_equal(named.categories_, [names])
    codes, drawn = (m.sample(n_frames=300, random_state=0)[0] for m in (plain, named))
    assert drawn.tolist() == names[codes.astype(int)].tolist()
    gappy = X[0].astype(object)
    gappy[2] = None
    filled = names[plain.impute(GAPPY[:1])[0].astype(int)]
    assert named.impute([gappy])[0].tolist() == filled.tolist()


FORMS = {
    "list with None": words,
    "list with NaN": lambda x: words(x, np.nan),
    "objects with NA": lambda x: np.array(words(x, pd.NA), object),
    "masked": lambda x: np.ma.array(words(x, "?"), mask=np.isnan(x)),
    "series": lambda x: pd.Series(words(x)),
    "strings": lambda x: pd.DataFrame({"sky": words(x)}, dtype="string"),
    "arrow": lambda x: pd.Series(words(x), dtype="string[pyarrow]"),
    "own categories": lambda x: pd.Categorical(
        words(x), [*dict.fromkeys(words(x, "hail")), "snow"]
    ),
    "categorical column": lambda x: pd.DataFrame({"sky": words(x)}, dtype="category"),
    "nullable integers": lambda x: pd.Series(50 * x).astype("Int64"),
    "intervals": lambda x: pd.Series(pd.cut(x, [-1, 0, 1, 2])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_container_scores_as_its_codes(form):
    if form == "arrow":
        pytest.importorskip("pyarrow")
    X = [FORMS[form](x) for x in GAPPY]
    counts = np.bincount(np.concatenate([np.delete(x, 2) for x in CODES])) + 1
    logs = np.log(counts / (counts.sum() + 1))
    expected = [logs[np.delete(x, 2)].sum() for x in CODES]
    assert_allclose(CategoricalDensity(alpha=1).fit(X).score_samples(X), expected)


def test_each_column_has_its_own_alphabet_and_type():
    x = pd.DataFrame({"sky": [*"bbac"], "wet": [True, True, False, True], "n": 7})
    model = CategoricalDensity(alpha=1).fit([x])
    assert [c.tolist() for c in model.categories_] == [[*"abc"], [False, True], [7]]
    expected = [np.divide([2, 3, 2, 1], 8), np.divide([2, 4, 1, 0], 7)]
    assert_allclose(model.probabilities_, [*expected, np.divide([5, 1, 0, 0], 6)])
    assert_allclose(model.aic([x]), 2 * (3 + 2 + 1) - 2 * model.score([x]))
    gappy = pd.DataFrame({"sky": [None, "new"], "wet": [False, None], "n": [8, None]})
    (filled,) = model.impute([gappy])
    assert filled.to_numpy().tolist() == [["b", False, 8], ["new", True, 7]]
    assert CategoricalDensity().fit([x.wet]).sample()[0].dtype == bool
    with pytest.warns(UserWarning, match="plain table"):
        assert_allclose(model.score_samples(x).sum(), model.score([x]))


def test_codes_index_the_probabilities():
    model = CategoricalDensity(alpha=1).fit([np.array([101, 2050, 2050, 9000])])
    (row,) = model.probabilities_
    assert len(row) == 9002
    assert_allclose(row[[101, 2050, 9000, -1]], np.divide([2, 3, 2, 1], 8))
    unseen = [np.array([code]) for code in (0, 500, 9001, 10**15)]
    assert_allclose(model.score_samples(unseen), np.log(1 / 8))
    row[[101, 2050]] = row[[2050, 101]]
    assert_allclose(model.score([np.array([101])]), np.log(3 / 8))
    assert set(model.sample(n_frames=500)[0].ravel()) == {101, 2050, 9000}


def test_a_fixed_size_takes_text_in_sorted_order():
    X = [WORDS[x] for x in CODES]
    start = CategoricalDensity(probabilities_init=[0.2, 0.3, 0.5], max_iter=0)
    assert_allclose(start.fit(X).score([WORDS[2:]]), np.log(0.5))
    fixed = CategoricalDensity(4)
    assert_allclose(clone(fixed).fit(X).bic(X), fixed.fit(CODES).bic(CODES))
    assert_array_equal(fixed.categories_, [np.arange(4)])
    for call, message in [
        (lambda: start.score([np.array(["hail"])]), "beyond the 3.*'hail'"),
        (lambda: CategoricalDensity(2).fit(X), "beyond the 2"),
        (lambda: start.fit([WORDS[:2]]), "not clear which"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (DiagonalGMMDensity(), [WORDS], "Sequence 0 holds text"),
        (LikelihoodBankClassifier(), [WORDS], "Sequence 0 holds text"),
        (hmm(emission=[CategoricalDensity(), DiagonalGMMDensity()]), [WORDS], "text"),
        (hmm(state_column=1), [np.array([["a", "b"]])], "Column 1 of X holds text"),
        (hmm(), ["ACGT", "GGA"], "sequences of characters"),
        (hmm(), [CODES[0], WORDS], "Sequence 1 holds text"),
        (hmm(), [pd.Series(pd.date_range("2020", periods=2))], "times belong"),
        (hmm(), [np.array([None, None])], "NaN in every frame"),
    ],
)
def test_what_is_no_symbol_is_refused(model, X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(X, y[: len(X)])


def test_codes_are_refused_by_a_model_of_text():
    with pytest.raises(TypeError, match="training had symbols such as 'fog'"):
        CategoricalDensity().fit([WORDS]).score(CODES)


def test_a_sequence_of_weight_zero_adds_no_symbol():
    model = CategoricalDensity().fit([WORDS[:2], WORDS], sample_weight=[1, 0])
    assert_array_equal(model.categories_, [WORDS[:2]])


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (LikelihoodBankClassifier(hmm()), "predict_proba"),
        (SequenceMixture(CategoricalDensity(), n_components=2), "score_samples"),
        (FisherScores(hmm()), "transform"),
    ],
)
def test_estimators_around_a_density_of_text_and_their_storage(model, method):
    X = [words(x) for x in GAPPY]
    expected = getattr(clone(model).fit(GAPPY, y), method)(GAPPY)
    stored = skops.io.dumps(model.fit(X, y))
    trusted = skops.io.get_untrusted_types(data=stored)
    assert all(name.startswith("skdiffusion.") for name in trusted)
    for each in pickle.loads(pickle.dumps(model)), skops.io.loads(stored, trusted):
        assert_allclose(getattr(each, method)(X), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("size", [None, 3])
def test_partial_fit_learns_new_symbols(size):
    first, later = [np.array([*"ccb"])], [np.array([*"aac"])]
    model = CategoricalDensity(size).partial_fit(first).partial_fit(later)
    whole = CategoricalDensity(size).fit(first + later)
    assert_array_equal(model.categories_, [[*"abc"]])
    assert_allclose(model.probabilities_, whole.probabilities_)


@pytest.mark.parametrize("emission", [CategoricalDensity(), [CategoricalDensity()] * 2])
def test_an_hmm_learns_new_codes_and_keeps_its_counts(emission):
    first = [np.array([5, 9, 9, 5, 9, 9])]
    model = hmm(emission=emission, alpha=1e-9).fit(first)
    model.partial_fit([np.array([7, 2])], sample_weight=[1e-6])
    assert_array_equal(model.categories_, [[2, 5, 7, 9]])
    narrow = hmm(emission=emission, alpha=1e-9).fit(first)
    narrow.partial_fit(first, sample_weight=[1e-6])
    for new, old in zip(model.emissions_, narrow.emissions_, strict=True):
        assert_allclose(new.probabilities_, old.probabilities_, atol=1e-5)
    model.set_params(warm_start=True).fit([np.array([3, 3, 5])])
    assert_array_equal(model.categories_, [[2, 3, 5, 7, 9]])


def test_emissions_that_are_set_by_hand_keep_their_symbols():
    model = hmm().fit([WORDS])
    parts = WORDS[[0, 0, 1]], WORDS[[1, 2]]
    model.emissions_ = [CategoricalDensity(alpha=0).fit([x]) for x in parts]
    model.startprob_ = np.array([0.5, 0.5])
    scores = model.score_samples([[word] for word in WORDS])
    assert_allclose(np.exp(scores), [1 / 3, 1 / 6 + 1 / 4, 1 / 4])
    model.emissions_[0] = CategoricalDensity().fit([["hail", "fog", "sun"]])
    with pytest.raises(ValueError, match="other symbols than the HMM's"):
        model.score([WORDS])


def test_a_bank_learns_new_symbols_for_all_classes():
    X = [np.array([*text]) for text in ("ddb", "bbb", "aad", "ccc")]
    whole = LikelihoodBankClassifier(CategoricalDensity()).fit(X, [0, 1, 0, 2])
    bank = clone(whole).fit(X[:2], [0, 1]).partial_fit(X[2:3], [0])
    bank.add_classes(X[3:], [2])
    assert_allclose(bank.score_classes(X), whole.score_classes(X))
    chains = LikelihoodBankClassifier(hmm()).fit(X[:2], [0, 1])
    assert_array_equal(chains.add_classes(X[2:], [2, 3]).predict(X), range(4))
    tuned = clone(whole).set_params(discriminative=True).fit(X[:2], [0, 1])
    with pytest.warns(UserWarning, match="keeps its first alphabet"):
        tuned.partial_fit(X[2:3], [0])


def test_online_filters_take_text():
    X = [words(x) for x in GAPPY]
    model, bank = hmm().fit(X), LikelihoodBankClassifier(hmm()).fit(X, y)
    running, classes = model.online_filter(), bank.online_filter()
    x = [*X[0], "hail"]
    for symbol in x:
        running.update([symbol])
        result = classes.update([symbol])
    assert_allclose(running.log_likelihood, model.score([x]))
    assert_allclose(result.probabilities, bank.predict_proba([x])[0])


def test_flat_lists_of_text_are_sequences_whatever_their_lengths():
    model = CategoricalDensity(alpha=0).fit([[*"aab"], [*"aba"]])
    assert_allclose(model.score([[*"ab"]]), np.log(2 / 3 * 1 / 3))


def test_displays_draw_the_users_codes_and_the_places_of_text():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    ax = figure.add_subplot()
    for names, drawn in (NAMES["large"], NAMES["large"]), (WORDS, np.arange(3)):
        X = [names[x] for x in CODES]
        bank = LikelihoodBankClassifier(hmm()).fit(X, y)
        display = SampleDisplay.from_estimator(bank.estimators_[0], X, ax=ax)
        assert_array_equal(display.data[0][:, 1], drawn[CODES[0]])
        assert np.isin(display.samples[0][:, 1], drawn).all()
        display = ExplanationDisplay.from_estimator(bank, X[0], ax=ax)
        assert_array_equal(display.frames[:, 0], drawn[CODES[0]])
    with pytest.raises(ValueError, match="no mean to draw"):
        ForecastDisplay.from_estimator(bank.estimators_[0], X[0], n_frames=2, ax=ax)


def test_means_are_in_the_users_codes():
    names = NAMES["large"]
    model = hmm(alpha=0).fit([names[x] for x in CODES])
    table = np.vstack([each.probabilities_ for each in model.emissions_])
    (result,) = model.filter([np.array([2050, np.nan])])
    expected = result.probabilities[1] @ table[:, names] @ names
    assert_allclose(result.mean.ravel(), [2050, expected])
    assert model.online_filter().update([2050]).mean == 2050
    assert hmm().fit([names]).smooth([np.array([77])])[0].mean == 77


@pytest.mark.parametrize("exits", [None, [0.1, 0.4]])
def test_symbol_probabilities_against_enumeration(exits):
    model = hmm(exitprob_init=exits).fit([WORDS[x] for x in CODES])
    table = np.vstack([each.probabilities_ for each in model.emissions_])
    stay = np.ones(2) if exits is None else 1 - model.exitprob_
    past, expected = [2, 0, 1], np.zeros((3, 4))
    for ahead, row in enumerate(expected):
        for path in map(list, product(range(2), repeat=len(past) + ahead + 1)):
            arcs = model.transmat_[path[:-1], path[1:]] * stay[path[:-1]]
            chance = model.startprob_[path[0]] * arcs.prod()
            row += chance * table[path[:3], past].prod() * table[path[-1]]
    expected /= expected.sum(axis=1, keepdims=True)
    (result,) = model.forecast([WORDS[past]], 3, n_samples=4000, quantiles=[0.01])
    assert_allclose(result.symbol_probabilities, expected, rtol=1e-10)
    assert_array_equal(result.symbols[:, 0], WORDS[expected.argmax(axis=1)])
    assert_allclose((result.samples == WORDS).mean(axis=0), expected[:, :3], atol=0.04)
    assert (result.quantiles == "fog").all()
    assert np.isnan(result.mean).all()


def test_a_long_table_with_several_columns_of_symbols_and_known_states():
    table = pd.DataFrame({"id": np.repeat([0, 1], 6), "state": np.arange(12) % 2})
    table = table.assign(sky=WORDS[CODES[0]], wet=pd.Categorical([*"ny"] * 6))
    X = split_table(table, id_column="id").data
    model = hmm(state_column="state").fit(X)
    (result,) = model.forecast(X[:1], 2)
    assert result.symbol_probabilities.shape == (2, 2, 4)
    assert_allclose(result.symbol_probabilities.sum(axis=-1), 1)
    assert result.symbols[:, 1].tolist() == ["n", "y"]
    assert set(model.sample(n_frames=50)[0][:, 2]) == {"n", "y"}

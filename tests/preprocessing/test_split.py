"""From stacked frames and from long tables to sequences."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ragged import strokes

from skdiffusion import LikelihoodBankClassifier
from skdiffusion.preprocessing import split_frames, split_table

X, y, groups = strokes()
X = [np.round(256 * x) / 256 for x in X]  # such numbers survive being written as text
LENGTHS = [len(x) for x in X]
ROLES = {
    "id_column": "take",
    "time_column": "t",
    "target_column": "label",
    "group_column": "subject",
}


@pytest.fixture
def table():
    return pd.DataFrame(np.vstack(X), columns=["a", "b"]).assign(
        take=np.repeat(np.arange(len(X)), LENGTHS),
        t=np.concatenate([np.arange(n) ** 2 / 4 for n in LENGTHS]),
        label=np.repeat(y, LENGTHS),
        subject=np.repeat(groups, LENGTHS),
    )


def assert_same_sequences(got, expected=X):
    for own, x in zip(got, expected, strict=True):
        assert_array_equal(np.asarray(own, dtype=float), x)


def test_stacked_frames(table):
    assert_same_sequences(split_frames(np.vstack(X), LENGTHS))
    assert_same_sequences(split_frames(np.vstack(X).tolist(), np.array(LENGTHS, float)))
    assert_same_sequences(split_frames(np.vstack(X), np.array(LENGTHS, np.uint8)))
    parts = split_frames(table.set_index("t")[["a", "b"]], pd.Series(LENGTHS))
    assert_same_sequences(parts)
    assert parts[1].index[:3].tolist() == [0, 0.25, 1]


@pytest.mark.parametrize("lengths", [[2, 2], [3, 0], [4, -1], [1.5, 1.5], [], 3, ["3"]])
def test_wrong_lengths(lengths):
    with pytest.raises(ValueError, match="lengths"):
        split_frames(np.zeros((3, 2)), lengths)


START = pd.Timestamp(
    "2020-03-29 01:59:50", tz="Europe/Zurich"
)  # the clocks then change
VARIANTS = {
    "as it is": lambda t: t,
    "text ids": lambda t: t.astype({"take": str}),
    "named ids": lambda t: t.assign(take="rec" + t["take"].astype(str)),
    "categories": lambda t: t.assign(
        take=pd.Categorical(t["take"], range(99, -1, -1)), label=pd.Categorical(t.label)
    ),
    "datetimes": lambda t: t.assign(t=START + pd.to_timedelta(t.t, unit="s")),
    "timedeltas": lambda t: t.assign(t=pd.to_timedelta(t.t, unit="s")),
    "periods": lambda t: t.assign(
        t=(pd.Timestamp("2020") + pd.to_timedelta(t.t, unit="s")).dt.to_period("ms")
    ),
    "nullable": lambda t: t.convert_dtypes(),
    "in the index": lambda t: t.set_index(["take", "t"]),
    "one index for all": lambda t: t.set_axis([0] * len(t)),
    "through a file": lambda t: pd.read_csv(io.StringIO(t.to_csv(index=False))),
}


def class_scores(X, y):
    bank = LikelihoodBankClassifier(dt="index", discriminative=False)
    return bank.fit(X, y).score_classes(X)


@pytest.fixture(scope="module")
def plain_scores():
    return class_scores([pd.DataFrame(x, np.arange(len(x)) ** 2 / 4) for x in X], y)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_shuffled_table_gives_the_same_result(table, plain_scores, variant):
    own = VARIANTS[variant](table).sample(frac=1, random_state=0)
    untouched, data = own.copy(), split_table(own, **ROLES)
    pd.testing.assert_frame_equal(own, untouched)
    assert_same_sequences(data.data)
    assert_array_equal(data.target, y)
    assert_array_equal(data.groups, groups)
    assert data.data[0].columns.tolist() == ["a", "b"]
    assert_allclose(class_scores(data.data, data.target), plain_scores)


def test_ids_that_repeat_across_subjects_and_rows_without_times(table):
    table["take"] = table["take"] % 3 + 3 * (table["take"] // 12)
    with pytest.raises(ValueError, match="'subject' changes within sequence 0"):
        split_table(table, **ROLES)
    data = split_table(
        table,
        id_column=["subject", "take"],
        group_column="subject",
        feature_columns=["b"],
    )
    assert data.ids[:2].tolist() == [(0, 0), (0, 1)]
    assert data.target is None
    assert_same_sequences(
        data.data, [X[i][:, 1:] for i in np.argsort(groups, kind="stable")]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.to_numpy(), "must be a pandas DataFrame"),
        (lambda t: t[:0], "at least one row"),
        (lambda t: t.drop(columns="t"), "needs one column 't'"),
        (lambda t: t.rename(columns={"b": "a"}), "needs one column 'a'"),
        (lambda t: t.drop(columns=["a", "b"]), "No column"),
        (lambda t: t.assign(note="fine"), "'note' does not hold numbers"),
        (lambda t: t.astype({"t": str}), "pandas.to_datetime"),
        (lambda t: t.assign(t=t.t // 1), "Sequence 0 has two rows at one time"),
        (lambda t: t.assign(take=t["take"].mask(t.index == 7)), "missing in row 7"),
        (lambda t: t.assign(label=t.label.mask(t.index == 7)), "missing in row 7"),
        (lambda t: t.assign(subject=t.t), "'subject' changes within sequence 0"),
    ],
)
def test_an_ambiguous_table_is_refused(table, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        split_table(change(table), **ROLES)


@pytest.mark.parametrize("dtype", ["int64", "Int64", "string", "category"])
def test_labels_that_change_within_a_sequence_are_those_of_its_frames(table, dtype):
    table["label"] = (table.t > 9).astype(int).astype(dtype)
    expected = np.split(table.label.to_numpy(), np.cumsum(LENGTHS)[:-1])
    data = split_table(table.sample(frac=1, random_state=0), **ROLES)
    assert [row.tolist() for row in data.target] == [row.tolist() for row in expected]
    assert_array_equal(data.groups, groups)
    table["label"] = table.label.mask(table.index == 2)
    first = split_table(table, **ROLES).target[0]
    assert pd.isna(first).nonzero()[0].tolist() == [2]


def follow(table, message):
    """Run the code that an error gives as its mend."""
    return eval(re.search(r"table\.\w+\(.*?\)\.\w+\(\)", message)[0], {"table": table})


@pytest.mark.parametrize("names", [["a", "b"], [0, 1]])
def test_rows_of_one_variable_each_get_the_mend(table, names):
    table = table.rename(columns=dict(zip("ab", names, strict=True)))
    long = table.melt(list(ROLES.values()))
    with pytest.raises(ValueError, match=f"rows 0 and {len(table)} .*pivot") as error:
        split_table(long, **ROLES)
    assert_same_sequences(split_table(follow(long, str(error.value)), **ROLES).data)


def test_a_repeated_time_gets_its_rows_and_the_mend(table):
    twice = pd.concat([table, table[3:4]])
    with pytest.raises(ValueError, match=f"rows 3 and {len(table)} .*2.25") as error:
        split_table(twice, **ROLES)
    assert_same_sequences(split_table(follow(twice, str(error.value)), **ROLES).data)


def test_without_a_time_column_the_index_stays(table):
    data = split_table(table.set_index("t"), id_column="take")
    assert data.data[1].index[:3].tolist() == [0, 0.25, 1]


def test_row_numbers_are_no_feature_unless_asked_for(table):
    for own in table.reset_index(), pd.read_csv(io.StringIO(table.to_csv())):
        with pytest.raises(ValueError, match="looks like row numbers"):
            split_table(own, **ROLES)
        assert split_table(own, **ROLES, feature_columns=own.columns[:1]).data


def test_columns_of_objects(table):
    table = table.astype({"label": object}).assign(b=(table.b > 0).mask(table.a > 0.9))
    data = split_table(table, **ROLES)
    assert data.target.dtype.kind == "i"
    assert LikelihoodBankClassifier().fit(data.data, data.target).n_features_in_ == 2

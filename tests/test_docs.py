"""The code in the README, the manual and the docstrings runs."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot as plt
from sklearn.metrics import adjusted_rand_score
from sklearn.utils import Bunch

import skdiffusion
from skdiffusion import datasets, plotting, preprocessing
from skdiffusion.datasets import load_shoulder_exercises

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("doc/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}
PUBLIC = [
    getattr(module, name)
    for module in (skdiffusion, preprocessing, datasets, plotting)
    for name in module.__all__
]


@pytest.fixture
def run(tmp_path, monkeypatch, quiet_dask):
    """Return a function that runs a page, and gives its variables."""

    def show():
        figure = plt.gcf()
        figure.canvas.draw()
        assert figure.axes and all(axis.has_data() for axis in figure.axes)
        plt.close(figure)

    def run(page):
        namespace = {"__name__": "page"}
        for number, block in enumerate(PAGES[page], 1):
            exec(compile(block, f"{page}, block {number}", "exec"), namespace)
        namespace.get("main", lambda: None)()
        return Bunch(**namespace)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", show)
    plt.switch_backend("Agg")
    plt.close("all")
    yield run
    plt.close("all")


def few_exercises():
    """Return how three of the exercises begin."""
    whole = load_shoulder_exercises()
    rows = np.flatnonzero(whole.target < 3)
    data = [whole.data[row][:40] for row in rows]
    return Bunch(data=data, target=whole.target[rows], groups=whole.groups[rows])


@pytest.mark.parametrize("page", [page for page in PAGES if page != "index.md"])
def test_page(page, run, monkeypatch):
    if page == "README.md":  # it fits 21 banks; the first page has the whole data
        monkeypatch.setattr(datasets, "load_shoulder_exercises", few_exercises)
    run(page)
    assert any("skdiffusion" in block for block in PAGES[page])


def test_the_first_page_does_its_jobs(run):
    page = run("index.md")
    assert np.mean(page.guesses == page.y) > 0.8
    assert page.labeler.score(page.streams[8:], page.labels[8:]) > 0.8
    assert page.found.labels.tolist() == page.speakers[page.turns].tolist()
    assert adjusted_rand_score(page.speakers[:270], page.clusters) > 0.9
    alarms = np.flatnonzero(page.anomalies.scores < page.anomalies.offset)
    assert {*range(260, 290)} <= {*alarms} <= {*range(200, 350)}
    truth = page.truth[:, 0]
    assert np.std(page.filled[30:50, 0] - truth[30:50]) < 0.5 * truth.std()
    assert np.std(page.forecast.mean - truth[80:]) < 0.7 * truth.std()
    assert adjusted_rand_score(page.is_stormy, page.regimes.states) > 0.9


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *sorted(ROOT.glob("doc/*.md"))],
    ids=lambda page: page.name,
)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
        if match := re.fullmatch(r"gallery/(plot_\w+)\.rst", target):
            target = f"../examples/{match[1]}.py"
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_docstring(public):
    methods = (getattr(public, name, None) for name in dir(public) if name[0] != "_")
    for each in public, *methods:
        assert not re.search(r"(?m)^ *\{\w+\}$", each.__doc__ or ""), each
    test = doctest.DocTestParser().get_doctest(public.__doc__, {}, "example", None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0

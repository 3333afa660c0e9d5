"""The code in the README, the manual and the docstrings runs."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot as plt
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


@pytest.mark.parametrize("page", PAGES)
def test_page(page, run, monkeypatch):
    if page == "README.md":  # it fits 15 banks; `make demo` has the whole data
        monkeypatch.setattr(datasets, "load_shoulder_exercises", few_exercises)
    run(page)
    assert any("skdiffusion" in block for block in PAGES[page])


def anchors_of(page):
    text = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    titles = re.findall(r"(?m)^#+ (.*)", text)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("doc/*.md"))],
    ids=lambda page: page.name,
)
def test_links_lead_somewhere_in_the_unbuilt_manual(page):
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
    assert "```{" not in page.read_text()


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_docstring(public):
    methods = (getattr(public, name, None) for name in dir(public) if name[0] != "_")
    for each in public, *methods:
        assert not re.search(r"(?m)^ *\{\w+\}$", each.__doc__ or ""), each
    test = doctest.DocTestParser().get_doctest(public.__doc__, {}, "example", None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0

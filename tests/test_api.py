"""The public names, and the direction of imports."""

import ast
import importlib
import inspect
import pickle
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest
from ragged import ESTIMATORS, TRANSFORMERS, strokes
from sklearn.base import clone

import skdiffusion

PACKAGE = Path(skdiffusion.__file__).parent
MODULES = ["", ".datasets", ".plotting", ".preprocessing", ".testing"]
LAYERS = [
    "_core",
    "_exports _input _migrations _persistence preprocessing",
    "_training",
    "_densities",
    "_anomalies _clustering _fisher",
    "_bank",
    "_labeler _live",
    "__init__ compile datasets plotting testing",
]
LAYER_OF = {name: n for n, layer in enumerate(LAYERS) for name in layer.split()}
CORE_LAYERS = [
    "arrays",
    "runtime",
    "sequences summary model",
    "numerics",
    "sde",
    "emissions",
    "hmm",
    "network",
    "features",
    "clock",
    "fisher",
    "anomalies",
]
CORE_LAYER_OF = {
    name: n for n, layer in enumerate(CORE_LAYERS) for name in layer.split()
}


def arguments(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return inspect.Signature([p for p in bare if p.name != "self"])


def public_api():
    for suffix in MODULES:
        module = importlib.import_module(f"skdiffusion{suffix}")
        for name in module.__all__:
            public = getattr(module, name)
            # An online filter is made by an estimator's method, and not directly.
            signature = "" if name.startswith("Online") else arguments(public)
            yield f"{module.__name__}.{name}{signature}"
            members = inspect.getmembers(public) if inspect.isclass(public) else []
            for key, member in members:
                home = getattr(member, "__module__", None) or ""
                if (
                    key[0] != "_"
                    and key != "set_params"
                    and home.startswith("skdiffusion")
                ):
                    yield f"    {name}.{key}{arguments(member)}"
            if attributes := documented_attributes(public):
                yield f"    {name}: {' '.join(attributes)}"


def documented_attributes(public):
    """Return the names under "Attributes" in a docstring, as the manual shows them."""
    section = re.search(
        r"(?ms)^Attributes\n-+\n(.*?)(?=^[A-Z][\w ]+\n-+$|\Z)", inspect.getdoc(public)
    )
    entries = re.findall(r"(?m)^(\w[\w, ]*) :", section[1] if section else "")
    return sorted(name for entry in entries for name in entry.split(", "))


def test_the_manual_lists_every_public_name():
    manual = (Path(__file__).parents[1] / "doc" / "api.rst").read_text()
    modules = [importlib.import_module(f"skdiffusion{suffix}") for suffix in MODULES]
    exported = [name for module in modules for name in module.__all__]
    listed = re.findall(r"(?m)^   (?:\w+\.)?(\w+)$", manual)
    assert sorted(listed) == sorted(exported)


def test_a_fit_sets_only_the_attributes_that_the_manual_shows():
    X, y, _ = strokes(6)
    X, labels = [abs(x) // 1 for x in X], [np.arange(len(x)) // 6 for x in X]
    models = [clone(each).fit(X, y) for each in (ESTIMATORS | TRANSFORMERS).values()]
    for fitted in *models, skdiffusion.SequenceLabeler().fit(X, labels):
        shown = set(documented_attributes(type(fitted)))
        assert {key for key in vars(fitted) if key[-1] == "_" != key[0]} <= shown
        if getattr(fitted, "clock_", False):  # which stands in for the drift
            text = type(fitted).__doc__
            drift = text[text.index("  weights_ :") : text.index("  history_ :")]
            shown -= set(re.findall(r"\w+_\b", drift)) - set(vars(fitted))
        # These need column names, symbols or an option.
        optional = (
            "feature_names_in_",
            "categories_",
            "clock_",
            "lag_",
            "dispersion_[kc]",
            "direct_",
            "fast_",
            "transition_coef_",
            "covariate_",
        )
        for name in shown:
            assert hasattr(fitted, name) or re.match("|".join(optional), name), name


def test_the_public_api_is_as_released():
    pinned = (Path(__file__).parent / "api.txt").read_text().splitlines()
    assert list(dict.fromkeys(public_api())) == pinned


@pytest.mark.parametrize("suffix", MODULES)
def test_each_public_name_shows_its_source_and_is_stored_by_its_public_path(suffix):
    module = importlib.import_module(f"skdiffusion{suffix}")
    for name in module.__all__:
        public = getattr(module, name)
        # `inspect` would look for a whole class in the public module.
        members = vars(public) if inspect.isclass(public) else {name: public}
        for key, code in members.items():
            if inspect.isfunction(code) and key[0] != "_":
                assert f"def {code.__name__}(" in inspect.getsource(code)
        assert public.__module__ == module.__name__
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            stored = pickle.dumps(public, protocol)
            assert b"._" not in stored
            assert pickle.loads(stored) is public


def imports_of(path):
    """Yield the full name of each thing that a file imports."""
    package = ["skdiffusion", *path.relative_to(PACKAGE).parent.parts]
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            module = base + (node.module.split(".") if node.module else [])
            yield from ([*module, alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda p: str(p.relative_to(PACKAGE))
)
def test_imports_run_one_way_and_to_public_scikit_learn(path):
    layer = LAYER_OF[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    for top, *rest in imports_of(path):
        if top == "skdiffusion":
            assert LAYER_OF.get(rest[0], LAYER_OF["__init__"]) <= layer, rest
        elif top == "sklearn":
            assert layer > 0
            assert not any(part.startswith("_") for part in rest)


def import_graph():
    """Return, for each module of the package, those of them that it imports."""
    files = {}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        files[parts[:-1] if parts[-1] == "__init__" else parts] = path
    return {
        module: {
            tuple(name) if tuple(name) in files else tuple(name[:-1])
            for name in imports_of(path)
            if name[0] == "skdiffusion"
        }
        for module, path in files.items()
    }


def test_imports_run_one_way_inside_the_core():
    upward = [
        (".".join(module), ".".join(imported))
        for module, imports in import_graph().items()
        for imported in imports
        if module[1:2] == ("_core",)
        and CORE_LAYER_OF[imported[2]] > CORE_LAYER_OF[module[2]]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_cycle():
    graph = import_graph()
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_the_main_job_needs_no_optional_package_and_leaves_no_trace():
    code = """
import sys
class Absent:
    def find_spec(name, *_):
        if name in ("dask", "distributed", "matplotlib", "pandas"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)
from skdiffusion import LikelihoodBankClassifier, datasets, plotting, testing
X, y = datasets.load_japanese_vowels(return_X_y=True)
print(LikelihoodBankClassifier().fit(X[:270], y[:270]).score(X[270:], y[270:]))
import multiprocessing, threading
assert multiprocessing.get_start_method(allow_none=True) is None
assert threading.active_count() == 1 and "tqdm" not in sys.modules
"""
    assert float(subprocess.check_output([sys.executable, "-c", code])) > 0.97

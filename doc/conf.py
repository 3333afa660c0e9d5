import skdiffusion

project = "skdiffusion"
release = skdiffusion.__version__
copyright = "the skdiffusion developers"

extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
root_doc = "contents"
templates_path = ["_templates"]
exclude_patterns = ["_templates"]
default_role = "literal"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
numpydoc_show_class_members = False
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "ignore_pattern": r"demo\.py",
    "download_all_examples": False,
    "write_computation_times": False,
}

html_theme = "furo"
html_title = project


def is_from_scikit_learn(app, what, name, member, skip, options):
    """Leave out the methods that every estimator has; scikit-learn documents them."""
    is_foreign = (getattr(member, "__module__", None) or "").startswith("sklearn")
    return True if is_foreign or name.endswith(("_request", "set_params")) else None


def setup(app):
    app.connect("autodoc-skip-member", is_from_scikit_learn)

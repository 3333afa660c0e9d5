import re
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt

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


def add_pictures(app, page, source):
    """Run the code of a page that shows figures, and put each below its block."""
    if "plt.show()" not in source[0] or page.startswith("gallery"):
        return
    namespace = {}
    style = {"figure.figsize": (7.5, 3.2), "figure.constrained_layout.use": True}

    def with_picture(block):
        exec(block[1], namespace)
        if not plt.get_fignums():
            return block[0]
        name = f"generated/{page}-{block.start()}.png"
        plt.savefig(Path(app.srcdir, name))
        plt.close("all")
        return f"{block[0]}\n\n![The figure that this code draws]({name})"

    with plt.rc_context(style), mock.patch.object(plt, "show"):
        source[0] = re.sub(r"(?ms)^```python\n(.*?)^```", with_picture, source[0])


def setup(app):
    app.connect("source-read", add_pictures)
    app.connect("autodoc-skip-member", is_from_scikit_learn)

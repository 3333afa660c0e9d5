import re
import textwrap

import skdiffusion

project = "skdiffusion"
release = skdiffusion.__version__
copyright = "the skdiffusion developers"

extensions = [
    "matplotlib.sphinxext.plot_directive",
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
plot_include_source = True
plot_html_show_source_link = plot_html_show_formats = False
plot_formats = [("png", 100)]
plot_rcparams = {"figure.figsize": (7.5, 3.2), "figure.constrained_layout.use": True}
plot_apply_rcparams = True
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

    def as_plot(block):
        # The directive keeps one namespace, which a page must not inherit.
        context = "reset" if block.start() == first else "close-figs"
        code = textwrap.indent(block[1], "   ")
        return f"```{{eval-rst}}\n.. plot::\n   :context: {context}\n\n{code}```"

    (text,) = source
    if "plt.show()" in text:
        first = text.find("```python\n")
        source[0] = re.sub(r"^```python\n(.*?)^```", as_plot, text, flags=re.M | re.S)


def setup(app):
    app.connect("source-read", add_pictures)
    app.connect("autodoc-skip-member", is_from_scikit_learn)

"""Draw the manual's pictures anew: ``python doc/pictures.py [page.md ...]``.

A block of code that ends in ``plt.show()`` is followed by a link to its picture. The
pictures are kept in the repository, so that the pages read well unbuilt.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt

DOC = Path(__file__).resolve().parent
STYLE = {"figure.figsize": (7.5, 3.2), "figure.constrained_layout.use": True}
BLOCK = re.compile(r"(?ms)^```python\n(.*?)^```(?:\s*!\[[^]]*\]\(([^)]+)\))?")


def draw(page):
    namespace = {"__name__": "page"}
    for code, picture in BLOCK.findall(page.read_text()):
        exec(code, namespace)
        if picture:
            plt.savefig(page.parent / picture, dpi=80)
        plt.close("all")


if __name__ == "__main__":
    plt.switch_backend("Agg")
    pages = [Path(name).resolve() for name in sys.argv[1:]] or sorted(DOC.glob("*.md"))
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        plt.rc_context(STYLE),
        mock.patch.object(plt, "show"),
    ):
        for page in pages:
            if "plt.show()" in page.read_text():
                draw(page)

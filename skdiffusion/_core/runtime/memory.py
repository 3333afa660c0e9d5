"""The limit on working memory, checked before anything of that size is allocated.

It is set in the environment, which threads share and new processes inherit. It only
refuses: no size of a chunk follows it, so no result does.
"""

import math
import os

_VARIABLE = "SKDIFFUSION_MEMORY_LIMIT"
_DEFAULT = "4"


def memory_limit() -> float:
    """Return the GiB that the working arrays of one sequence or one model may take."""
    text = os.environ.get(_VARIABLE) or _DEFAULT
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if not 0 < limit < math.inf:
        raise ValueError(
            f"The environment variable {_VARIABLE} must be a positive number of GiB, "
            f"such as 16 or 0.5; got {text!r}."
        )
    return limit


def require_memory(n_values: float, cause: str) -> None:
    """Refuse a computation that would hold more float64 values than the limit."""
    needed, limit = 8.0 * n_values / 2**30, memory_limit()
    if needed > limit:
        raise ValueError(
            f"{cause} would need {needed:.3g} GiB of working memory, and the limit is "
            f"{limit:g} GiB. Choose a smaller size, cut long sequences into pieces, or "
            f"set the environment variable {_VARIABLE} to more GiB (before any worker "
            "processes start)."
        )

"""The limit on working memory, checked before anything of that size is allocated."""

MEMORY_LIMIT = 4 * 2**30
"""Bytes that the working arrays of one sequence or one model may take."""


def require_memory(n_values: float, cause: str) -> None:
    """Refuse a computation that would hold more float64 values than the limit."""
    n_bytes = 8.0 * n_values
    if n_bytes > MEMORY_LIMIT:
        raise ValueError(
            f"{cause} would need {n_bytes / 2**30:.3g} GiB of working memory, and the "
            f"limit is {MEMORY_LIMIT / 2**30:g} GiB. Choose a smaller size, or cut "
            "long sequences into pieces."
        )

"""The name of an array in annotations; docstrings give shapes and types."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

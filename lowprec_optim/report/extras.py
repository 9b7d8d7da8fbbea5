"""The packages of the `notebook` extra."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"This needs {package}. Install it with: pip install pandas matplotlib"
        ) from error


def data_frame(
    data: Sequence[Mapping[str, Any]] | Mapping[str, Any], columns: Sequence[str]
) -> Any:
    return require("pandas").DataFrame(data, columns=list(columns))

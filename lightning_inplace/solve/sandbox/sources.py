"""Shows a trial the edited source files, under their own names."""

import linecache
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from typing import Any

from lightning_inplace.solve.sandbox.overlay import Overlay
from lightning_inplace.solve.sandbox.wrapping import Function, wrap


def write(sources: Mapping[str, bytes]) -> None:
    """To the overlay, where every reader finds them."""
    for path, content in sources.items():
        with open(path, "wb") as file:
            file.write(content)
    linecache.clearcache()


def bypass_bytecode(overlay: Overlay) -> None:
    def get_code(original: Function, loader: SourceFileLoader, name: str) -> Any:
        place = overlay.locate(loader.path)
        if place.current == place.path:
            return original(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    sys.dont_write_bytecode = True
    wrap("importlib.machinery:SourceFileLoader.get_code", get_code)

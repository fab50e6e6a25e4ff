"""A source file as it is on disk, with its syntax tree."""

import ast
import sys
import warnings
from collections.abc import Iterator
from functools import cached_property
from importlib.util import decode_source
from linecache import getlines
from pathlib import Path
from types import CodeType

from lightning_inplace.source.syntax import parsed
from lightning_inplace.text import cell_name, short_path
from lightning_inplace.tracking.positions import Span, layout_of, span_of

NO_FILE = "the code is in a notebook, or has no source file"


class Unprovable(Exception):
    """Why the source does not show that an edit is right."""


class SourceFile:
    """One file's bytes, lines and syntax tree. It can tell whether it is still the code that is running."""

    def __init__(self, path: str) -> None:
        self.is_on_disk = path.endswith(".py") and Path(path).is_file()
        # A notebook's cells are in the line cache.
        self.path = path
        self.content = Path(path).read_bytes() if self.is_on_disk else "".join(getlines(path)).encode()
        if not self.content:
            raise Unprovable(NO_FILE)
        self._changed = f"{short_path(path)} no longer matches the code that is running"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the import has already shown them
                source = decode_source(self.content)
                self.lines = source.split("\n")
                self.tree = parsed(source, path)
                self._codes = list(_codes_in(compile(self.tree, path, "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            raise Unprovable(self._changed) from None
        self._nodes = [node for node in ast.walk(self.tree) if isinstance(node, (ast.expr, ast.stmt))]
        self._by_span = {span_of(node): node for node in self._nodes}  # of two with one span, the inner

    def check(self, running: CodeType) -> None:
        """Raises unless the file still compiles to this code."""
        if cell_name(self.path):  # a cell is compiled statement by statement, and an edit makes it another cell
            return
        if not (_is_among(running, self._codes) or _is_among(running, self._codes_under_pytest)):
            raise Unprovable(self._changed)

    @cached_property
    def _codes_under_pytest(self) -> list[CodeType]:
        """pytest rewrites the asserts of a test module before it compiles it."""
        rewriting = sys.modules.get("_pytest.assertion.rewrite")
        if rewriting is None or not any(isinstance(node, ast.Assert) for node in self._nodes):
            return []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(self.content)
            rewriting.rewrite_asserts(tree, self.content, self.path)
            return list(_codes_in(compile(tree, self.path, "exec", dont_inherit=True)))

    def node_at(self, span: Span) -> ast.expr | ast.stmt | None:
        """The smallest node around a span. A method call on a line of its own has the span of that line alone."""
        if span in self._by_span:
            return self._by_span[span]
        return next((node for node in reversed(self._nodes) if encloses(node, span)), None)

    def function_of(self, code: CodeType) -> ast.FunctionDef | None:
        self.check(code)
        named = (node for node in self._nodes if isinstance(node, ast.FunctionDef) and node.name == code.co_name)
        return next((node for node in named if _first_line(node) == code.co_firstlineno), None)


def encloses(node: ast.expr | ast.stmt, span: Span) -> bool:
    first, last, left, right = span_of(node)
    return (first, left) <= (span[0], span[2]) and (span[1], span[3]) <= (last, right)


def _is_among(running: CodeType, codes: list[CodeType]) -> bool:
    return any(code == running and layout_of(code) == layout_of(running) for code in codes)


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)

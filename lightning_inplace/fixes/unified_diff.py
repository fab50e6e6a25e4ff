"""Writes changed files as a diff for `git apply`, byte for byte."""

import difflib
import io
import os
import sys
import tokenize
from dataclasses import dataclass
from pathlib import Path

_DIRECTORY_AT_IMPORT = os.path.abspath(os.curdir)


@dataclass(frozen=True)
class Diff:
    """A diff as bytes for the file, and as text for the report."""

    root: str  # the folder that its paths start from
    content: bytes
    text: str


def diff_of(changes: dict[str, tuple[bytes, bytes]]) -> Diff:
    """`changes` has each file's content before and after."""
    files = {Path(path).resolve(): contents for path, contents in changes.items()}  # git follows no symbolic link
    root = os.path.commonpath([root_of(path) for path in changes])
    content = b""
    text = ""
    for file, (old, new) in sorted(files.items()):
        name = file.relative_to(root).as_posix()
        end = "\t\n" if " " in name else "\n"
        header = f"--- a/{name}{end}+++ b/{name}{end}"
        _, _, *lines = difflib.diff_bytes(
            difflib.unified_diff, io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
        )
        body = b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
        content += os.fsencode(header) + body
        text += header + body.decode(tokenize.detect_encoding(io.BytesIO(old).readline)[0])
    return Diff(root, content, text)


def root_of(path: str) -> Path:
    file = Path(path).resolve()
    repository = next((folder for folder in file.parents if (folder / ".git").exists()), None)
    start = Path(_directory_at_start()).resolve()
    return repository or (start if start in file.parents else file.parent)


def _directory_at_start() -> str:
    # Hydra may have moved into its output folder before this package was imported.
    hydra = sys.modules.get("hydra.core.hydra_config")
    if hydra is not None and hydra.HydraConfig.initialized():
        return str(hydra.HydraConfig.get().runtime.cwd)
    return _DIRECTORY_AT_IMPORT

"""Gives the overlay's paths to libraries that open files from C, C++ or Rust."""

import os
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from lightning_inplace.solve.sandbox.overlay import Overlay, exists, real
from lightning_inplace.solve.sandbox.wrapping import Function, with_argument, wrap

# The function, the position and name of its path, and if it reads, writes anew or updates the file.
# A fourth and fifth item are the position and name of an argument that says which: a mode, or a flag for sharing.
_ENTRY_POINTS: tuple[tuple[Any, ...], ...] = (
    ("torch._C:PyTorchFileWriter.__init__", 1, "", "w"),
    ("torch._C:PyTorchFileReader.__init__", 1, "", "r"),
    ("torch._C:ScriptModule.save", 1, "filename", "w"),
    ("torch._C:ScriptFunction.save", 1, "filename", "w"),
    ("torch._C:import_ir_module", 1, "", "r"),
    ("torch._C._autograd:_ProfilerResult.save", 1, "", "w"),
    ("torch:from_file", 0, "filename", "r", 1, "shared"),
    ("torch:UntypedStorage.from_file", 0, "filename", "r", 1, "shared"),
    ("safetensors:serialize_file", 1, "filename", "w"),
    ("safetensors:safe_open", 0, "filename", "r"),
    ("tokenizers:Tokenizer.save", 1, "path", "w"),
    ("tokenizers:Tokenizer.from_file", 0, "path", "r"),
    ("h5py:File.__init__", 1, "name", "r", 2, "mode"),
    ("cv2:imwrite", 0, "filename", "w"),
    ("cv2:imread", 0, "filename", "r"),
    ("cv2:VideoWriter", 0, "filename", "w"),
    ("pyarrow:memory_map", 0, "path", "r", 1, "mode"),
    ("pyarrow.parquet.core:ParquetWriter.__init__", 1, "where", "w"),
    ("pyarrow.parquet:read_table", 0, "source", "r"),
)


def redirect(overlay: Overlay) -> None:
    for name, *description in _ENTRY_POINTS:
        wrap(name, partial(_call, overlay, description))
    for module in ("sqlite3.dbapi2", "sqlite3"):
        wrap(f"{module}:connect", with_argument(0, "database", partial(_database, overlay)))
    for name in ("open", "Environment"):
        wrap(f"lmdb:{name}", partial(_lmdb, overlay))


def _call(overlay: Overlay, description: list[Any], original: Function, /, *args: Any, **kwargs: Any) -> Any:
    position, keyword, mode, *switch = description
    if switch and (given := args[switch[0]] if switch[0] < len(args) else kwargs.get(switch[1])):
        mode = given
    return with_argument(position, keyword, partial(_translate, overlay, mode))(original, *args, **kwargs)


def _translate(overlay: Overlay, mode: object, path: Any) -> Any:
    if not isinstance(path, str | bytes | os.PathLike) or not path or "://" in os.fsdecode(path):
        return path
    place = overlay.locate(path)
    if mode not in ("r", "rb"):
        with suppress(FileNotFoundError):  # each library has its own answer to a missing folder
            overlay.copy_up(place, keep=mode not in ("w", "wb"))
        return place.upper
    # Some take the format from the name, which a link's target may lack, as in Hugging Face's cache.
    with suppress(OSError):
        if os.path.samestat(real.stat(path), real.stat(place.current)):
            return path
    return place.current


def _database(overlay: Overlay, database: Any) -> Any:
    """Even a reader writes beside a database in WAL mode, so it always gets a copy, with what is still in the log."""
    name = os.fsdecode(database)
    uri = urlsplit(name) if name.startswith("file:") else None
    path = unquote(uri.path) if uri else name
    if path in ("", ":memory:") or (uri and "mode=memory" in uri.query):
        return database
    place = overlay.locate(path)
    if not exists(place.upper):
        for suffix in ("-wal", "-journal"):
            overlay.copy_up(overlay.locate(place.path + suffix))
    copy = overlay.copy_up(place)
    return f"file:{quote(copy)}?{uri.query}" if uri else copy


def _lmdb(overlay: Overlay, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> Any:
    place = overlay.locate(path)
    if kwargs.get("readonly"):  # without its lock file, a data set can be read where it is
        data = overlay.locate(f"{place.path}/data.mdb").current
        return original(os.path.dirname(data) if exists(data) else place.current, *args, **kwargs | {"lock": False})
    if os.path.isdir(path):
        overlay.copy_up(overlay.locate(f"{place.path}/data.mdb"))
    return original(overlay.copy_up(place), *args, **kwargs)

"""Puts a process of a trial into the sandbox: the first one, and each worker that does not inherit it by a fork."""

import getpass
import multiprocessing
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_inplace.solve.sandbox import backstop, commands, devices, files, native, outcome, services, sources
from lightning_inplace.solve.sandbox.outcome import Trial
from lightning_inplace.solve.sandbox.overlay import Overlay
from lightning_inplace.solve.sandbox.randomness import make_repeatable
from lightning_inplace.solve.sandbox.wrapping import Function, with_argument, wrap

_ENVIRONMENT = {
    "MPLBACKEND": "agg",
    "PYTHONDONTWRITEBYTECODE": "1",
    "GIT_OPTIONAL_LOCKS": "0",  # or `git status` rewrites the index
    "JOBLIB_MULTIPROCESSING": "0",  # its workers would start outside the sandbox
}


def contain(trial: Trial, edited: Mapping[str, bytes]) -> None:
    # What holds the project is more than a cache, and code from `torch.hub` may be among the edited files.
    precious = [Path(path).resolve() for path in (".", *edited)]
    caches = [
        str(cache) for cache in _caches(trial.scratch) if not any(path.is_relative_to(cache) for path in precious)
    ]
    os.mkdir(trial.temporary)
    os.environ.update(_ENVIRONMENT)
    _enter(trial, caches, backstop.landlock([trial.scratch, *caches]), seed=0)
    sources.write(edited)


def _caches(scratch: str) -> list[Path]:
    """The folders that are written for real: compilers must see them, and no trial should compile or download twice."""
    home = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hugging_face = os.environ.get("HF_HOME", f"{home}/huggingface")
    folders = [
        os.environ.get("HF_HUB_CACHE", f"{hugging_face}/hub"),
        os.environ.get("HF_DATASETS_CACHE", f"{hugging_face}/datasets"),
        os.environ.get("TORCH_HOME", f"{home}/torch") + "/hub",
        _inductor_cache(),
    ]
    written_natively = {
        "TRITON_CACHE_DIR": "~/.triton/cache",
        "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
        "TORCH_EXTENSIONS_DIR": f"{home}/torch_extensions",
        "HF_XET_CACHE": f"{hugging_face}/xet",
    }
    for name, default in written_natively.items():
        folders.append(os.environ.get(name, default))
        if not os.path.isdir(os.path.expanduser(folders[-1])):
            os.environ[name] = os.path.join(scratch, name.lower())
    return [path for folder in folders if (path := Path(os.path.expanduser(folder)).resolve()).is_dir()]


def _inductor_cache() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    default = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    if os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", default) == default:
        os.makedirs(default, exist_ok=True)
    return os.environ["TORCHINDUCTOR_CACHE_DIR"]


def _enter(trial: Trial, caches: list[str], is_confined: bool, seed: int) -> None:
    outcome.current = trial
    overlay = Overlay(trial.scratch, caches)
    entropy = make_repeatable(seed)
    _move_temporary_files(trial.temporary)
    files.redirect(overlay)
    native.redirect(overlay)
    sources.bypass_bytecode(overlay)
    commands.supervise(overlay, is_confined)
    services.switch_off(trial.scratch)
    devices.allow_only_one()
    if not is_confined:
        backstop.audit(overlay)

    def prepare(original: Function, name: str) -> Any:
        return {"sandbox": _Entrance((trial, caches, is_confined, entropy.draw("spawn"))), **original(name)}

    wrap("multiprocessing.spawn:get_preparation_data", prepare)
    # The fork server is outside the sandbox, so it must not import the script.
    multiprocessing.set_forkserver_preload([])
    wrap("multiprocessing.forkserver:set_forkserver_preload", lambda *_: None)


def _move_temporary_files(folder: str) -> None:
    """Sockets and compilers need real paths. The script still sees its usual folder, where it may keep data."""
    usual = (None, tempfile.gettempdir())
    wrap("tempfile:_sanitize_params", with_argument(2, "dir", lambda given: folder if given in usual else given))
    os.putenv("TMPDIR", folder)


@dataclass
class _Entrance:
    """A spawned worker enters the sandbox as it unpickles this, which is before it imports the script."""

    arguments: tuple[Trial, list[str], bool, int]

    def __reduce__(self) -> tuple[Function, tuple[Any, ...]]:
        return _enter, self.arguments

"""Makes every trial draw the same numbers and choose the same kernels. The script's own seeds still hold."""

import os
import random
import zlib
from collections import Counter
from typing import Any

import numpy
import torch
import torch.utils.deterministic

from lightning_inplace.solve.sandbox.wrapping import Function, caller, module_of, with_argument, wrap


class Entropy:
    """Stands in for the operating system's. Each module has its own stream, so that one cannot shift another's."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._draws: Counter[str] = Counter()

    def draw(self, stream: str | None = None) -> int:
        stream = stream or module_of(caller("random"))
        self._draws[stream] += 1
        return zlib.crc32(f"{self._seed} {stream} {self._draws[stream]}".encode())

    def after_fork(self) -> None:
        self._seed = self.draw("fork")
        random.seed(self._seed)  # Python has just seeded it from the operating system


def make_repeatable(seed: int) -> Entropy:
    entropy = Entropy(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    os.register_at_fork(after_in_parent=lambda: entropy.draw("fork"), after_in_child=entropy.after_fork)

    def or_drawn(given: object) -> object:
        return entropy.draw() if given is None else given

    wrap("random:seed", with_argument(0, "a", or_drawn))
    wrap("random:Random.seed", with_argument(1, "a", or_drawn))
    wrap("numpy.random.bit_generator:randbits", lambda *_: entropy.draw())  # behind every unseeded NumPy generator
    for name in ("torch:seed", "torch.random:seed"):
        wrap(name, lambda _: torch.manual_seed(entropy.draw()).initial_seed())
    for name in ("seed", "seed_all"):
        wrap(f"torch.cuda:{name}", lambda _: torch.cuda.manual_seed_all(entropy.draw()))
    _choose_deterministic_kernels()
    return entropy


def _choose_deterministic_kernels() -> None:
    def keep_on(original: Function, mode: bool, **kwargs: Any) -> None:
        original(True, **kwargs if mode else {"warn_only": True})

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    wrap("torch:use_deterministic_algorithms", keep_on)
    # That would fill `torch.empty` with NaN, which the script does not see when it runs by itself.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    type(torch.backends.cudnn).benchmark = property(lambda _: False, lambda *_: None)  # type: ignore[attr-defined]
    wrap("torch._C:_set_cudnn_benchmark", lambda original, _: original(False))

"""Sees the writes of a step with no function mode, by wrapping only torch's in-place methods and functions.

It is only a shortcut. Code that could tell a wrapper from the original, such as a compiler, a tensor subclass or
another function mode, retires the trap before it does. The watch then takes over.
"""

from lightning_inplace._torch.replacements import NN_FUNCTIONS, AnyFunction, Handler, Replacements, in_place_functions
from lightning_inplace._torch.state import has_function_modes, innermost_mode
from lightning_inplace._torch.tensors import PLAIN_TYPES, tensors_in
from lightning_inplace.origins import is_ours
from lightning_inplace.tracking.operations import describe
from lightning_inplace.tracking.threads import Args, Kwargs


class WriteTrap:
    """The wrappers, which the whole process shares. Once retired, they stay off until nobody wants them."""

    def __init__(self, handler: Handler) -> None:
        self.is_retired = False
        self._handler = handler
        self._users: set[object] = set()
        self._wrappers = Replacements({})

    def acquire(self, user: object) -> None:
        if not self._wrappers.targets:  # to find them takes a while, and most runs never need them
            targets = (each for each in in_place_functions() if _is_write(getattr(each.owner, each.name)))
            self._wrappers = Replacements(dict.fromkeys([*targets, NN_FUNCTIONS], self._handler))
        if user not in self._users:
            self._users.add(user)
            self._wrappers.acquire(user)

    def release(self, user: object) -> None:
        if user in self._users:
            self._wrappers.release(user)
            self._users.discard(user)
            if not self._users:
                self.is_retired = False
                self._wrappers.lower(self)

    def retire(self) -> None:
        if self._users:
            self.is_retired = True
            self._wrappers.lift(self)

    def reset(self) -> None:
        """For a forked child."""
        self._users.clear()
        self._wrappers.reset()


def is_for_our_mode_alone(args: Args, kwargs: Kwargs) -> bool:
    """Our own mode is on in a backward pass that has a repair. It knows the wrappers."""
    if has_function_modes() != 1 or not is_ours(innermost_mode().__torch_function__.__code__):
        return False
    return all(type(each) in PLAIN_TYPES for each in tensors_in((args, kwargs)))


def _is_write(function: AnyFunction) -> bool:
    op = describe(function)
    return op is not None and op.writes

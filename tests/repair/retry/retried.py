"""Faults that no backup can reach, so that only a retry repairs them."""

import pytest
import torch
from support import fit
from twins import actions, repaired_like_twin

from lightning_inplace import InplaceError, InplaceGuard


def shift(hidden, is_faulty):
    hidden = hidden.sigmoid()  # saves
    return hidden.add_(0.5) if is_faulty else hidden + 0.5  # writes


def shifted(self, hidden):
    """The fault, from batch `self.start` on. It shows in backward, or with aot_eager as soon as it is compiled."""
    is_faulty = not self.fixed and self.index >= getattr(self, "start", 0)
    return torch.compile(shift, backend=getattr(self, "backend", "eager"))(hidden, is_faulty)


def retried_like_twin(build, **options):
    torch.compiler.reset()
    run, twin, report = repaired_like_twin(build, **options)
    assert "run_eagerly" in actions(report)
    return run, twin


def refusal_of(build, *callbacks, steps=10, **options):
    torch.compiler.reset()
    guard = InplaceGuard(fix=True, steps=steps)
    with pytest.raises(InplaceError) as caught:
        fit(lambda: build(False), *callbacks, guard, **options)
    assert (guard.report.status, guard.report.patches) == ("failed", [])
    assert not any(conflict.repaired for conflict in guard.report.conflicts)
    assert all(conflict.save and conflict.write.line for conflict in caught.value.conflicts)
    return " ".join(str(caught.value).split())

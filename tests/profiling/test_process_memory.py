"""Measuring the peak must not swell the process."""

import sys
from pathlib import Path

import processes
import pytest

LOOP_THAT_FILLS_A_BUFFER = """
import contextlib, re, sys, time, torch
from pathlib import Path
from lightning_inplace import track

def highest_mib():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10

layer, x = torch.nn.Linear(128, 128), torch.randn(32, 128)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
with track(layer) if sys.argv[1] == "tracked" else contextlib.nullcontext() as tracker:
    for _ in range(2):
        outputs, hidden = torch.zeros(300, 32, 128), layer(x)
        for t in range(300):
            outputs[t] = hidden = hidden + x  # it saves nothing, so backward runs no Python
        outputs.mean().backward()
        optimizer.step()
assert tracker is None or tracker.report.memory.peak_bytes > outputs.numel() * 4
while any("heap.py" in frame.f_code.co_filename for frame in sys._current_frames().values()):
    time.sleep(0.01)  # a thread that never ended would make this hang
print(highest_mib())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_temporaries_of_a_long_backward_pass_do_not_pile_up():
    """Backward makes a buffer of 4.7 MiB for each of the 300 steps, which would come to 1,400 MiB."""
    Path("train.py").write_text(LOOP_THAT_FILLS_A_BUFFER)
    plain, tracked = (int(processes.run(sys.executable, "train.py", how).split()[-1]) for how in ("plain", "tracked"))
    assert tracked < plain + 300

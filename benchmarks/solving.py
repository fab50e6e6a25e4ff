"""How many runs of a script `solve` takes, and how long, from the command's start to its exit."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import print_table

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

import stale_programs as programs  # noqa: E402

HEADER = "import torch\nfrom torch import nn\n"
SCRIPTS = {
    **{name: (ROOT / "examples" / name).read_text() for name in ("gan.py", "actor_critic.py", "plain_script.py")},
    "fakes not detached": HEADER + programs.UNDETACHED_FAKES.format(judge_steps=1),
    "a recurrent state": HEADER + programs.UNROLLED.format(flag=""),
    "a penalty from before the loop": HEADER + programs.PENALTY.format(flag=""),
    "a cached forward pass": HEADER + programs.MODEL + programs.CACHED_WITH_DECAY + programs.UPDATE,
    "a list that is never emptied": HEADER + programs.MODEL + programs.NEVER_CLEARED + programs.UPDATE,
    "a gradient penalty": HEADER + programs.MODEL + programs.GRADIENT_PENALTY + programs.UPDATE,
}


def solve(source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(source)
        began = time.perf_counter()
        command = [sys.executable, "-m", "lightning_inplace", "solve", "train.py"]
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout
        diffs = sorted(each.name for each in Path(folder, "inplace").glob("*.diff"))
    result = "solved" if diffs == ["fix.diff"] else f"choices: {len(diffs)}"
    return result, int(re.search(r"(\d+) runs", said)[1]), time.perf_counter() - began


def solve_table():
    results = {name: solve(source) for name, source in SCRIPTS.items()}
    _, runs, seconds = zip(*results.values(), strict=True)
    rows = [[name, result, str(count), f"{taken:.1f}"] for name, (result, count, taken) in results.items()]
    rows.append(["the median", "", f"{median(runs):g}", f"{median(seconds):.1f}"])
    print_table("`solve` on scripts with one fault", ["", "result", "runs of the script", "seconds"], rows)

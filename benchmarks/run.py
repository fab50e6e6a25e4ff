"""Prints the tables of docs/support.md. It reads memory from /proc and sets glibc's allocator, so it needs Linux."""

import argparse
import ctypes
import subprocess
import sys

import alternatives
import overhead
import scaling
import solving

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -3, -4, -8
PARTS = ["time", "memory", "alternatives", "solve"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=40, help="interleaved rounds of the timing table")
parser.add_argument("--only", choices=PARTS, help="print only this part")
arguments = parser.parse_args()
mallopt = ctypes.CDLL(None).mallopt

if arguments.only == "time":
    # Freed memory is kept, as on a GPU. Otherwise page faults move a step's time by a tenth, at random.
    for option, value in {TRIM_THRESHOLD: 2**31 - 1, MMAP_MAX: 0, ARENA_MAX: 1}.items():
        mallopt(option, value)
    overhead.time_tables(arguments.rounds)
    overhead.first_steps_table(max(arguments.rounds // 4, 1))
elif arguments.only == "memory":
    mallopt(MMAP_THRESHOLD, 16384)  # each freed tensor is handed back at once, so the process's size follows them
    scaling.long_run_table()  # first, or memory handed back from the others would hide growth
    scaling.watch_table()
    scaling.repair_table()
    overhead.memory_table()
    scaling.growth_table()
elif arguments.only == "alternatives":
    alternatives.comparison_table()
elif arguments.only == "solve":
    solving.solve_table()
else:
    for part in PARTS:
        subprocess.run([sys.executable, __file__, "--only", part, "--rounds", str(arguments.rounds)], check=True)

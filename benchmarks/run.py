"""Prints the tables of docs/cost.md. It reads memory from /proc, so it needs Linux."""

import argparse
import os
import subprocess
import sys

import alternatives
import overhead
import scaling

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=15, help="interleaved rounds of the timing table")
parser.add_argument("--only", choices=["time", "memory"], help="print only this part")
arguments = parser.parse_args()

if arguments.only == "memory":
    overhead.memory_table()
    scaling.repair_table()
    scaling.growth_table()
    scaling.long_run_table()
else:
    overhead.time_table(arguments.rounds)
if arguments.only is None:
    alternatives.comparison_table()
    # With this threshold, glibc hands each freed tensor back at once, so the process's size follows them.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "16384"}
    subprocess.run([sys.executable, __file__, "--only", "memory"], env=environment, check=True)

"""What `make demo` shows: a GAN that `solve` mends, and a Lightning model that is repaired as it trains."""

import logging
import os
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import lightning as L
import torch
from transformer_dropout import ShapeClassifier, stretched_clouds

from lightning_inplace import InplaceGuard

SCRIPTS = Path(sysconfig.get_path("scripts"))
GAN = os.path.relpath(Path(__file__).with_name("gan.py"))


class Losses(L.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.values.append(outputs["loss"].item())


def repair_lightning_model():
    heading("2. A Lightning model that fails in backward: Trainer(callbacks=[InplaceGuard(fix=True)])")
    torch.manual_seed(0)
    guard, losses = InplaceGuard(fix=True), Losses()
    quiet = {"enable_checkpointing": False, "enable_model_summary": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=1, log_every_n_steps=5, callbacks=[guard, losses], **quiet)
    trainer.fit(ShapeClassifier(), stretched_clouds())
    print(f"The loss fell from {losses.values[0]:.2f} to {losses.values[-1]:.2f} in {len(losses.values)} steps.")
    show_changes(guard.report.diff)


def solve_gan():
    arguments = ["solve", "--dirpath", "lightning_logs/gan", GAN]
    heading(f"1. A GAN that fails in its first step: lightning-inplace {' '.join(arguments)}")
    subprocess.run([SCRIPTS / "lightning-inplace", *arguments], check=True)


def show_changes(diff):
    print("\nfix.diff changes:", *(line for line in diff.splitlines() if line.startswith(("- ", "+ "))), sep="\n")


def heading(text):
    print(f"\n\033[1m{text}\033[0m\n" if sys.stdout.isatty() else f"\n{text}\n")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # keeps its place among the guard's lines, which go to stderr
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning[.]")
    solve_gan()
    repair_lightning_model()
    heading("3. See both runs, and the second one's memory and time for each layer, in TensorBoard's In-place tab")
    print(f"{os.path.relpath(SCRIPTS)}/tensorboard --logdir lightning_logs")

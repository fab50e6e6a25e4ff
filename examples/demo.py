"""What `make demo` shows: transformer_dropout.py, diagnosed and then repaired, without Lightning's own output."""

import logging
import os
import sys
import warnings

import lightning as L
from transformer_dropout import ShapeClassifier, stretched_clouds

from lightning_inplace import InplaceError, InplaceGuard


class Losses(L.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.values.append(outputs["loss"].item())


def train(*callbacks):
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        max_epochs=1,
        log_every_n_steps=5,
        callbacks=list(callbacks),
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(ShapeClassifier(), stretched_clouds())


def heading(text):
    print(f"\n\033[1m{text}\033[0m\n" if sys.stdout.isatty() else f"\n{text}\n")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # keeps its place among the guard's lines, which go to stderr
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning[.]")

    heading("1. Diagnose a transformer that fails in backward: Trainer(callbacks=[InplaceGuard()])")
    try:
        train(InplaceGuard())
    except InplaceError as error:
        print(f"InplaceError: {error}")

    heading("2. Train the same code anyway: Trainer(callbacks=[InplaceGuard(fix=True)])")
    losses = Losses()
    train(InplaceGuard(fix=True), losses)
    print(f"\nThe loss fell from {losses.values[0]:.2f} to {losses.values[-1]:.2f} in {len(losses.values)} steps.")

    heading("3. See both runs, with memory and time for each layer, in TensorBoard's In-place tab")
    print(f"{os.path.relpath(os.path.dirname(sys.executable))}/tensorboard --logdir lightning_logs")

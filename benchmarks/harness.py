"""Trains through the real Trainer, and times the steps from outside, with no callback of its own."""

import ctypes
import logging
import os
import re
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch

import lightning_inplace.output.notices

os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler prints two lines a step
torch.set_num_threads(1)
warnings.simplefilter("ignore")
logging.disable(logging.INFO)
lightning_inplace.output.notices.say = lambda text: None


class Task(L.LightningModule):
    """`context` is entered around each forward and backward pass."""

    def __init__(self, net, context=None):
        super().__init__()
        self.net, self.context = net, context

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        return torch.nn.functional.cross_entropy(self.net(inputs), labels)

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(self.context()(closure) if self.context else closure)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)


class Feed:
    """Has a length, so that Lightning asks for each batch only when the last step is over."""

    def __init__(self, inputs, count, read):
        self.batch = inputs, torch.zeros(len(inputs), dtype=torch.long)
        self.count, self.read, self.readings = count, read, []

    def __len__(self):
        return self.count

    def __iter__(self):
        for _ in range(self.count):
            self.readings.append(self.read())
            yield self.batch


def fit(task, inputs, steps, guard=None, read=time.perf_counter):
    """What `read` gives before each of the steps, and after the last."""
    feed = Feed(inputs, steps + 1, read)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        callbacks = [guard] if guard else []
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, default_root_dir=folder, **quiet)
        trainer.fit(task, feed)
    return feed.readings


def resident_mib(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_mib(function):
    """How far the process grows while `function` runs."""
    ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier run has freed would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mib()
    function()
    return resident_mib("VmHWM") - before


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)

"""Scripts that know nothing of the tool. Under `--fix`, and with fix.diff applied, they end like corrected twins."""

import sys
from pathlib import Path

import pytest
import torch
from processes import apply_diff, run, torchrun
from support import needs_fsdp2

from lightning_inplace import Report

pytestmark = pytest.mark.slow

HUGGING_FACE = """
import torch
from torch import nn
from transformers import BertConfig, BertModel, Trainer, TrainingArguments, set_seed

class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
        self.encoder = BertModel(BertConfig(vocab_size=20, max_position_embeddings=8, **sizes))
        self.head = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(0.2, inplace=True), nn.Linear(8, 1))

    def forward(self, input_ids, labels):
        score = self.head(self.encoder(input_ids).pooler_output).sigmoid()
        score *= 4
        return {"loss": (score[:, 0] - labels).square().mean()}

set_seed(0)
model = Scorer()
data = [{"input_ids": torch.randint(20, (6,)), "labels": torch.rand(())} for _ in range(24)]
arguments = TrainingArguments(
    "trainer", use_cpu=True, per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=1,
    learning_rate=0.01, save_strategy="no", report_to=[], disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=data).train()
torch.save([model.state_dict(), torch.get_rng_state()], "result_0.pt")
"""

TWO_RANKS = """
import sys
import torch
import torch.distributed as dist
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.2, inplace=True))
        self.head = nn.Linear(8, 4)

    def forward(self, x, is_scaled, is_clipped):
        score = self.head(self.body(x)).sigmoid()
        if is_scaled:
            score *= 4
        if is_clipped:
            with torch.no_grad():
                self.head.weight.clamp_(-0.1, 0.1)
        return score.square().mean()

dist.init_process_group("gloo")
rank, is_sharded = dist.get_rank(), "fsdp2" in sys.argv
torch.manual_seed(0)
model = Model()
if is_sharded:
    from torch.distributed.fsdp import fully_shard
    fully_shard(model.body[0])
    fully_shard(model)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
torch.manual_seed(rank)
for step in range(6):
    optimizer.zero_grad()
    model(torch.randn(5, 4), rank == 1 and step > 0, rank == 1 and step == 1 and "clip" in sys.argv).backward()
    optimizer.step()
weights = {name: each.full_tensor() if is_sharded else each for name, each in model.state_dict().items()}
torch.save([weights, torch.get_rng_state()], f"result_{rank}.pt")
dist.barrier()
dist.destroy_process_group()
"""


def corrected(source):
    return source.replace("inplace=True", "inplace=False").replace("score *= 4", "score = score * 4")


def take_results():
    results = {path.name: torch.load(path) for path in Path().glob("result_*.pt")}
    for name in results:
        Path(name).unlink()
    assert results
    return results


def check_repair_and_diff(source, launch, *arguments):
    """Returns the job's one report."""
    run("git", "init", "-q")
    Path("train.py").write_text(source)
    Path("twin.py").write_text(corrected(source))
    launch("twin.py", *arguments)
    expected = take_results()

    launch("-m", "lightning_inplace", "--fix", "--steps", "3", "--dirpath", "out", "train.py", *arguments)
    torch.testing.assert_close(take_results(), expected, rtol=0, atol=0)
    (path,) = Path().rglob("report.json")
    report = Report.load(path)
    assert report.status == "repaired"
    sites = [site for conflict in report.conflicts for site in (conflict.write, conflict.save)]
    assert {Path(frame.file).name for site in sites for frame in site.stack} == {"train.py"}

    apply_diff("out/fix.diff")
    assert Path("train.py").read_text() == corrected(source)
    launch("train.py", *arguments)
    torch.testing.assert_close(take_results(), expected, rtol=0, atol=0)
    return report


def test_hugging_faces_trainer():
    report = check_repair_and_diff(HUGGING_FACE, lambda *arguments: run(sys.executable, *arguments))
    assert sorted(conflict.write.module for conflict in report.conflicts) == ["Scorer", "Scorer.head.2"]
    assert report.tracked_batches == 3 * 2


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp2", marks=needs_fsdp2)])
def test_two_ranks_under_torchrun_with_a_fault_on_rank_1_alone(strategy):
    report = check_repair_and_diff(TWO_RANKS, torchrun, strategy)
    assert {conflict.kind: conflict.ranks for conflict in report.conflicts} == {
        "inplace_flag": [0, 1],
        "augmented_assignment": [1],
    }


def test_a_fault_on_rank_1_that_cannot_be_repaired_ends_the_job():
    Path("train.py").write_text(corrected(TWO_RANKS))
    output = torchrun("-m", "lightning_inplace", "--fix", "train.py", "ddp", "clip", succeeds=False)
    assert "InplaceError" in output
    assert "rank 1)" in output
    assert "self.head.weight.clamp_(-0.1, 0.1)" in output
    (path,) = Path().rglob("report.json")
    report = Report.load(path)
    assert report.status == "failed"
    assert [(each.kind, each.ranks, each.repaired) for each in report.conflicts] == [("parameter", [1], False)]


def test_a_late_fault_on_rank_1_is_repaired_and_gets_its_diff():
    Path("train.py").write_text(TWO_RANKS.replace("inplace=True", "inplace=False").replace("step > 0", "step > 3"))
    command = ["-m", "lightning_inplace", "--fix", "--steps", "2", "--dirpath", "out", "train.py", "ddp"]
    assert "git apply out/fix.diff" in " ".join(torchrun(*command).split())
    conflicts = Report.load("out").conflicts
    assert [(each.kind, each.ranks, each.repaired) for each in conflicts] == [("augmented_assignment", [1], True)]
    run("git", "init", "-q")
    assert apply_diff("out/fix.diff") == ["score = score * 4"]

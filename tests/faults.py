"""The one table of faults that every front end must diagnose and repair.

Each model has a faulty and a corrected form, with the same forward values. `# saves` and `# writes` mark the lines that
a diagnosis must name. As a script, `python faults.py NAME faulty|fixed` trains one and stores it in `result.pt`.
"""

import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

STEPS = 5


class Fault(nn.Module):
    """Two linear layers, with the fault in `middle` between them."""

    kind: str

    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, y):
        return F.mse_loss(self.last(self.middle(self.first(x))), y)


class Residual(Fault):
    kind = "augmented_assignment"

    def middle(self, x):
        hidden = x.tanh()  # saves
        if self.fixed:
            return hidden + x
        hidden += x  # writes
        return hidden


class DropoutFlag(Fault):
    kind = "inplace_flag"

    def __init__(self, fixed):
        super().__init__(fixed)
        self.act, self.drop = nn.ReLU(inplace=True), nn.Dropout(0.25, inplace=not fixed)

    def middle(self, x):
        hidden = self.act(x)  # saves
        return self.drop(hidden)  # writes


class FunctionalFlag(Fault):
    kind = "inplace_flag"

    def middle(self, x):
        hidden = x.tanh()  # saves
        return F.relu(hidden, inplace=not self.fixed)  # writes


class ClampedSoftmax(Fault):
    kind = "underscore_method"

    def middle(self, x):
        chances = x.softmax(1)  # saves
        return chances.clamp(min=0.2) if self.fixed else chances.clamp_(min=0.2)  # writes


class MaskedColumn(Fault):
    kind = "slice_assignment"

    def middle(self, x):
        hidden = x.sigmoid()  # saves
        hidden = hidden.clone() if self.fixed else hidden
        hidden[:, 0] = 0  # writes
        return hidden


class ReusedScratch(Fault):
    kind = "out_argument"

    def middle(self, x):
        noise = torch.rand(4, device=x.device)
        hidden = x * noise  # saves
        return hidden + torch.neg(noise, out=None if self.fixed else noise)  # writes


class OtherHalf(Fault):
    kind = "sibling_view"

    def middle(self, x):
        left = x[:, :2].sin()  # saves
        x = x.clone() if self.fixed else x
        x[:, 2:].mul_(2)  # writes
        return torch.cat([left, x[:, 2:]], 1)


class Unsqueezed(Fault):
    kind = "shape_only"

    def middle(self, x):
        hidden = x.exp()  # saves
        hidden = hidden.unsqueeze(0) if self.fixed else hidden.unsqueeze_(0)  # writes
        return hidden[0]


class RunningScale(Fault):
    kind = "buffer"

    def __init__(self, fixed):
        super().__init__(fixed)
        self.register_buffer("scale", torch.ones(4))

    def middle(self, x):
        hidden = x * (self.scale.clone() if self.fixed else self.scale)  # saves
        self.scale.lerp_(x.detach().abs().mean(0), 0.5)  # writes
        return hidden


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value * value

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream


class CustomFunction(Fault):
    kind = "underscore_method"

    def middle(self, x):
        squared = Square.apply(x)  # saves
        return squared + (x.neg() if self.fixed else x.neg_())  # writes


class Recurrence(Fault):
    kind = "augmented_assignment"

    def middle(self, x):
        for _ in range(3):
            x = x.sigmoid()  # saves
            x = x.clone() if self.fixed else x
            x *= 2  # writes
        return x


class TwoAtOnce(Fault):
    kind = "underscore_method"

    def middle(self, x):
        hidden = x.tanh()  # saves
        hidden = hidden.mul(2) if self.fixed else hidden.mul_(2)  # writes
        hidden = hidden.exp()  # saves
        return hidden.sub(1) if self.fixed else hidden.sub_(1)  # writes


class CheckpointInput(Fault):
    kind = "augmented_assignment"

    def middle(self, x):
        branch = checkpoint(torch.sin, x, use_reentrant=True)  # saves
        x = x.clone() if self.fixed else x
        x += branch  # writes
        return x


class FlagOnAChunk(Fault):
    kind = "protected_view"

    def middle(self, x):
        left, right = x.chunk(2, 1)
        return torch.cat([F.relu(left, inplace=not self.fixed), right], 1)  # writes


class ClippedWeight(Fault):
    kind = "parameter"

    def middle(self, x):
        if self.fixed:
            self.clip()
        hidden = x @ self.last.weight  # saves
        if not self.fixed:
            self.clip()
        return hidden

    @torch.no_grad()
    def clip(self):
        self.last.weight.clamp_(-0.3, 0.3)  # writes


class ScaledChunk(Fault):
    kind = "protected_view"

    def middle(self, x):
        _, right = x.split(2, 1)
        right = x[:, 2:] if self.fixed else right
        right *= 2  # writes
        return x


REPAIRABLE = [
    ScaledChunk,
    Residual,
    DropoutFlag,
    FunctionalFlag,
    ClampedSoftmax,
    MaskedColumn,
    ReusedScratch,
    OtherHalf,
    Unsqueezed,
    RunningScale,
    CustomFunction,
    Recurrence,
    TwoAtOnce,
    CheckpointInput,
    FlagOnAChunk,
]
FOR_THE_AUTHOR = [ClippedWeight]
FAULTS = REPAIRABLE + FOR_THE_AUTHOR


def build(fault, fixed):
    torch.manual_seed(0)
    model = fault(fixed)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, optimizer, backward=lambda loss: loss.backward()):
    for _ in range(STEPS):
        optimizer.zero_grad()
        backward(model(torch.randn(6, 4), torch.randn(6, 4)))
        optimizer.step()


def state_of(model):
    return model.state_dict(), torch.get_rng_state()


if __name__ == "__main__":
    name, form = sys.argv[1:]
    model, optimizer = build(globals()[name], form == "fixed")
    train(model, optimizer)
    torch.save(state_of(model), "result.pt")

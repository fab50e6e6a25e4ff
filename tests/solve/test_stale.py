"""Each edit for stale weights or graphs must train as hand-corrected code does, or be offered only as a choice."""

import runpy

import pytest
import torch
from following import corrected, outcome, written
from solving import assert_trains_like, solve, source_after
from stale_programs import (
    ACTOR_CRITIC,
    CACHED_WITH_DECAY,
    GAN,
    GRADIENT_PENALTY,
    LAST_OUTPUT,
    MODEL,
    NEVER_CLEARED,
    PENALTY,
    QUEUE,
    RECURRENT,
    STATE_IN_A_MODULE,
    UNDETACHED_FAKES,
    UNROLLED,
    UPDATE,
)
from support import needs_indexing
from update_programs import (
    AVERAGED_TOO_SOON,
    BY_HAND,
    CACHED_WHEN_MISSING,
    CENTRES,
    IN_METHODS,
    LAYER_BY_LAYER,
    MULTIPLIER,
    MUTUAL,
    NEVER_ZEROED,
    ONE_SCORE_FOR_BOTH,
    PEERS,
    PROXIMAL,
    REPLAY,
    RUNNING_SCALE,
    SHARED_TARGET,
    STEM,
    TRAINED_LATER,
    TWIN_RECORDERS,
    TWO_HEADS,
    UNDER_LIGHTNING,
    USED_IN_AN_INNER_LOOP,
    VALIDATION,
    WIDTH_FROM_THE_CONSTRUCTOR,
)

slow = pytest.mark.slow
NEW_VERDICT = ("-verdict.mean()", "-judge(forged).mean()")
# Each forward pass of this judge changes its state and draws a mask.
RESTLESS_JUDGE = "nn.utils.spectral_norm(nn.Linear(3, 5)), nn.Dropout(0.3), nn.Tanh()"
CLIPPING = "    for_judge.step()\n    for weight in judge.parameters():\n        weight.data.clamp_(-0.2, 0.2)\n"

SURE = {
    "an advantage": (ACTOR_CRITIC, ("* surprise)", "* surprise.detach())")),
    "a verdict": (GAN, NEW_VERDICT),
    "a gradient penalty": (
        MODEL + GRADIENT_PENALTY + UPDATE,
        ("inputs)\n    loss", "inputs, create_graph=True)\n    loss"),
    ),
    "a second forward pass": (ONE_SCORE_FOR_BOTH, ("for_critic, score.", "for_critic, critic(code.detach()).")),
    "a verdict whose graph was freed": (
        GAN.replace("retain_graph=True", ""),
        ("verdict = judge(forged)", "verdict = judge(forged.detach())"),
        NEW_VERDICT,
    ),
    "a cycle through the painter, which has not stepped": (
        GAN.replace("-verdict.mean()", "-verdict.mean() + painter(forged[:, :2]).square().mean()"),
        NEW_VERDICT,
    ),
    "a restless judge": (GAN.replace("nn.Linear(3, 5), nn.Tanh()", RESTLESS_JUDGE), NEW_VERDICT),
    "a clipped judge": (GAN.replace("    for_judge.step()\n", CLIPPING), NEW_VERDICT),
    "a term whose weight is still zero": (
        GAN.replace("-verdict.mean()", "(_ > 20) * -verdict.mean() + forged.mean()").replace("range(3)", "range(25)"),
        NEW_VERDICT,
    ),
    "a penalty from before the loop": (
        PENALTY.format(flag=""),
        ("0.3 * shrinkage", "0.3 * model.weight.square().sum()"),
    ),
    "weight decay is no comparison": (MODEL + CACHED_WITH_DECAY + UPDATE, ("guesses[row]", "model(inputs)[row]")),
    "a write before backward": (
        MODEL + AVERAGED_TOO_SOON + UPDATE,
        ("    with torch.no_grad():\n        model[2].weight.mul_(0.9)\n", ""),
        ("loss.backward()", "loss.backward(); model[2].weight.data.mul_(0.9)"),
    ),
    "a replay buffer": (REPLAY, ("(action, ", "(action.detach(), ")),
    "a network that is trained later": (TRAINED_LATER, ("head(codes)", "head(coder(rows))")),
    "a value from the constructor": (WIDTH_FROM_THE_CONSTRUCTOR + UPDATE, ("/ self.width", "/ self.log_width.exp()")),
    "fakes in an attribute": (
        IN_METHODS,
        ("self.judge(self.fake).square()", "self.judge(self.fake.detach()).square()"),
    ),
    "peers": (PEERS.replace("FLAG", ""), ("outputs[j]", "outputs[j].detach()")),
    "peers that keep the graph": (PEERS.replace("FLAG", "retain_graph=True"), ("outputs[j]", "outputs[j].detach()")),
    "a Lagrange multiplier": (
        MODEL + MULTIPLIER,
        ("+ price * excess", "+ price.detach() * excess"),
        ("-price * excess", "-price * excess.detach()"),
    ),
    "layer by layer": (LAYER_BY_LAYER, ("block(hidden)", "block(hidden.detach())")),
    "a cache": (CACHED_WHEN_MISSING + UPDATE + VALIDATION, ("self.cache is None", "True")),
    "a cache, with both passes on one line": (
        CACHED_WHEN_MISSING.replace("loss = ", "optimizer.zero_grad()\n    ")
        + ".backward()\n    optimizer.step()\n"
        + VALIDATION,
        ("self.cache is None", "True"),
    ),
    "peers whose losses both come first": (
        MUTUAL,
        ("(ours - theirs)", "(ours - theirs.detach())"),
        ("(theirs - ours)", "(theirs - ours.detach())"),
    ),
    "a stem before the layers": (
        LAYER_BY_LAYER.replace("for hidden in torch.randn(4, 5, 3):", STEM),
        ("optimizer.step()", "optimizer.step(); hidden = hidden.detach()"),
    ),
    "no optimizer": (BY_HAND, ("hidden.tanh()", "model[0](inputs).tanh()")),
    "a result of grad that is only read": (
        MODEL + GRADIENT_PENALTY.replace("slope.square()", "slope.detach().square()") + UPDATE,
        ("inputs)\n    loss", "inputs, retain_graph=True)\n    loss"),
    ),
}
# The first replacement is the likeliest reading, which must be the first choice.
FOR_THE_AUTHOR = {
    "an unrolled state": (
        UNROLLED.format(flag=""),
        ("    for inputs in", "    memory = memory.detach()\n    for inputs in"),
    ),
    "a leak into the generator": (
        UNDETACHED_FAKES.format(judge_steps=1),
        ("judge_loss = judge(forged)", "judge_loss = judge(forged.detach())"),
    ),
    "two losses in one update": (
        MODEL + TWO_HEADS,
        ("square().mean().backward()", "square().mean().backward(retain_graph=True)"),
    ),
    "a judge that steps twice": (
        UNDETACHED_FAKES.format(judge_steps=2),
        ("judge_loss = judge(forged)", "judge_loss = judge(forged.detach())"),
    ),
    "a leak that a new verdict would keep": (
        GAN.replace("    for_painter.zero_grad()\n", "").replace(
            "    real, ", "    for_painter.zero_grad()\n    real, "
        ),
        ("painter_loss = -verdict.mean()", "for_painter.zero_grad(); painter_loss = -judge(forged).mean()"),
    ),
    "a term that trains nothing": (
        GAN.replace("= judge(forged)", "= judge(forged.detach())").replace(
            "-verdict.mean()", "forged.mean() - verdict.mean()"
        ),
        ("- verdict.mean()", "- judge(forged).mean()"),
    ),
    "a state in an object": (
        RECURRENT.format(memory="box.memory", flag=""),
        ("inputs, box.memory", "inputs, box.memory.detach()"),
    ),
    "a state in a dict": (
        RECURRENT.format(memory="store['h']", flag=""),
        ("inputs, store['h']", "inputs, store['h'].detach()"),
    ),
    "a state in a module": (
        STATE_IN_A_MODULE.format(flag="retain_graph=True"),
        ("+ self.trace", "+ self.trace.detach()"),
    ),
    "the last output": (MODEL + LAST_OUTPUT + UPDATE, ("last = now", "last = now.detach()")),
    "a queue": (MODEL + QUEUE + UPDATE, ("[codes, queue]", "[codes, queue.detach()]")),
    "a list": (MODEL + NEVER_CLEARED + UPDATE, ("optimizer.step()", "optimizer.step(); chances.clear()")),
    "the lists of two objects": (
        MODEL + TWIN_RECORDERS + UPDATE,
        ("optimizer.step()", "optimizer.step(); taught.outputs.clear(); learnt.outputs.clear()"),
    ),
    "a sum": (MODEL + NEVER_ZEROED + UPDATE, ("    for inputs in", "    loss = 0\n    for inputs in")),
    "old weights beside new": (MODEL + PROXIMAL + UPDATE, ("- start)", "- start.detach())")),
    "under Lightning": (
        UNDER_LIGHTNING,
        ("rows, self.state)", "rows, None if self.state is None else self.state.detach())"),
    ),
}


def cases(table, quick):
    return [pytest.param(name, marks=[needs_indexing, *[slow] * (index >= quick)]) for index, name in enumerate(table)]


@pytest.mark.parametrize("name", cases(SURE, quick=3))
def test_a_sure_edit_trains_as_corrected_code(name):
    source, *replacements = SURE[name]
    solved = solve(source)
    assert (solved.status, solved.names) == (0, ["fix.diff"]), solved.text
    assert_trains_like(solved.diffs[0], source, *replacements)


@pytest.mark.parametrize("name", cases(FOR_THE_AUTHOR, quick=2))
def test_only_choices_are_offered_where_intent_decides(name):
    source, *replacements = FOR_THE_AUTHOR[name]
    solved = solve(source)
    assert solved.status == 1, solved.text
    assert solved.names == [f"choice_{number}.diff" for number in (1, 2, 3)][: len(solved.names)] != [], solved.text
    assert_trains_like(solved.diffs[0], source, *replacements)
    assert all(each.evidence.count(". ") >= 1 for each in solved.report.solutions)


@slow
def test_a_forward_pass_is_not_repeated_in_a_loop_that_only_uses_it():
    source = MODEL + USED_IN_AN_INNER_LOOP + UPDATE
    solved = solve(source)
    assert "    guesses = model(inputs)\n    for row in" in source_after(solved.diffs[0]), solved.text
    assert_trains_like(solved.diffs[0], source, ("guesses[row]", "model(inputs)[row]"))


@slow
def test_a_target_from_untrained_networks_is_detached_for_every_loss():
    solved = solve(SHARED_TARGET)
    edit = "1 + lagging(rows)", "(1 + lagging(rows)).detach()"
    assert (solved.names, source_after(solved.diffs[0])) == (["fix.diff"], SHARED_TARGET.replace(*edit)), solved.text


@slow
@needs_indexing
def test_a_table_that_is_updated_after_its_use_keeps_no_graph():
    source = MODEL + CENTRES + UPDATE
    solved = solve(source)
    assert_trains_like(solved.diffs[0], source, ("codes.mean(0)", "codes.mean(0).detach()"))
    variables = runpy.run_path(str(written(source_after(solved.diffs[0]))))
    assert variables["centres"].grad_fn is None


# Each fails with `flag` off, and is then solved. The edit must not spoil what the script does with `flag` on.
WITH_A_FLAG = {
    "a branch changes the value that is computed again": (
        GAN.replace("    judge_loss =", "    if flag:\n        verdict = verdict * 2\n    judge_loss ="),
        ("-verdict.mean()", "-2 * judge(forged).mean()"),
    ),
    "a branch trains the network behind a target": (
        SHARED_TARGET.replace(
            "for rows in",
            "weights = [*critics[1].parameters()]\nif flag:\n    weights += lagging.parameters()\n"
            "second = torch.optim.SGD(weights, 0.1)\nfor rows in",
        ),
        ("critics[0](rows) - goal", "critics[0](rows) - goal.detach()"),
    ),
    "a branch reads the graph of a target": (
        SHARED_TARGET.replace(
            "    descend(first",
            "    if flag:\n        seen += torch.autograd.grad(goal.sum(), lagging[0].bias, retain_graph=True)\n"
            "    descend(first",
        ),
        ("critics[0](rows) - goal", "critics[0](rows) - goal.detach()"),
    ),
}


@slow
@pytest.mark.parametrize("name", WITH_A_FLAG)
def test_a_sure_edit_suits_a_branch_that_has_not_run(name):
    source, replacement = WITH_A_FLAG[name]
    source = f"flag = False\n{source}"
    solved = solve(source)
    assert solved.names == ["fix.diff"], solved.text
    switch = "flag = False", "flag = True"
    mended = outcome(corrected(source_after(solved.diffs[0]), switch))
    torch.testing.assert_close(mended["seen"], outcome(corrected(source, switch, replacement))["seen"])


@slow
def test_a_cache_that_another_line_may_preset_is_left_to_the_author():
    preset = "if len(seen):\n    model.cache = torch.ones(6, 3)\nfor row in"
    solved = solve(CACHED_WHEN_MISSING.replace("for row in", preset) + UPDATE)
    assert solved.names[0] == "choice_1.diff", solved.text
    assert "another line gives that attribute a value" in solved.text


@slow
def test_a_running_average_may_be_a_constant_in_its_own_batch_too():
    source = MODEL + RUNNING_SCALE + UPDATE
    solved = solve(source)
    assert solved.status == 1, solved.text
    assert_trains_like(solved.diffs[-1], source, ("0.1 * error", "0.1 * error.detach()"))


@slow
def test_only_a_needless_retain_graph_is_dropped():
    assert "retain_graph" not in source_after(solve(ACTOR_CRITIC).diffs[0])
    assert "retain_graph" in source_after(solve(GAN).diffs[0])  # both losses still go through the painter


@slow
def test_a_line_that_would_draw_other_data_is_never_a_sure_edit():
    loop = "guesses = model(torch.randn(6, 3))\nfor row in range(3):\n    loss = guesses[row].square().mean()"
    solved = solve(MODEL + loop + UPDATE)
    assert "fix.diff" not in solved.names
    assert "draws new random values" in solved.report.solutions[0].evidence

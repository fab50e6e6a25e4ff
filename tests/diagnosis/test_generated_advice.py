"""Random programs with aliases and containers. No edit in the advice may change a value or a gradient."""

import torch
from following import edited, edits_in, failure, run, written
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

# Every value is 2 x 2, so that any two go together.
PROGRAM = """
class Box:
    pass

def same(value):
    return value

def shift(value):
    value += 1

def forward(weight):
    box, items, table = Box(), [], dict()
{body}

weight = torch.tensor([[0.3, -0.5], [0.2, -0.1]], dtype=torch.float64, requires_grad=True)
values = forward(weight)
sum((value * value.detach().cos()).sum() for value in values).backward()
"""
# Each saves `h`, as its own result or as its input.
SAVES = [
    ["h = weight.tanh()", "other = weight * 2"],
    ["h = weight * 3", "other = h.sin()"],
    ["h = weight + 1", "other = h @ weight"],
]
# A statement that holds on to a tensor, and the expression that then reaches it.
HOLDERS = [
    ("alias{n} = {a}", "alias{n}"),
    ("items.append({a})", "items[-1]"),
    ("pair{n} = [other, {a}]", "pair{n}[1]"),
    ("table['k{n}'] = {a}", "table['k{n}']"),
    ("record{n} = dict(value={a})", "record{n}['value']"),
    ("box.field{n} = {a}", "box.field{n}"),
    ("view{n} = {a}.t()", "view{n}"),
    ("view{n} = {a}[:]", "view{n}"),
    ("passed{n} = same({a})", "passed{n}"),
]
WRITES = [
    "{a} += 1",
    "{a} *= weight.cos()",
    "{a}.mul_(2)",
    "{a}.sigmoid_()",
    "{a}[0] = 0.5",
    "{a}[:, 1] -= 1",
    "nn.functional.leaky_relu({a}, 0.2, inplace=True)",
    "{a} = nn.functional.elu({a}, inplace=True)",
    "shift({a})",
]


@st.composite
def programs(draw):
    lines, names = list(draw(st.sampled_from(SAVES))), ["h"]
    for n in range(draw(st.integers(0, 3))):
        statement, name = draw(st.sampled_from(HOLDERS))
        lines.append(statement.format(n=n, a=draw(st.sampled_from(names))))
        names.append(name.format(n=n))
    for write in draw(st.lists(st.sampled_from(WRITES), min_size=1, max_size=2)):
        lines.append(write.format(a=draw(st.sampled_from(names))))
    lines.append(f"return [other, {', '.join(draw(st.lists(st.sampled_from(names[::-1]), min_size=1, unique=True)))}]")
    return PROGRAM.format(body="\n".join(f"    {line}" for line in lines))


def values_and_gradient(path):
    variables = run(path)
    return [value.detach() for value in variables["values"]], variables["weight"].grad


def test_an_advised_edit_keeps_every_value_and_gives_the_true_gradient():
    got_an_edit = []

    # Shrinking would take minutes, and these programs are short already.
    @settings(
        max_examples=60,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def follow(source):
        path = written(source)
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy):
            expected = values_and_gradient(path)
        advice = [conflict.advice for conflict in failure(path).conflicts]
        got_an_edit.append(all(map(edits_in, advice)))
        if got_an_edit[-1]:
            torch.testing.assert_close(values_and_gradient(edited(path, edits_in(*advice))), expected)

    follow()
    assert sum(got_an_edit) >= 0.7 * len(got_an_edit)

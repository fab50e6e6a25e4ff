"""The `%%inplace` cell magic, which `%load_ext lightning_inplace` registers."""

import ast
import shlex
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display

from lightning_inplace.integrations.plain import Tracker
from lightning_inplace.options import DEFAULT_STEPS, parse_every, parse_steps
from lightning_inplace.run.front_end import FrontEnd

REPORT_VARIABLE = "inplace_report"


class _CellTracker(Tracker):
    _FRONT_END = FrontEnd(
        "%%inplace --fix", "%%inplace --steps {0} would track it.", ignore_option="--ignore {0}", shows_report=True
    )


@magics_class
class InplaceMagics(Magics):
    """The magics of this package."""

    @cell_magic
    def inplace(self, line: str, cell: str) -> object:
        """Tracks the cell, and shows its report, which is also kept in `inplace_report`.

        Usage: %%inplace [MODEL] [--fix] [--steps N] [--every N] [--strict] [--ignore PATTERN] [--dirpath DIR]

        MODEL is the variable whose modules give the layers their names. The options mean what the command's do.
        """
        shell: Any = self.shell
        options = vars(_parser().parse_args(shlex.split(line, comments=True)))
        if (name := options["model"]) is not None:
            if name not in shell.user_ns:
                raise UsageError(f"there is no variable {name!r}. Leave it out if this cell makes the model.")
            options["model"] = shell.user_ns[name]
        try:
            tracker = _CellTracker(**options)
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from None
        statements, last = _compiled(shell, cell)
        try:
            with tracker:
                exec(statements, shell.user_global_ns, shell.user_ns)
                result = None if last is None else eval(last, shell.user_global_ns, shell.user_ns)
        finally:
            shell.user_ns[REPORT_VARIABLE] = tracker.report
        display(tracker.report)
        return None if cell.rstrip().endswith(";") else result


def _parser() -> MagicArgumentParser:
    parser = MagicArgumentParser(prog="%%inplace")
    parser.add_argument("model", nargs="?")
    parser.add_argument("--fix", action="store_true")
    parser.add_argument("--steps", type=parse_steps, default=DEFAULT_STEPS)
    parser.add_argument("--every", type=parse_every)
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--ignore", action="append")
    parser.add_argument("--dirpath")
    return parser


def _compiled(shell: Any, cell: str) -> tuple[Any, Any]:
    """The cell's statements, and apart from them a last expression, whose value the notebook shows."""
    # IPython has taken the magic's own line off, and the numbers are to be those that the user sees.
    source = "\n" * (1 + len(cell) - len(cell.lstrip("\n"))) + shell.transform_cell(cell)
    number = len(shell.user_ns["_ih"]) - 1
    name = shell.compile.cache(source, number, source)
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    return shell.compile(tree, name, "exec"), last and shell.compile(ast.Expression(last.value), name, "eval")

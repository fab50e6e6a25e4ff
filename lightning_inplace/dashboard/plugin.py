"""Serves the tab's files and data. TensorBoard imports this module at every start, whatever the logs hold."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request

from lightning_inplace.dashboard.runs import DAMAGE, Runs, unreadable
from lightning_inplace.dashboard.view import comparison_view, report_view
from lightning_inplace.output.tags import PLUGIN_NAME

_STATIC = Path(__file__).parent / "static"
# Not the mimetypes module: on Windows it can call JavaScript plain text, which browsers refuse to import.
_CONTENT_TYPES = {".js": "text/javascript", ".css": "text/css"}


class InplacePlugin(TBPlugin):  # type: ignore[misc]
    plugin_name = PLUGIN_NAME

    def __init__(self, context: TBContext) -> None:
        self._runs = Runs(context.data_provider)

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/static/index.js", tab_name="In-place")

    def is_active(self) -> bool:
        """TensorBoard shows the tab anyway once a run has data under this plugin's name."""
        return False

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        files = {
            f"/static/{file.name}": self._serve_file for file in _STATIC.iterdir() if file.suffix in _CONTENT_TYPES
        }
        routes = {
            "/runs": self._serve_runs,
            "/report": self._serve_report,
            "/comparison": self._serve_comparison,
            **files,
        }
        return {path: Request.application(serve) for path, serve in routes.items()}

    def _serve_file(self, request: Request) -> Any:
        file = _STATIC / request.path.rpartition("/")[2]
        return Respond(request, file.read_bytes(), _CONTENT_TYPES[file.suffix])

    def _serve_runs(self, request: Request) -> Any:
        return Respond(request, self._runs.listing(request), "application/json")

    def _serve_report(self, request: Request) -> Any:
        """The run's newest report, a `problem` to show, or both. `pending` asks the page to try again."""
        run = self._runs.read(request, request.args.get("run", ""))
        answer: dict[str, Any] = {"problem": run.problem, "pending": run.pending}
        try:
            if run.report is not None:
                answer |= {"report": report_view(run.report, run.diff, run.folder), "step": run.step}
        except DAMAGE as error:
            answer["problem"] = unreadable(error)
        return Respond(request, answer, "application/json")

    def _serve_comparison(self, request: Request) -> Any:
        runs = {side: self._runs.read(request, request.args.get(side, "")) for side in ("before", "after")}
        problems = [f"{request.args.get(side, '')}: {run.problem}" for side, run in runs.items() if run.problem]
        answer: dict[str, Any] = {"problem": " ".join(problems), "pending": any(run.pending for run in runs.values())}
        before = runs["before"].report
        after = runs["after"].report
        try:
            if before is not None and after is not None:
                answer["comparison"] = comparison_view(before, after)
        except DAMAGE as error:
            answer["problem"] = f"These runs cannot be compared, since a report is damaged: {error}."
        return Respond(request, answer, "application/json")

"""Serves the tab's files and data. TensorBoard imports this module at every start, whatever the logs hold."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.data.provider import RunTagFilter
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request

from lightning_inplace.dashboard.view import report_view
from lightning_inplace.output.tags import ANNOUNCEMENT_TAG, PLUGIN_NAME, REPORT_TAG
from lightning_inplace.report import Report

_STATIC = Path(__file__).parent / "static"
# Not the mimetypes module: on Windows it can call JavaScript plain text, which browsers refuse to import.
_CONTENT_TYPES = {".js": "text/javascript", ".css": "text/css"}

_NO_REPORT = "This run has no report yet. It is still in its tracked steps, or its event file was cut short."
_OLD_REPORT = (
    "This is an earlier report. The newest is incomplete: it is still being written, or the event file was cut short."
)


class InplacePlugin(TBPlugin):  # type: ignore[misc]
    plugin_name = PLUGIN_NAME

    def __init__(self, context: TBContext) -> None:
        self._provider = context.data_provider

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/static/index.js", tab_name="In-place")

    def is_active(self) -> bool:
        """TensorBoard shows the tab anyway once a run has data under this plugin's name."""
        return False

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        files = {
            f"/static/{file.name}": self._serve_file for file in _STATIC.iterdir() if file.suffix in _CONTENT_TYPES
        }
        routes = {"/runs": self._serve_runs, "/report": self._serve_report, **files}
        return {path: Request.application(serve) for path, serve in routes.items()}

    def _serve_file(self, request: Request) -> Any:
        file = _STATIC / request.path.rpartition("/")[2]
        return Respond(request, file.read_bytes(), _CONTENT_TYPES[file.suffix])

    def _serve_runs(self, request: Request) -> Any:
        """The runs, newest first. It reads no report, so the page can poll it."""
        announcements = self._latest(request, ANNOUNCEMENT_TAG)
        runs = [{"name": run, "written": datum.wall_time} for run, datum in announcements.items()]
        return Respond(request, sorted(runs, key=lambda run: -run["written"]), "application/json")

    def _serve_report(self, request: Request) -> Any:
        return Respond(request, self._read_run(request, request.args.get("run", "")), "application/json")

    def _read_run(self, request: Request, run: str) -> dict[str, Any]:
        """The run's newest report, a `problem` to show, or both. `pending` asks the page to try again."""
        announcement = self._latest(request, ANNOUNCEMENT_TAG, [run]).get(run)
        datum = self._latest(request, REPORT_TAG, [run]).get(run)
        if datum is None:
            return {"problem": _NO_REPORT, "pending": True}
        pending = announcement is not None and announcement.wall_time > datum.wall_time
        try:
            view = report_view(Report.from_json(zlib.decompress(datum.numpy.item())))
        except (AttributeError, TypeError, ValueError, zlib.error) as error:
            return {"problem": f"This run's report cannot be read: {error}.", "pending": pending}
        return {"report": view, "step": datum.step, "problem": _OLD_REPORT if pending else "", "pending": pending}

    def _latest(self, request: Request, tag: str, runs: list[str] | None = None) -> dict[str, Any]:
        series = self._provider.read_tensors(
            plugin_util.context(request.environ),
            experiment_id=plugin_util.experiment_id(request.environ),
            plugin_name=PLUGIN_NAME,
            downsample=1,  # The last datum is always kept.
            run_tag_filter=RunTagFilter(runs=runs, tags=[tag]),
        )
        return {run: tags[tag][-1] for run, tags in series.items() if tags.get(tag)}

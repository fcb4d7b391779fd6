"""Serves the tab: its static files, its data and its downloads."""

import functools
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug import Request, Response

from kerasdebug.diff.export_formats import zip_chunks
from kerasdebug.diff.reproducer.script import DATA_SUFFIX
from kerasdebug.errors import UsageError
from kerasdebug.events.format import PLUGIN_NAME
from kerasdebug.paths import safe_name
from tensorboard_plugin_kerasdebug import routes, summary_routes
from tensorboard_plugin_kerasdebug.catalog import Catalog
from tensorboard_plugin_kerasdebug.packet import pack
from tensorboard_plugin_kerasdebug.queries import Query

_STATIC = Path(__file__).parent / "static"
_STATIC_TYPES = {".js": "text/javascript", ".css": "text/css"}
_BYTES = "application/octet-stream"
_SEARCH_SECS = 1.0


class Plugin(base_plugin.TBPlugin):
    plugin_name = PLUGIN_NAME

    def __init__(self, context: base_plugin.TBContext) -> None:
        spec = getattr(context.flags, "logdir_spec", "")
        interval = getattr(context.flags, "reload_interval", 0)
        self._catalog = Catalog(context.logdir or "", spec or "", interval)
        # As TensorBoard's own loaders do, read while the browser is still starting.
        self._search = self._start_search()

    def _start_search(self) -> threading.Thread:
        def search() -> None:
            self._catalog.refresh()
            self._catalog.summaries.refresh()

        thread = threading.Thread(target=search, name=PLUGIN_NAME, daemon=True)
        thread.start()
        return thread

    def is_active(self) -> bool:
        # TensorBoard also shows the tab as soon as its own loader has seen one of our headers.
        # Summaries have none, so look again for a run that began after TensorBoard did.
        if not self._catalog.has_files:
            if not self._search.is_alive():
                self._search = self._start_search()
            self._search.join(_SEARCH_SECS)
        return self._catalog.has_files

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path="/static/index.js")

    def get_plugin_apps(self) -> dict[str, Any]:
        handlers: dict[str, Callable[[Request], Response]] = {"/export": self._export}
        for route in (*routes.DATA_ROUTES, *summary_routes.DATA_ROUTES):
            handlers[f"/{route.__name__}"] = functools.partial(self._data, route)
        for path in _STATIC.rglob("*"):
            if path.suffix in _STATIC_TYPES:
                name = path.relative_to(_STATIC).as_posix()
                handlers[f"/static/{name}"] = functools.partial(_static, path)
        return {name: _application(handler) for name, handler in handlers.items()}

    def _data(self, route: Callable[[Catalog, Query], Any], request: Request) -> Response:
        return _respond(request, pack(route(self._catalog, request.args)), _BYTES)

    def _export(self, request: Request) -> Response:
        form, run = request.args.get("format", "json"), safe_name(request.args.get("run", ""))
        if form != "py":
            step, export = routes.prepare_export(self._catalog, request.args)
            return _download(f"tensor-diff_{run}_step{step}.{form}", export.chunks(form))
        step, script = routes.prepare_script(self._catalog, request.args)
        stem, text = f"reproducer_step{step}", script.text.encode()
        if script.data is None:
            return _download(f"{stem}.py", [text])
        files = {f"{stem}.py": [text], f"{stem}.py{DATA_SUFFIX}": [script.data]}
        return _download(f"{stem}.zip", zip_chunks(iter(files.items()), compress=False))


def _download(name: str, chunks: Iterable[bytes]) -> Response:
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return Response(chunks, headers=headers, content_type=_BYTES)


def _application(handler: Callable[[Request], Response]) -> Any:
    @Request.application
    def application(request: Request) -> Response:
        try:
            return handler(request)
        except UsageError as error:
            return _respond(request, str(error).encode(errors="replace"), "text/plain", code=400)

    return application


def _static(path: Path, request: Request) -> Response:
    return _respond(request, path.read_bytes(), _STATIC_TYPES[path.suffix])


def _respond(request: Request, content: bytes, content_type: str, code: int = 200) -> Response:
    response: Response = http_util.Respond(request, content, content_type, code=code)
    return response

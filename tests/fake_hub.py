"""The few requests of the Hugging Face hub that downloads use, served on loopback from folders."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest


@dataclass
class Hub:
    #: By a model's name, the folder of each commit. The last is the newest.
    commits: dict[str, dict[str, Path]] = field(default_factory=dict)
    gated: set[str] = field(default_factory=set)
    #: The paths that it has been asked for.
    requests: list[str] = field(default_factory=list)

    def publish(self, name, folder):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits.setdefault(name, {})[commit] = Path(folder)
        return commit

    def answer(self, path):
        """The status, the headers and the content."""
        self.requests.append(path)
        match = re.fullmatch(r"(?:/api/models)?/(.+?)/(resolve|tree)/([^/?]+)/?([^?]*).*", path)
        name, kind, revision, file = match.groups() if match else [None] * 4
        if name in self.gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if name not in self.commits:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = list(self.commits[name])[-1] if revision == "main" else revision
        if commit not in self.commits[name]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        folder = self.commits[name][commit]
        if kind == "tree":
            files = [
                {"type": "file", "path": it.name, "size": 1, "oid": "0"} for it in folder.iterdir()
            ]
            return 200, {}, json.dumps(files).encode()
        if not (folder / file).is_file():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        content = (folder / file).read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content


@contextmanager
def serving(cache):
    """This process and those that it forks then use this hub, and this cache."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, content = hub.answer(self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        address = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        patch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()

"""A Hub on this machine, which the real client talks to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, file_download, hf_api, hf_hub_url, utils

MODEL = "some/model"


def set_offline(offline):
    """Within `serving`, which restores it. Older clients read it when they make a session."""
    constants.HF_HUB_OFFLINE = offline
    getattr(utils, "reset_sessions", lambda: None)()


class Hub:
    """Holds one model. `downloads` has the files that were fetched whole."""

    def __init__(self):
        self.commits, self.downloads = {}, []
        self.after_download = lambda: None
        self.lists_files = True

    def push(self, files):
        self.commits[f"{len(self.commits):040x}"] = files

    def push_folder(self, folder):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.push({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    def answer(self, method, path, wanted_range):
        found = re.fullmatch(f"(?:/api/models)?/{MODEL}/(tree|resolve)/([^/]+)/?(.*)", path)
        if not found:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        action, revision, name = found.groups()
        commit = max(self.commits) if revision == "main" else revision
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, headers = self.commits[commit], {"X-Repo-Commit": commit}
        if action == "tree" and self.lists_files:
            entries = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]
            return 200, headers, json.dumps(entries).encode()
        if name not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        headers["ETag"] = hashlib.sha256(files[name]).hexdigest()
        if wanted_range:
            first, last = map(int, re.findall("[0-9]+", wanted_range))
            return 206, headers, files[name][first : last + 1]
        if method == "GET":
            self.downloads.append(name)
            self.after_download()
        return 200, headers, files[name]


@contextmanager
def serving(cache, monkeypatch):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            status, headers, body = hub.answer(self.command, path, self.headers["Range"])
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for module in constants, file_download:  # older clients keep a copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        assert hf_hub_url(MODEL, "file").startswith(endpoint)
        set_offline(False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            set_offline(False)
            server.shutdown()

"""A Hugging Face hub on loopback, with as much of the API as reading a data set needs."""

import hashlib
import io
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import yaml

_ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


def dataset_files(subset, **splits):
    """Returns a repository's files, laid out as `push_to_hub` does."""
    files = {}
    for split, records in splits.items():
        content = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content)
        files[f"{subset}-{split}.parquet"] = content.getvalue()
    data_files = [{"split": split, "path": path} for split, path in zip(splits, files, strict=True)]
    card = yaml.safe_dump({"configs": [{"config_name": subset, "data_files": data_files}]})
    return files | {"README.md": f"---\n{card}---\n".encode()}


@contextmanager
def serving(repositories):
    """Each repository maps its commits, oldest first, to their files. Yields the hub's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
            if not route or route[1] not in repositories:
                return self.reply(404, error="RepoNotFound")
            name, action, revision, path = route.groups()
            commits = repositories[name]
            commit = list(commits)[-1] if revision in (None, "main") else revision
            if commit not in commits:
                return self.reply(404, error="RevisionNotFound")
            files = commits[commit]
            if path and path not in files:
                return self.reply(404, commit=commit, error="EntryNotFound")
            if action == "resolve":
                return self.reply(200, files[path], commit)
            listing = {"id": name, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
            if action == "tree":
                listing = [
                    {"type": "file", "path": file, "size": len(content), "oid": _digest(content)}
                    for file, content in files.items()
                ]
            return self.reply(200, json.dumps(listing).encode(), commit)

        do_HEAD = do_GET

        def reply(self, status, body=b"", commit="", error=""):
            self.send_response(status)
            headers = {"X-Repo-Commit": commit, "X-Error-Code": error, "ETag": _digest(body)}
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                if value:
                    self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _digest(content):
    return hashlib.sha1(content).hexdigest()

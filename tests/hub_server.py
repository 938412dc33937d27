"""As much of the Hub as the real client needs to push and download, on the loopback interface."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`repos` holds each repository's files by name, under "me/name" or "me/name@branch".

    `refused` holds the status that a repository or a file, "me/name/file", gets when it is read.
    `reads` has the method and the path of each request that only reads.
    One that `is_mirror` does not say why a file is not found.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.refused, self.reads = {}, {}, []
        self.is_mirror = False

    def commit_of(self, repo):
        return hashlib.sha1(repr(self.repos[repo]).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.path == "/api/repos/create":
            repo = "{organization}/{name}".format(**json.loads(body))
            hub.repos.setdefault(repo, {})
            return self.reply({"url": f"{hub.url}/{repo}"})
        repo, action, branch = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)/([^?]+)", self.path).groups()
        files, repo = hub.repos[repo], repo if branch == "main" else f"{repo}@{branch}"
        if action == "branch":
            hub.repos.setdefault(repo, dict(files))
            return self.reply({})
        if action == "preupload":
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": file["path"]} | regular for file in json.loads(body)["files"]]})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.repos[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        commit = hub.commit_of(repo)
        return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.reads.append((self.command, path))
        repo, rest = re.match(r"(?:/api/models)?/([^/]+/?[^/]*)/?(.*)", path).groups()
        if repo not in hub.repos:
            return self.reply(b"", 404, X_Error_Code="RepoNotFound")
        if status := hub.refused.get(repo) or hub.refused.get(f"{repo}/{rest.rpartition('/')[2]}"):
            return self.reply(b"", status)
        revision = [*rest.split("/"), "main"][1] if "/" in rest else "main"
        for name in [name for name in hub.repos if name.startswith(f"{repo}@")]:
            if revision in (name.partition("@")[2], hub.commit_of(name)):
                repo = name
        files, commit = hub.repos[repo], hub.commit_of(repo)
        if re.fullmatch(r"(revision/.*)?", rest):
            return self.reply({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if re.fullmatch(r"tree/[^/]+", rest):
            return self.reply(
                [{"type": "file", "path": n, "size": len(files[n]), "oid": _tag(files[n])} for n in files]
            )
        if (name := rest.split("/", 2)[-1]) not in files:
            reason = {} if hub.is_mirror else {"X_Error_Code": "EntryNotFound", "X_Repo_Commit": commit}
            return self.reply(b"", 404, **reason)
        return self.reply(files[name], ETag=f'"{_tag(files[name])}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


def _tag(content):
    return hashlib.sha1(content).hexdigest()

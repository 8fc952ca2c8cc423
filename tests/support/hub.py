"""Serves a folder as Hugging Face would serve a model, and prints each download. Takes the folder and a port."""

import hashlib
import sys
from pathlib import Path

from aiohttp import web

COMMIT = "c0" * 20


def main(folder, port):
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}

    async def tree(request):
        files = [] if request.match_info["inside"] else digests.items()
        return web.json_response(
            [{"type": "file", "path": name, "oid": oid, "size": (folder / name).stat().st_size} for name, oid in files]
        )

    async def file(request):
        name, headers = request.match_info["name"], {"X-Repo-Commit": COMMIT}
        if name not in digests:
            return web.Response(status=404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if request.method == "GET":
            print("downloaded", name, flush=True)
        return web.FileResponse(folder / name, headers=headers | {"X-Linked-Etag": digests[name]})

    app = web.Application()
    app.router.add_get("/api/models/{owner}/{model}/tree/{revision}{inside:.*}", tree)
    app.router.add_get("/{owner}/{model}/resolve/{revision}/{name:.*}", file)
    web.run_app(app, port=port)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

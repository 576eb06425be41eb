"""A server on this host that takes a webhook's posts."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T0-B0-s3cr3t"


@contextmanager
def listening(status=200):
    """Give the job's variables, and the list that the posts are added to. With no ``status`` it never answers."""
    posts, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if status is None:
                over.wait()
                return
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/services/{SECRET}"
            yield {"COLLGUARD_WEBHOOK": url, "no_proxy": "127.0.0.1"}, posts
        finally:
            over.set()
            server.shutdown()

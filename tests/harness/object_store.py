"""A tiny object store on 127.0.0.1 that speaks enough S3 for s3fs, and a synchronous fsspec client for it.

The bucket sets the speed, and all buckets hold the same objects: ``fast`` has no limit, ``slow`` moves ``RATE`` bytes a
second, and ``stuck`` stops reading an upload after its first megabyte.
"""

import http.client
import os
import socket
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

RATE = 2**20
_CHUNK = 2**15
_EMPTY_LISTING = b"<ListBucketResult><KeyCount>0</KeyCount><IsTruncated>false</IsTruncated></ListBucketResult>"


@contextmanager
def serve():
    """Run a store on a free port, and yield it."""
    with Store(("127.0.0.1", 0), _Handler) as store:
        threading.Thread(target=store.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield store
        finally:
            store.closing.set()
            store.shutdown()


def connect(protocol, port):
    """Point this process's ``s3://`` or ``sync://`` paths at the store on ``port``, and at nothing else."""
    if protocol == "sync":
        fsspec.register_implementation("sync", SyncFileSystem)
        fsspec.config.conf["sync"] = {"port": port}
        return
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_REQUEST_CHECKSUM_CALCULATION="when_required",
    )
    fsspec.config.conf["s3"] = {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"read_timeout": 600, "s3": {"addressing_style": "path"}},
    }
    fsspec.filesystem("s3").connect()  # a second of imports, which must not count against a short timeout


class Store(ThreadingHTTPServer):
    """The server. ``objects`` maps each key to its bytes."""

    def __init__(self, *arguments):
        self.objects = {}
        self.closing = threading.Event()
        super().__init__(*arguments)

    def server_bind(self):
        # Small buffers and segments keep the kernel from taking megabytes at once, so that bytes move all the time.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _CHUNK)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CHUNK)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 4096)
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(ConnectionError):  # the tests end clients in the middle of a request
            super().handle()

    def log_message(self, *arguments):
        pass

    def do_PUT(self):
        bucket, key = self._target()
        body, size = bytearray(), int(self.headers.get("Content-Length", 0))
        while len(body) < size:
            if bucket == "stuck" and len(body) >= 2**20:
                self.server.closing.wait()
            chunk = self.rfile.read(min(_CHUNK, size - len(body)))
            if not chunk or self.server.closing.is_set():
                raise ConnectionAbortedError
            body += chunk
            self._throttle(bucket, len(chunk))
        if key:
            self.server.objects[key] = bytes(body)
        self._reply(200)

    def do_POST(self):
        """Begin or end an upload in parts, as older releases of s3fs make one. All here have a single part."""
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._reply(200, b"<Result><UploadId>1</UploadId></Result>")

    def do_GET(self):
        key = self._target()[1]
        if not key:
            self._reply(200, _EMPTY_LISTING)
        elif key not in self.server.objects:
            self._reply(404)
        elif span := self.headers.get("Range"):
            first, _, last = span.removeprefix("bytes=").partition("-")
            self._reply(206, self.server.objects[key][int(first) : int(last) + 1 if last else None])
        else:
            self._reply(200, self.server.objects[key])

    do_HEAD = do_GET

    def _target(self):
        bucket, _, key = urlsplit(self.path).path.lstrip("/").partition("/")
        return bucket, key

    def _throttle(self, bucket, size):
        if bucket == "slow":
            self.server.closing.wait(size / RATE)

    def _reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        for offset in range(0, 0 if self.command == "HEAD" else len(body), _CHUNK):
            self.wfile.write(chunk := body[offset : offset + _CHUNK])
            self._throttle(self._target()[0], len(chunk))


class SyncFileSystem(AbstractFileSystem):
    """Reads and writes the store with blocking sockets, on the calling thread."""

    protocol = "sync"

    def __init__(self, port, **settings):
        super().__init__(**settings)
        self.port = port

    def request(self, method, path, **settings):
        """Return the response to one request, and its body."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, f"/{self._strip_protocol(path)}", **settings)
            response = connection.getresponse()
            if response.status == 404:
                raise FileNotFoundError(path)
            return response, response.read()

    def info(self, path, **settings):
        response, _ = self.request("HEAD", path)
        return {"name": path, "size": int(response.headers["Content-Length"]), "type": "file"}

    def _open(self, path, mode="rb", block_size=None, autocommit=True, **settings):
        return _SyncFile(self, path, mode, block_size=2**26, autocommit=autocommit)


class _SyncFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return self.fs.request("GET", self.path, headers={"Range": f"bytes={start}-{end - 1}"})[1]

    def _upload_chunk(self, final=False):
        if final:
            self.fs.request("PUT", self.path, body=self.buffer.getvalue())
        return final

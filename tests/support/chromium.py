"""Serves a folder on loopback, and drives headless Chromium through its DevTools pipe."""

import json
import os
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

FLAGS = [
    *("--headless", "--disable-gpu", "--no-first-run", "--remote-debugging-pipe"),
    # These keep it off the network.
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # it refuses to run as root otherwise
]


class Page:
    def __init__(self, process, origin):
        self._process, self._origin, self._numbers, self._session = process, origin, count(1), {}
        target = self.ask("Target.createTarget", url="about:blank")
        self._session = self.ask("Target.attachToTarget", flatten=True, **target)
        self.ask("Page.enable")

    def ask(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        reply = self._wait_for("id", request["id"])
        assert "result" in reply, reply
        return reply["result"]

    def open(self, path):
        self.ask("Page.navigate", url=f"{self._origin}/{path}")
        self._wait_for("method", "Page.loadEventFired")

    def evaluate(self, body):
        """Run the body of an async function in the page, and return its result."""
        expression = f"(async () => {{ {body} }})()"
        reply = self.ask("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def _wait_for(self, key, value):
        while True:
            text = bytearray()
            while (byte := self._process.stdout.read(1)) != b"\0":
                assert byte, "Chromium has ended"
                text += byte
            if (message := json.loads(text)).get(key) == value:
                return message


@contextmanager
def browsing(folder):
    """Yields a blank page, which can open the folder's files."""
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # Chromium reads descriptor 3 and writes 4, and ends when they close.
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >&2', "sh", *FLAGS]
        try:
            with (
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
                subprocess.Popen(
                    [*command, f"--user-data-dir={profile}"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
                ) as process,
            ):
                yield Page(process, f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()

"""An S3 server on the loopback interface, in a process of its own, that can be faulty on demand."""

import json
import logging
import os
import re
import subprocess
import sys
import threading
from collections import Counter

BUCKET = "data"
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Server:
    """Attributes:
    options: the `storage_options` that reach it.
    """

    def __init__(self):
        import s3fs

        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        endpoint = f"http://127.0.0.1:{int(self.process.stdout.readline())}"
        self.options = {"key": "dummy-key-id", "secret": "dummy-secret", "endpoint_url": endpoint}
        self.fs = s3fs.S3FileSystem(**self.options)
        self.fs.mkdir(BUCKET)

    def upload(self, path):
        self.fs.put(str(path), f"{BUCKET}/{path.name}", recursive=True)
        return f"s3://{BUCKET}/{path.name}"

    def behave(self, *, busy=0, denied=None):
        """Returns the requests since the last call, as (method, path, fault).

        Args:
            busy: answer 503 to the first request for one in this many objects.
            denied: answer 403 for paths that match this pattern.
        """
        print(json.dumps([busy, denied]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


def serve():
    """Takes each line of standard input as the next behaviour, and ends with it."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    moto, lock = create_backend_app("s3"), threading.Lock()
    busy, denied, requests, seen = 0, None, [], Counter()

    def application(environ, start_response):
        request, fault = (environ["REQUEST_METHOD"], environ["PATH_INFO"]), None
        with lock:
            seen[request] += 1
            if denied and re.search(denied, request[1]):
                fault = "403 Forbidden", _DENIED
            elif busy and seen[request] == 1 and len(seen) % busy == 0:
                fault = "503 Slow Down", _SLOW_DOWN
            requests.append([*request, fault and int(fault[0][:3])])
        if fault is None:
            return moto(environ, start_response)
        start_response(fault[0], [("Content-Type", "application/xml")])
        return [fault[1]]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    for line in sys.stdin:
        with lock:
            print(json.dumps(requests), flush=True)
            (busy, denied), requests, seen = json.loads(line), [], Counter()


if __name__ == "__main__":
    serve()

"""A real S3 server on loopback, which can be stopped, made to hang, or made to refuse."""

import logging
import os
import threading

import fsspec.config
from moto.server import create_backend_app
from werkzeug import Response
from werkzeug.serving import make_server

_DENIED = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class S3:
    """Attributes:
    answers: While it is cleared, requests hang.
    received, sent: The bytes of all uploads, and of all downloads.
    """

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.answers = threading.Event()
        self.answers.set()
        self.refuses = self.is_running = False
        self.port = self.received = self.sent = 0
        self._moto = create_backend_app("s3")
        self._one_at_a_time = threading.Lock()  # S3's conditional writes are atomic.
        self.start()
        self._be_the_only_endpoint()

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._serve, threaded=True)
        self.port, self.is_running = self._server.server_port, True
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        self.is_running = False

    def _serve(self, request, start_response):
        self.answers.wait()
        if self.refuses:
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            return Response(_DENIED, 403)(request, start_response)
        with self._one_at_a_time:
            body = b"".join(self._moto(request, start_response))
            self.received += int(request.get("CONTENT_LENGTH") or 0)
            self.sent += 0 if "list-type" in request["QUERY_STRING"] else len(body)
        return [body]

    def _be_the_only_endpoint(self):
        """Never undone, so that not even a late retry can go anywhere else."""
        url = f"http://127.0.0.1:{self.port}"
        for name in [*os.environ]:
            if name.startswith(("AWS_", "FSSPEC_S3")):
                del os.environ[name]
        fsspec.config.conf["s3"] = {"endpoint_url": url}
        os.environ.update(
            AWS_ENDPOINT_URL=url,
            FSSPEC_S3_ENDPOINT_URL=url,
            S3_ENDPOINT=url,
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            AWS_MAX_ATTEMPTS="1",
            no_proxy=f"127.0.0.1,localhost,{os.environ.get('no_proxy', '')}",
        )

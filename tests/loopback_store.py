"""A bucket on this machine, which answers as S3 and as Cloud Storage's XML interface."""

import itertools
import json
import os
import threading
from urllib.parse import quote, unquote

import obstore.store
import pytest
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

_numbers = itertools.count()


def _with_generations(s3, downloads, outage):
    """Cloud Storage states its conditions in generations, for which the tags stand in here."""

    def application(request, respond):
        if outage:
            respond(outage.pop(), [])
            return []
        for name in ("RAW_URI", "REQUEST_URI"):  # Its client escapes more than S3's does.
            path, mark, query = request[name].partition("?")
            request[name] = quote(unquote(path)) + mark + query
        request.setdefault("HTTP_AUTHORIZATION", "dummy")
        if request["REQUEST_METHOD"] == "GET" and not request["QUERY_STRING"]:
            downloads.append(request["PATH_INFO"].rpartition("/")[2])
        if (generation := request.get("HTTP_X_GOOG_IF_GENERATION_MATCH")) == "0":
            request["HTTP_IF_NONE_MATCH"] = "*"
        elif generation:
            request["HTTP_IF_MATCH"] = generation

        def add_generation(status, headers):
            tags = [value for name, value in headers if name.lower() == "etag"]
            return respond(status, [*headers, *(("x-goog-generation", tag) for tag in tags)])

        return s3(request, add_generation)

    return application


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Bucket:
    def __init__(self, address, downloads, outage):
        self.address, self.downloads, self.outage = address, downloads, outage
        self.store = obstore.store.from_url(address, client_options={"allow_http": True})

    def names(self):
        return {found["path"] for found in self.store.list().collect()}

    def read(self, name):
        return bytes(self.store.get(name).bytes())

    def upload(self, folder, name):
        for path in folder.rglob("*"):
            if path.is_file():
                self.store.put(f"{name}/{path.relative_to(folder).as_posix()}", path)


@pytest.fixture
def bucket(request, monkeypatch, tmp_path):
    """Every look-up of credentials is answered by a dummy, and every address is the loopback."""
    s3, downloads, name = create_backend_app("s3"), [], f"bucket{next(_numbers)}"
    application = _with_generations(s3, downloads, outage := [])
    server = make_server("127.0.0.1", 0, application, request_handler=_Quiet)
    endpoint = f"http://127.0.0.1:{server.port}"
    key = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
    for variable in [v for v in os.environ if v.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(variable)
    for variable, value in {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
            key | {"gcs_base_url": endpoint, "disable_oauth": True}
        ),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setenv(variable, value)
    assert s3.test_client().put(f"/{name}", base_url=endpoint).status_code == 200
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield Bucket(f"{getattr(request, 'param', 's3')}://{name}", downloads, outage)
    server.shutdown()

"""A real S3 server, SeaweedFS, on loopback."""

import json
import subprocess
from contextlib import contextmanager

import httpx
from obstore.store import S3Store

from support.fleet import eventually, free_port, http
from support.programs import program

BUCKET, KEY, SECRET = "models", "test-key", "test-secret"
OPEN = "open"  # a second bucket, which anyone may read


class S3Server:
    def __init__(self, url):
        self.url = url
        # With a key, no client asks a metadata service; if one did, it would ask this server.
        self.environment = {
            "AWS_ENDPOINT_URL": url,
            "AWS_METADATA_ENDPOINT": url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }

    def put(self, path, data, bucket=BUCKET):
        settings = {"access_key_id": KEY, "secret_access_key": SECRET}
        settings |= {"endpoint": self.url, "aws_endpoint_url_s3": self.url}
        S3Store(bucket, client_options={"allow_http": True}, **settings).put(path, data)

    def upload(self, folder, prefix, bucket=BUCKET):
        for path in folder.iterdir():
            self.put(f"{prefix}/{path.name}", path.read_bytes(), bucket)


@contextmanager
def s3_server(folder):
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {
        "name": "test",
        "credentials": credentials,
        "actions": ["Admin", "Read", "List", "Write"],
    }
    anyone = {"name": "anonymous", "actions": [f"Read:{OPEN}", f"List:{OPEN}"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user, anyone]}))
    parts = "master", "volume", "filer", "s3"
    flags = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    flags |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
    flags |= {"dir": folder, "s3": "true", "s3.config": folder / "users.json", "s3.port.iceberg": 0}
    flags |= {"master.volumeSizeLimitMB": 64, "volume.max": 32, "volume.minFreeSpace": 0}
    command = [program("weed"), "server", *(f"-{name}={value}" for name, value in flags.items())]
    server = S3Server(f"http://127.0.0.1:{flags['s3.port']}")

    def has_bucket():
        assert process.poll() is None, (folder / "log").read_text()
        try:
            http.get(server.url)
            filer = f"http://127.0.0.1:{flags['filer.port']}"
            return all(http.post(f"{filer}/buckets/{name}/").is_success for name in (BUCKET, OPEN))
        except httpx.HTTPError:
            return False

    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        eventually(has_bucket, 120)
        yield server
    finally:
        process.kill()
        process.wait()

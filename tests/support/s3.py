"""A real S3 server: SeaweedFS."""

import contextlib
import os
import socket
import subprocess

from pyarrow import fs

from tests.support.commands import eventually

KEY, SECRET = "tester", "a-secret-for-tests-only"


@contextlib.contextmanager
def s3_server(folder):
    """Gives the variables that lead to it. It has the bucket `data`."""
    names = ("master", "volume", "filer", "s3")
    flags = [f"-{name}.port{grpc}" for name in names for grpc in ("", ".grpc")]
    ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
    variables = {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['-s3.port']}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log) as server,
    ):
        try:
            eventually(lambda: _has_made_bucket(variables["AWS_ENDPOINT_URL"]))
            yield variables
        finally:
            server.kill()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def _has_made_bucket(endpoint):
    store = fs.S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region="us-east-1",
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )
    try:
        store.create_dir("data/ready")
    except OSError:
        return False
    return True

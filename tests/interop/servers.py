"""Real object stores on this machine, for the tests and the benchmark."""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import urllib3
from minio import Minio

# The bucket and the credentials must be those of tests/cloud/mod.rs.
BUCKET = "models"
KEY_ID = "test-key-id"
SECRET = "test-secret-0123456789"
NOWHERE = "127.0.0.1:9"


def environment(**more: str) -> dict[str, str]:
    """The whole environment of a client, which leads to no real service or metadata server."""
    return {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://{NOWHERE}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{NOWHERE}",
        "GCE_METADATA_HOST": NOWHERE,
        "GCE_METADATA_ROOT": NOWHERE,
        **more,
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextlib.contextmanager
def serving(
    command: list[str], port: int, variables: dict[str, str], cwd: Path, host: str = "127.0.0.1"
) -> Iterator[None]:
    with subprocess.Popen(command, env=variables, cwd=cwd, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex((host, port)) == 0:
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.05)
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def minio(directory: Path, authority: Path | None = None, host: str = "127.0.0.1") -> Iterator[str]:
    """Runs MinIO, and yields its address.

    With an `authority`, it serves TLS from `directory`/certs. Its bucket also takes unsigned
    requests, with which tests look at it.
    """
    port = free_port()
    address = f"{host}:{port}"
    command = [os.environ["SHARDPOINT_MINIO"], "server", "--quiet", "--address", address]
    command += ["--certs-dir", str(directory / "certs"), str(directory / "data")]
    variables = {
        "HOME": str(directory),
        "MINIO_ROOT_USER": KEY_ID,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        # It would allow few requests at once on a small machine, and refuse the rest.
        "MINIO_API_REQUESTS_MAX": "1000",
    }
    with serving(command, port, variables, directory, host):
        retries = urllib3.Retry(10, backoff_factor=0.1, status_forcelist=[503])
        pool = urllib3.PoolManager(ca_certs=authority and str(authority), retries=retries)
        client = Minio(
            endpoint=address,
            access_key=KEY_ID,
            secret_key=SECRET,
            secure=authority is not None,
            http_client=pool,
        )
        client.make_bucket(bucket_name=BUCKET)
        resources = [f"arn:aws:s3:::{BUCKET}", f"arn:aws:s3:::{BUCKET}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        client.set_bucket_policy(bucket_name=BUCKET, policy=policy)
        yield address

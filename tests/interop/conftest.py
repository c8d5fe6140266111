import json
import os
import subprocess
from pathlib import Path

import pytest
import tensorstore as ts

BUILD = Path(os.environ["SHARDPOINT_BUILD"])


def shardpoint(*arguments):
    command = [BUILD / "shardpoint", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def list_arrays(checkpoint):
    return json.loads(shardpoint("ls", checkpoint, "--json"))["arrays"]


def read_with_tensorstore(checkpoint, array):
    kvstore = {"driver": "file", "path": str(checkpoint / array["path"])}
    return ts.open({"driver": "zarr3", "kvstore": kvstore}).result().read().result()


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    subprocess.run([BUILD / "examples" / "interop-samples", directory], check=True)
    return directory

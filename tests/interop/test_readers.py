"""TensorStore and zarr-python open a checkpoint unaided."""

import json

import numpy as np
import pytest
import zarr

from conftest import list_arrays, read_with_tensorstore

every_compression = pytest.mark.parametrize("kind", ["raw", "zstd", "blosc"])


def expected_bytes(checkpoint):
    root = json.loads((checkpoint / "zarr.json").read_text())
    blobs = root["attributes"]["shardpoint"]["blobs"]
    return {blob["name"]: (checkpoint / blob["path"]).read_bytes() for blob in blobs}


def check(array, values, expected):
    assert (str(values.dtype), list(values.shape)) == (array["dtype"], array["shape"])
    if array["dtype"] == "int4":
        values = values.astype(np.int8) & 0xF
    assert values.tobytes() == expected[array["name"]], array["name"]


@every_compression
def test_tensorstore_reads_every_dtype_that_it_has(samples, kind):
    expected = expected_bytes(samples / kind)
    for array in list_arrays(samples / kind):
        if array["dtype"] in ("uint4", "float8_e4m3"):
            with pytest.raises(ValueError, match="data_type"):
                read_with_tensorstore(samples / kind, array)
        else:
            check(array, read_with_tensorstore(samples / kind, array), expected)
        del expected[array["name"]]
    assert not expected


@every_compression
def test_zarr_python_reads_every_dtype_that_it_has(samples, kind):
    expected = expected_bytes(samples / kind)
    group = zarr.open_group(samples / kind, mode="r")
    assert group.attrs["shardpoint"]["metadata"]["step"] == {"json": 100}
    for array in list_arrays(samples / kind):
        if array["dtype"].startswith(("bfloat16", "float4", "float8", "int2", "int4", "uint4")):
            with pytest.raises(ValueError, match="data type"):
                group[array["path"]]
        else:
            check(array, np.asarray(group[array["path"]][...]), expected)
        del expected[array["name"]]
    assert not expected


def test_zarr_python_walks_the_groups(samples):
    shapes = zarr.open_group(samples / "raw", mode="r")["shapes"]
    assert sorted(shapes.array_keys()) == "empty padded prime scalar split uneven".split()

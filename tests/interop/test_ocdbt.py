"""TensorStore's databases against our reader, and our packed layout against TensorStore."""

import json

import numpy as np
import pytest
import tensorstore as ts
from safetensors.numpy import load_file, save_file

from conftest import Refused, list_arrays, random_array, same_bits, shardpoint
from test_readers import check, expected_bytes

CONFIGS = {
    "default": {},
    "deep": {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 0},
    "inline": {"max_inline_value_bytes": 1 << 20, "compression": None},
    "numbered": {"manifest_kind": "numbered", "version_tree_arity_log2": 1},
    "level": {"compression": {"id": "zstd", "level": 19}, "max_decoded_node_bytes": 2000},
}


def in_database(directory, path, driver="zarr3", **members):
    kvstore = {"driver": "ocdbt", "base": f"file://{directory}/", "path": path, **members}
    return {"driver": driver, "kvstore": kvstore}


def read(spec):
    return ts.open(spec).result().read().result()


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_we_read_the_newest_version_of_any_database(ours, tmp_path, config, driver):
    database, arrays = tmp_path / "db", {}
    for seed in [*range(20), 3]:
        name, values = f"layer{seed}/w", random_array(len(arrays), "float32", (seed + 5, 300))
        spec = in_database(database, name, driver, config=CONFIGS[config])
        layout = ts.ChunkLayout(chunk_shape=[4, 150])
        options = {"shape": values.shape, "dtype": values.dtype, "chunk_layout": layout}
        ts.open(spec, create=True, open=True, **options).result().write(values).result()
        arrays[name] = values
    if config == "deep":
        root = ts.ocdbt.dump(ts.KvStore.open(f"file://{database}/").result()).result()
        assert root["versions"][-1]["root_height"] >= 3

    for name, values in arrays.items():
        assert same_bits(ours.read(in_database(database, name, driver)), values)
    stage = {"zarr": "zarr2", "zarr3": "zarr3"}[driver]
    assert same_bits(ours.read(f"file://{database}|ocdbt:layer3/w|{stage}"), arrays["layer3/w"])
    with pytest.raises(Refused, match="there is no array"):
        ours.read(in_database(database, "layer", driver))

    shardpoint("convert", database, tmp_path / "all.safetensors")
    converted = load_file(tmp_path / "all.safetensors")
    assert converted.keys() == arrays.keys()
    assert all(same_bits(converted[name], arrays[name]) for name in arrays)


@pytest.mark.parametrize("compress", [[], ["--compress", "zstd"], ["--compress", "blosc"]])
def test_tensorstore_reads_a_packed_checkpoint(samples, tmp_path, compress):
    packed = tmp_path / "packed"
    shardpoint("convert", samples / "raw", packed, "--layout", "packed", *compress)
    expected = expected_bytes(packed)
    for array in list_arrays(packed):
        if array["dtype"] not in ("uint4", "float8_e4m3"):
            check(array, read(in_database(packed, array["path"])), expected)


def test_tensorstore_lists_a_tree_of_several_levels_and_adds_to_it(tmp_path):
    arrays = {f"expert_{i}/bias": np.full(3, i, np.int32) for i in range(2000)}
    save_file(arrays, tmp_path / "many.safetensors")
    packed = tmp_path / "packed"
    shardpoint("convert", tmp_path / "many.safetensors", packed, "--layout", "packed")
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{packed}/"}).result()
    assert len(store.list().result()) == 3 * len(arrays) + 1
    assert json.loads(store["expert_7/zarr.json"])["node_type"] == "group"

    store["notes"] = b"added"
    assert same_bits(read(in_database(packed, "expert_1999/bias")), arrays["expert_1999/bias"])
    assert shardpoint("diff", tmp_path / "many.safetensors", packed).startswith(b"same")


def test_tensorstore_reads_a_tree_of_three_levels(tmp_path):
    values, packed = np.arange(33_000, dtype=np.int32), tmp_path / "packed"
    save_file({"w": values}, tmp_path / "w.safetensors")
    options = ["--layout", "packed", "--mesh", f"model={len(values)}"]
    shardpoint("convert", tmp_path / "w.safetensors", packed, *options)
    root = ts.ocdbt.dump(ts.KvStore.open(f"file://{packed}/").result()).result()
    assert root["versions"][-1]["root_height"] == 2
    assert same_bits(read(in_database(packed, "w")), values)


def test_tensorstore_opens_an_empty_tree(tmp_path):
    save_file({}, tmp_path / "none.safetensors")
    shardpoint("convert", tmp_path / "none.safetensors", tmp_path / "none", "--layout", "orbax")
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/none/"}).result()
    assert store.list().result() == []

import concurrent.futures
import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore as ts
from jax.experimental.array_serialization import serialization as theirs
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from shardpoint import jax as ours
from support import fails

from conftest import DTYPES, random_array, same_bits

MESH = Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "model"))
ROWS, COLUMNS = NamedSharding(MESH, P("data")), NamedSharding(MESH, P(None, "model"))
Bounded = ours.BoundedDataShardedAsyncCheckpointManager


def test_the_arguments_are_those_of_jax():
    def arguments(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    methods = [
        name for name in dir(theirs.GlobalAsyncCheckpointManager) if not name.startswith("_")
    ]
    assert len(methods) == 6
    for name in ["__init__", *methods]:
        wanted = arguments(getattr(theirs.GlobalAsyncCheckpointManager, name))
        assert arguments(getattr(ours.GlobalAsyncCheckpointManager, name))[: len(wanted)] == wanted


@pytest.mark.parametrize("path", ["/data/run/w/", "gs://bucket/run/w", "s3://bucket/run/w"])
def test_a_path_gives_the_spec_that_jax_gives(path):
    assert ts.Spec(ours.get_tensorstore_spec(path)) == ts.Spec(theirs.get_tensorstore_spec(path))


@pytest.mark.parametrize(
    ("writer", "reader"), [(ours, theirs), (theirs, ours), (ours, ours)], ids=["to", "from", "own"]
)
def test_one_import_is_the_whole_migration(tmp_path, writer, reader):
    values = [random_array(1, name, (8, 6)) for name in DTYPES]
    paths = [str(tmp_path / name) for name in DTYPES]
    manager, commits = writer.GlobalAsyncCheckpointManager(), []
    arrays = [jax.device_put(array, ROWS) for array in values]
    manager.serialize(
        arrays,
        list(map(writer.get_tensorstore_spec, paths)),
        on_commit_callback=lambda: commits.append(1),
    )
    manager.wait_until_finished()
    assert commits == [1]
    restored = reader.GlobalAsyncCheckpointManager().deserialize_with_paths(
        [COLUMNS] * len(paths), paths
    )
    assert all(array.sharding == COLUMNS for array in restored)
    assert all(map(same_bits, restored, values))


def test_shapes_dtypes_and_formats_give_what_jax_gives(tmp_path):
    manager, spec = ours.GlobalAsyncCheckpointManager(), ours.get_tensorstore_spec(tmp_path / "w")
    manager.serialize([jax.device_put(jnp.arange(48.0).reshape(8, 6), ROWS)], [ts.Spec(spec)])
    wishes = [
        ROWS,
        COLUMNS,
        Format(Layout((0, 1)), ROWS),
        jax.ShapeDtypeStruct((8, 6), jnp.int32, sharding=ROWS),
    ]
    shapes, dtypes = (
        [(12, 6), (4, 8), (8, 6), (8, 6)],
        [jnp.bfloat16, np.float32, jnp.float64, jnp.int32],
    )
    got = manager.deserialize(wishes, [spec] * 4, shapes, dtypes, concurrent_gb=1)
    wanted = theirs.GlobalAsyncCheckpointManager().deserialize(wishes, [spec] * 4, shapes, dtypes)
    assert all(
        same_bits(a, b) and a.sharding == b.sharding for a, b in zip(got, wanted, strict=True)
    )
    with fails("InvalidInput", "1 specs, but 2 shardings"):
        manager.deserialize([ROWS, ROWS], [spec])
    with fails("NotFound", "absent"):
        manager.deserialize_with_paths([ROWS], [tmp_path / "absent"])


def test_the_callback_waits_for_futures_and_errors_are_raised_once(tmp_path):
    manager, commits = ours.GlobalAsyncCheckpointManager(), []

    def serialize(name, future, callback=lambda: commits.append(1)):
        spec = ours.get_tensorstore_spec(tmp_path / name)
        manager.serialize(
            [jnp.ones(2)], [spec], on_commit_callback=callback, additional_futures=[future]
        )

    serialize("a", future := concurrent.futures.Future())
    manager.check_for_errors()
    assert not commits
    future.set_result(None)
    serialize("b", failing := concurrent.futures.Future())
    failing.set_exception(TimeoutError("its own"))
    with pytest.raises(TimeoutError, match="its own"):
        manager.wait_until_finished()
    serialize("c", future, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        serialize("d", future)
    manager.stop()
    assert commits == [1] and sorted(p.parent.name for p in tmp_path.glob("*/.zarray")) == [
        "a",
        "c",
    ]


def test_axlearn_splits_among_replicas_and_lets_a_subclass_edit_specs(tmp_path):
    seen = []

    class Plain(Bounded):
        def _tensorstore_spec_modifier(self, spec, *, shard_infos):
            spec["metadata"]["compressor"] = None
            seen.append(
                sorted((i.shard_coordinate(), i.slice_arg, i.replica_count) for i in shard_infos)
            )

        def _tensorstore_spec_log_fn(self, specs):
            seen.append(specs[0]["metadata"]["chunks"])

    array = jax.device_put(jnp.arange(1 << 20, dtype=jnp.float32).reshape(1024, 1024), COLUMNS)
    manager = Plain(max_concurrent_gb=0.001, max_data_shard_degree=2, shard_threshold_bytes=1024)
    for name in "ab":
        manager.serialize(
            [array], [ours.get_tensorstore_spec(tmp_path / name)], on_commit_callback=list
        )
    manager.wait_until_finished()
    infos = [(f"{r}.{c}", (512 * r, 512 * r + 512, 0), 2) for r in (0, 1) for c in (0, 1)]
    assert seen == [infos, [512, 512], infos]
    assert json.loads((tmp_path / "b/.zarray").read_text())["compressor"] is None
    [restored] = theirs.GlobalAsyncCheckpointManager().deserialize_with_paths(
        [ROWS], [str(tmp_path / "b")]
    )
    assert same_bits(restored, array)
    with pytest.raises(ValueError):
        Bounded(max_concurrent_gb=0)
    with pytest.raises(NotImplementedError):
        Bounded(max_data_shard_degree=0)

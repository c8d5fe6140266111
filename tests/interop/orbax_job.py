"""One of two JAX processes: `orbax_job.py PORT INDEX save|restore RUN`."""

import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

VALUES = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)


def main(port, index, action, run):
    jax.config.update("jax_num_cpu_devices", 2)
    options = {"coordinator_bind_address": f"127.0.0.1:{port}"}
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(index), **options)
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
    specs = {"rows": PartitionSpec("data"), "blocks": PartitionSpec("data", "model")}
    tree = {
        name: jax.make_array_from_callback(
            VALUES.shape, NamedSharding(mesh, spec), VALUES.__getitem__
        )
        for name, spec in specs.items()
    }
    with ocp.CheckpointManager(run) as manager:
        if action == "save":
            manager.save(3, args=ocp.args.StandardSave(tree))
            return
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)
        for array in manager.restore(3, args=ocp.args.StandardRestore(target)).values():
            assert len(array.addressable_shards) == 2
            for shard in array.addressable_shards:
                np.testing.assert_array_equal(shard.data, VALUES[shard.index])


if __name__ == "__main__":
    main(*sys.argv[1:])

"""JAX.

`arrays` is its adapter, and uses `shardings` to translate between JAX's shardings and ours, and
`provenance` to find the arrays that need no snapshot. Those import JAX, so they are imported on
first use. `nodes` takes apart the classes that are registered as pytree nodes, `store` reaches
the job's coordination service, and `transport` sends bytes between its processes.
"""

import sys
from typing import Any

from shardpoint._core.arrays import ArrayAdapter
from shardpoint._core.framework import Framework, Job
from shardpoint._core.nodes import EncodedValue, Members
from shardpoint._frameworks.jax.nodes import open_registered
from shardpoint._frameworks.jax.store import JaxStore
from shardpoint._frameworks.jax.transport import JaxTransport
from shardpoint._frameworks.numpy.arrays import dtype_of


class Jax(Framework):
    name = "jax"
    oldest_version = "0.8.3"
    value_makers = {"jax.type": lambda jax, name: getattr(jax.numpy, dtype_of(name).name)}

    def is_array(self, value: object) -> bool:
        jax = sys.modules.get("jax")
        return jax is not None and isinstance(value, jax.Array | jax.ShapeDtypeStruct)

    def import_adapter(self) -> ArrayAdapter:
        from shardpoint._frameworks.jax import arrays

        return arrays

    def encode_value(self, value: Any) -> EncodedValue | None:
        jnp = sys.modules.get("jax.numpy")
        if jnp and isinstance(value, type(jnp.float32)):
            return EncodedValue("jax.type", [value.dtype.name])
        return None

    def open_container(self, node: object, is_like: bool) -> Members | None:
        return open_registered(node)

    def current_job(self, connect: bool) -> Job | None:
        distributed = sys.modules.get("jax._src.distributed")
        client = distributed.global_state.client if distributed else None
        if client is None:
            return None
        self.check_version()
        jax = sys.modules["jax"]
        job = Job(jax.process_index(), jax.process_count())
        if not connect:
            return job
        return job._replace(store=JaxStore(client), transport=JaxTransport(client, job))


JAX = Jax()

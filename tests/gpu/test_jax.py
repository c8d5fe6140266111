"""JAX's arrays on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import shardpoint
import shardpoint.jax
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

DTYPES = "bool int4 uint8 int32 float4_e2m1fn float8_e4m3fn bfloat16 float32 complex64".split()


@pytest.fixture
def rows():
    mesh = jax.sharding.Mesh(np.array(jax.devices("gpu")[:1]), ("x",))
    return NamedSharding(mesh, P("x"))


def values(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(0, 5, shape).astype(jnp.dtype(dtype))


def assert_same(got, wanted):
    def same(ours, theirs):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()

    jax.tree.map(same, got, wanted)


@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_every_dtype_and_size_comes_back_on_the_gpu(tmp_path, rows, budget):
    shapes = [(0, 3), (7,), (1501, 1001)]
    wanted = {f"{name} {shape}": values(shape, name) for name in DTYPES for shape in shapes}
    # Arrays of one shape must not come to share their memory.
    wanted |= {f"twin {seed}": values((1501, 1001), seed=seed) for seed in range(3)}
    tree = {"sharded": jax.device_put(wanted, rows), "plain": jax.tree.map(jnp.asarray, wanted)}
    with shardpoint.Checkpointer(budget=budget) as checkpointer:
        checkpointer.save_in_background(tmp_path / "c", tree).wait()
        for like in None, tree, jax.eval_shape(lambda: tree):
            restored = checkpointer.restore(tmp_path / "c", like)
            assert_same(restored, {"sharded": wanted, "plain": wanted})
            assert all(own.devices() == rows.device_set for own in jax.tree.leaves(restored))


def test_training_donates_its_state_and_resumes_on_the_same_bits(tmp_path, rows):
    adam = optax.adam(0.01)

    def create():
        weights = jax.random.normal(jax.random.key(0), (2048, 2048)) / 45
        return {"w": weights, "adam": adam.init(weights), "key": jax.random.key(1)}

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state):
        key, own = jax.random.split(state["key"])
        batch = jax.random.normal(own, (4096, 2048))
        gradient = jax.grad(lambda w: jnp.square(jnp.tanh(batch @ w) @ w).mean())(state["w"])
        update, moments = adam.update(gradient, state["adam"])
        return {"w": state["w"] + update, "adam": moments, "key": key}

    state = jax.jit(create)()
    with shardpoint.Run(tmp_path) as run:
        for number in range(1, 61):
            state = step(state)
            if number % 20 == 0:
                run.save(number, state)
        again = run.restore(like=jax.eval_shape(create), step=20)
    for _ in range(40):
        again = step(again)
    assert again.pop("key") == state.pop("key")
    assert_same(again, state)


@pytest.mark.parametrize("place", ["pinned_host", "column-major"])
def test_other_memories_and_layouts_are_kept(tmp_path, rows, place):
    wanted = values((3001, 1000))
    if place == "pinned_host":
        array = jax.device_put(wanted, rows.with_memory_kind(place))
    else:
        array = jax.device_put(jax.device_put(wanted, rows), Format(Layout((1, 0)), rows))
    with shardpoint.Run(tmp_path) as run:
        tree = {"w": array, "frozen": array}
        run.save(1, tree, frozen="frozen")
        run.save(2, tree, frozen="frozen")
        restored = run.restore(like=tree)
    assert_same(restored, {"w": wanted, "frozen": wanted})
    assert restored["w"].format == array.format


def test_the_manager_of_specs_copies_to_and_from_the_gpu(tmp_path, rows):
    wanted = values((3001, 1000))
    specs = [shardpoint.jax.get_tensorstore_spec(str(tmp_path / "w"))]
    manager = shardpoint.jax.GlobalAsyncCheckpointManager()
    array = jax.device_put(wanted, rows)
    manager.serialize([array], specs, on_commit_callback=lambda: None)
    array.delete()
    manager.wait_until_finished()
    assert_same(manager.deserialize([rows], specs), [wanted])
    halves = manager.deserialize([rows], specs, dtypes=[jnp.bfloat16])
    assert_same(halves, [wanted.astype(jnp.bfloat16)])

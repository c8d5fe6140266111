"""Host arrays pass for a GPU's, and a fake CUDA driver copies them."""

import subprocess
import sys

import pytest
from support import ROOT, Job, script

FAKE = """
    import ctypes, os, sys, numpy as np, shardpoint
    os.chdir(sys.argv[1])
    fake = ctypes.CDLL("./libcuda.so.1").fake_gpu
    fake.restype = ctypes.POINTER(ctypes.c_uint64 * 6)

    def copied_bytes():
        _, peak_pinned_bytes, _, unpinned_copies, copied, misuses = fake(3).contents
        assert peak_pinned_bytes <= 1 << 20 and not unpinned_copies and not misuses
        return copied

    checkpointer = shardpoint.Checkpointer(budget="1MiB")
    values = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
"""


@pytest.fixture
def with_driver(tmp_path):
    flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["cc", *flags, ROOT / "tests/cuda/fake.c"], check=True)
    return tmp_path


def test_tensors_go_through_the_driver_unless_they_have_gaps(with_driver):
    tensors = """
    import torch
    from shardpoint._frameworks.torch import tensors as adapter
    adapter._gpu = lambda _: 3
    tree = {"w": torch.from_numpy(values), "gaps": torch.rand(4, 6)[:, ::2]}
    like = {"w": torch.zeros(1024, 1024), "gaps": torch.zeros(4, 6)[:, ::2]}
    checkpointer.save_in_background("c", tree)
    assert copied_bytes() == values.nbytes
    checkpointer.restore("c", like)
    assert copied_bytes() == 2 * values.nbytes
    assert all(torch.equal(like[name], tree[name]) for name in tree)
    """
    script(FAKE + tensors, with_driver)


def test_overlap_orders_its_copies_by_events_and_never_blocks_the_host(with_driver):
    overlapped = """
    import types, torch
    from ctypes import byref, c_size_t, c_uint64, c_void_p
    from shardpoint._frameworks.torch import tensors as adapter
    driver = ctypes.CDLL("./libcuda.so.1")
    counters = ctypes.cast(fake(3), ctypes.POINTER(c_uint64))
    COPIES, MISUSES, FAILS_AFTER, PAUSES_AFTER = 2, 5, 7, 9
    stream = c_void_p()
    assert not driver.cuCtxPushCurrent_v2(fake(3)) and not driver.cuStreamCreate(byref(stream), 1)
    adapter._gpu = lambda _: 3
    torch.cuda.current_stream = lambda _: types.SimpleNamespace(cuda_stream=stream.value)

    weight = torch.nn.Parameter(torch.zeros(values.shape))
    fills = [torch.full(values.shape, float(n)) for n in range(4)]
    buffer = torch.ones(8)

    class Queueing(torch.optim.SGD):
        def step(self, fill):
            places = c_uint64(weight.data_ptr()), c_uint64(fills[fill].data_ptr())
            driver.fake_kernel(stream, *places, c_size_t(weight.nbytes))

    optimizer = Queueing([weight])
    tree = {"w": weight, "buffer": buffer, "optimizer": optimizer}
    roomy = shardpoint.Checkpointer(budget="64MiB")
    # Without overlap, a save and a restore wait for the work that is queued.
    optimizer.step(3)
    roomy.save("first", tree)
    optimizer.step(2)
    roomy.restore("first", {"w": weight}, partial=True)
    driver.fake_run(stream)
    assert (weight == 3).all()
    optimizer.step(0)
    driver.fake_run(stream)

    # From now on, any wait of the host for the GPU would never end.
    counters[PAUSES_AFTER] = 1
    optimizer.step(1)
    handle = roomy.save_in_background("a", tree, overlap=True)
    buffer.zero_()
    optimizer.step(2)
    assert not weight.any()
    driver.fake_run(stream)
    assert (weight == 2).all()
    counters[PAUSES_AFTER] = 0
    handle.wait()
    saved = shardpoint.restore("a", framework="numpy")
    assert (saved["w"] == 1).all() and saved["buffer"].all()

    # The copies of a state that is larger than the budget are queued as the writes make room.
    optimizer.step(3)
    checkpointer.save_in_background("b", tree, overlap=True)
    optimizer.step(0)
    driver.fake_run(stream)
    assert (checkpointer.restore("b", framework="numpy")["w"] == 3).all()

    counters[FAILS_AFTER] = counters[COPIES]
    try:
        roomy.save_in_background("c", tree, overlap=True).wait()
    except shardpoint.Error as error:
        assert error.kind == "Source" and "ILLEGAL_ADDRESS" in str(error), error
    assert not os.path.exists("c") and not counters[MISUSES]
    """
    script(FAKE + overlapped, with_driver)


def test_jax_shards_go_through_the_driver(with_driver):
    arrays = """
    import jax
    from shardpoint._frameworks.jax import arrays as adapter
    from jax.sharding import NamedSharding, PartitionSpec as P
    adapter._gpu = lambda *_: 3
    mesh = jax.make_mesh((2,), ("x",))
    rows, columns = NamedSharding(mesh, P("x")), NamedSharding(mesh, P(None, "x"))
    checkpointer.save_in_background("c", jax.device_put(values, rows))
    assert copied_bytes() == values.nbytes
    like = jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=columns)
    restored = checkpointer.restore("c", like)
    assert copied_bytes() == 2 * values.nbytes
    assert restored.sharding == columns and (np.asarray(restored) == values).all()
    """
    script(FAKE + arrays, with_driver, JAX_NUM_CPU_DEVICES="2")


def test_another_accelerator_is_read_a_piece_at_a_time(tmp_path):
    pieces = """
    import functools, sys, jax, numpy as np, shardpoint
    from shardpoint._frameworks.jax import arrays as adapter
    adapter._source = lambda shard, _: functools.partial(adapter._read, shard, False)
    tree = [jax.numpy.arange(30_000).reshape(100, 300), jax.numpy.float32(2)]
    shardpoint.save(sys.argv[1], tree, budget="32KiB")
    assert all(map(np.array_equal, shardpoint.restore(sys.argv[1]), tree))
    """
    script(pieces, tmp_path / "c")


def test_a_gpu_that_cannot_be_used_is_an_error(tmp_path):
    absent = """
    import sys, torch, shardpoint
    from shardpoint._frameworks.torch import tensors as adapter
    adapter._gpu = lambda _: 99
    try:
        shardpoint.save(sys.argv[1], {"w": torch.ones(1)})
    except shardpoint.Error as error:
        print(error.kind, error)
    """
    assert script(absent, tmp_path / "c").stdout.startswith("Unsupported at 'w': cannot use GPU 99")


def test_the_benchmark_for_gpus_runs_on_a_processor(tmp_path):
    command = [sys.executable, ROOT / "benches/gpu.py", tmp_path, "--small", "--rounds=1"]
    report = Job([[*command, "--device=cpu"]], tmp_path / "log").finish()
    for words in "Every value came back", "stall: overlap", "lost: async_save", "cold restore":
        assert words in report
    assert [entry.name for entry in tmp_path.iterdir()] == ["log"]

"""CUDA tensors through a save and a restore."""

import random

import pytest
import shardpoint
import torch
from on_gpu import GPU, Training, assert_same_bits, bits, keep_busy, noise
from safetensors.torch import load_file, save_file
from support import HERE, fails, script

DTYPES = """bool uint8 int8 int16 int32 int64 uint16 float8_e4m3fn float8_e5m2 float16 bfloat16
float32 float64 complex64 complex128""".split()
SETTINGS = [{}, {"budget": "1MiB"}, {"layout": "zarr"}, {"compression": "blosc"}]
VIEWS = {
    "contiguous": lambda own: own,
    "transposed": lambda own: own.transpose(0, 3),
    "channels last": lambda own: own.permute(0, 3, 1, 2),
    "with gaps": lambda own: own[:, ::2],
    "at an odd address": lambda own: own.flatten()[1:],
}


@pytest.fixture(autouse=True)
def nothing_is_logged_as_a_warning(caplog):
    """Pinning and the digest's kernel only warn when they fail, and then take a slower way."""
    yield
    assert not [own.message for own in caplog.get_records("call") if own.levelname == "WARNING"]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_every_dtype_and_size_comes_back_on_the_gpu(tmp_path, settings):
    shapes = [(), (0, 3), (7,), (301, 1001)]
    tree = {
        f"{name} {shape}": noise(*shape, dtype=getattr(torch, name))
        for name in DTYPES
        for shape in shapes
    }
    tree["large"] = noise(5001, 4999)
    like = {name: torch.zeros_like(own) for name, own in tree.items()}
    with shardpoint.Checkpointer(**settings) as checkpointer:
        checkpointer.save(tmp_path / "blocking", tree)
        checkpointer.save_in_background(tmp_path / "background", tree).wait()
        checkpointer.restore(tmp_path / "blocking", like)
        new = checkpointer.restore(tmp_path / "background")
    assert_same_bits(like, tree)
    assert_same_bits(new, tree)
    assert all(own.is_cuda for own in new.values())
    on_host = shardpoint.restore(tmp_path / "blocking", on_host=True)
    assert_same_bits(on_host, tree)
    assert all(own.is_cpu for own in on_host.values())


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("stream", ["default", "side"])
def test_calls_come_in_their_turn_among_the_gpus_work(tmp_path, view, stream):
    values = VIEWS[view](noise(40, 50, 60, 30, dtype=torch.int16))
    own = VIEWS[view](noise(40, 50, 60, 30, dtype=torch.int16))
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if stream == "side" else torch.cuda.current_stream()
    with torch.cuda.stream(stream), shardpoint.Checkpointer() as checkpointer:
        checkpointer.save(tmp_path / "first", own)
        keep_busy()
        own.copy_(values)
        handle = checkpointer.save_in_background(tmp_path / "c", own)
        own.zero_()
        handle.wait()
        keep_busy()
        own.fill_(1)
        checkpointer.restore(tmp_path / "c", own)
        assert torch.equal(own, values)


def test_a_save_waits_for_the_work_of_other_streams(tmp_path):
    own = torch.zeros(1 << 20, device=GPU)
    with shardpoint.Checkpointer() as checkpointer:
        checkpointer.save(tmp_path / "first", own)
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy()
            own.fill_(1)
        checkpointer.save(tmp_path / "c", own)
    assert shardpoint.restore(tmp_path / "c").all()


@pytest.mark.parametrize("overlap", [False, True])
def test_calls_wait_for_copies_to_and_from_pinned_tensors(tmp_path, overlap):
    """Offloading keeps the state on the host, and moves it without blocking."""
    offloaded = torch.zeros(1 << 20).pin_memory()
    on_gpu = torch.ones(1 << 20, device=GPU)
    with shardpoint.Checkpointer() as checkpointer:
        checkpointer.save(tmp_path / "zeros", offloaded)
        keep_busy()
        offloaded.copy_(on_gpu, non_blocking=True)
        checkpointer.save_in_background(tmp_path / "ones", offloaded, overlap=overlap).wait()
        assert checkpointer.restore(tmp_path / "ones").all()
        keep_busy()
        offloaded.copy_(on_gpu, non_blocking=True)
        checkpointer.restore(tmp_path / "zeros", offloaded)
    torch.cuda.synchronize()
    assert not offloaded.any()


def test_any_box_restores_with_a_cast_and_with_growth(tmp_path):
    whole = torch.randn(130, 70, 300, device=GPU)
    halves = [whole[:, :, :100].contiguous(), whole[:, :, 100:].contiguous()]
    shardpoint.save(tmp_path / "c", {"w": whole, "half": halves[0]})
    chance = random.Random(0)
    for dtype in [torch.float32, torch.bfloat16] * 10:
        ends = [sorted(chance.sample(range(extent + 1), 2)) for extent in whole.shape]
        wanted = whole[tuple(slice(*own) for own in ends)].to(dtype)
        box = torch.zeros(wanted.shape, dtype=dtype, device=GPU)
        like = {"w": shardpoint.Shard(box, whole.shape, [start for start, _ in ends])}
        shardpoint.restore(tmp_path / "c", like, partial=True, allow_cast=True)
        assert bits(box) == bits(wanted)
    grown = torch.ones(131, 72, 300, device=GPU)
    shardpoint.restore(tmp_path / "c", {"half": grown}, partial=True, allow_growth=True)
    assert torch.equal(grown, torch.nn.functional.pad(halves[0], (0, 200, 0, 2, 0, 1)))


def test_other_formats_go_to_and_from_the_gpu(tmp_path):
    tree = {"w": noise(3001, 2000), "b": noise(5, dtype=torch.bfloat16)}
    save_file(tree, tmp_path / "a.safetensors")
    torch.save({**tree, "w": tree["w"].T.contiguous().T}, tmp_path / "b.pt")
    shardpoint.save(tmp_path / "c", tree, layout="safetensors")
    assert_same_bits(load_file(tmp_path / "c/model.safetensors"), tree)
    for name in "a.safetensors", "b.pt", "c":
        like = {name: torch.zeros_like(own) for name, own in tree.items()}
        assert_same_bits(shardpoint.restore(tmp_path / name, like), tree)


@pytest.mark.parametrize("view", VIEWS)
def test_a_frozen_tensor_is_written_again_only_after_a_change(tmp_path, view, caplog):
    base = VIEWS[view](noise(40, 50, 60, 30, dtype=torch.int16))
    with shardpoint.Run(tmp_path) as run:
        run.save(1, {"base": base}, frozen="base")
        run.save(2, {"base": base}, frozen="base")
        run.wait()
        assert sum(own.stat().st_size for own in tmp_path.rglob("*")) < 1.5 * base.nbytes
        keep_busy()
        base[(-1,) * base.ndim] += 1
        run.save(3, {"base": base}, frozen="base")
        run.wait()
        assert bits(run.restore()["base"]) == bits(base)
    assert ["base" in own.message for own in caplog.records if own.levelname == "WARNING"] == [True]
    caplog.clear()


@pytest.mark.parametrize("adam", [{}, {"fused": True}, {"capturable": True}], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_training_resumes_on_the_same_bits(tmp_path, layout, adam):
    first = Training(0, layout, **adam)
    with shardpoint.Run(tmp_path) as run:
        first.step()
        run.save(1, first.tree)
        first.step()
        first.step()
        second = Training(1, layout, **adam)
        run.restore(like=second.tree)
    second.step()
    second.step()
    assert_same_bits(second.tensors(), first.tensors())
    places = [[own.device for own in job.tensors().values()] for job in (first, second)]
    assert places[0] == places[1]


def test_a_restore_in_place_needs_no_memory_on_the_gpu(tmp_path):
    job = Training(0)
    job.step()
    shardpoint.save(tmp_path / "c", job.tree)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    shardpoint.restore(tmp_path / "c", job.tree)
    assert torch.cuda.max_memory_allocated() - before < 1 << 20


def test_a_damaged_checkpoint_is_an_error(tmp_path):
    own = noise(1 << 24)
    shardpoint.save(tmp_path / "c", own)
    largest = max((tmp_path / "c").rglob("*"), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        file.seek(1 << 20)
        file.write(bytes(8))
    with fails("Damaged"):
        shardpoint.restore(tmp_path / "c", own)


def program(text, directory, **variables):
    start = f"""
    import os, sys
    sys.path.append({str(HERE.parents[1] / "gpu")!r})
    import shardpoint, torch
    from on_gpu import *
    os.chdir(sys.argv[1])
    """
    return script(start + text, directory, **variables)


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_the_other_allocators_work(tmp_path, allocator):
    text = """
    whole = noise(9001, 5000, dtype=torch.int32)
    shardpoint.save("c", whole)
    grown = torch.ones(9001, 5003, dtype=torch.int32, device=GPU)
    shardpoint.restore("c", grown, allow_growth=True)
    assert torch.equal(grown[:, :5000], whole) and not grown[:, 5000:].any()
    """
    program(text, tmp_path, PYTORCH_CUDA_ALLOC_CONF=allocator)


def test_a_loader_forks_and_the_program_ends_quietly_during_a_save(tmp_path):
    text = """
    job = Training(0)
    run = shardpoint.Run("run")
    for step in range(3):
        job.step()
        run.save(step, job.tree, overlap=step > 0)
        loader = torch.utils.data.DataLoader(range(8), num_workers=2, pin_memory=True)
        assert sum(loader) == 28
    run.save(3, job.tree, overlap=True)
    torch.save(job.model.state_dict(), "wanted.pt")
    """
    assert "CUDA" not in program(text, tmp_path).stderr
    wanted = torch.load(tmp_path / "wanted.pt")
    assert_same_bits(shardpoint.restore(tmp_path / "run/3")["model"], wanted)


def test_a_machine_without_a_gpu_opens_the_checkpoint(tmp_path):
    job = Training(0, fused=True)
    job.step()
    shardpoint.save(tmp_path / "c", job.tree)
    text = """
    saved = shardpoint.restore("c")
    assert saved["model"]["0.weight"].is_cpu and saved["optimizer"]["state"][0]["step"] == 1
    """
    program(text, tmp_path, CUDA_VISIBLE_DEVICES="")


def test_a_job_on_the_host_does_not_start_cuda(tmp_path):
    job = Training(0, fused=True)
    job.step()
    shardpoint.save(tmp_path / "c", {"optimizer": job.optimizer, "w": job.model[0].weight})
    text = """
    shardpoint.save("again", shardpoint.restore("c", on_host=True))
    assert not torch.cuda.is_initialized()
    """
    program(text, tmp_path)


def test_a_failed_kernel_fails_the_save(tmp_path):
    text = """
    job = Training(0, fused=True)
    job.step()
    checkpointer = shardpoint.Checkpointer()
    checkpointer.save("good", job.tree)
    false = torch.zeros((), device=GPU)
    keep_busy()
    torch._assert_async(false)
    for overlap in True, False:
        try:
            checkpointer.save_in_background("bad", job.tree, overlap=overlap).wait()
        except Exception as error:
            print(type(error), error, flush=True)
    os._exit(0)
    """
    assert program(text, tmp_path).stdout.lower().count("<class") == 2
    assert not (tmp_path / "bad").exists()

"""Saves with `overlap=True`, whose copies run among the job's own work."""

import pytest
import shardpoint
import torch
from on_gpu import GPU, Training, assert_same_bits, keep_busy, noise
from support import fails


def restored(path, layout=torch.contiguous_format, **adam):
    job = Training(1, layout, **adam)
    shardpoint.restore(path, job.tree)
    return job.tensors()


@pytest.mark.parametrize("adam", [{}, {"fused": True}], ids=str)
@pytest.mark.parametrize("budget", [None, "4MiB"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_each_save_has_the_state_at_its_call(tmp_path, layout, budget, adam):
    job = Training(0, layout, **adam)
    wanted = []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), shardpoint.Run(tmp_path, budget=budget) as run:
        for step in range(4):
            if step % 2:
                keep_busy()
            job.step()
            wanted.append(job.tensors())
            run.save(step, job.tree, overlap=True)
        job.step()
    torch.cuda.synchronize()
    for step, own in enumerate(wanted):
        assert_same_bits(restored(tmp_path / str(step), layout, **adam), own)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_neither_the_call_nor_the_step_waits_for_the_gpu(tmp_path, layout):
    job = Training(0, layout, fused=True)
    with shardpoint.Checkpointer() as checkpointer:
        job.step()
        checkpointer.warm(job.tree)
        checkpointer.save_in_background(tmp_path / "first", job.tree, overlap=True).wait()
        job.step()
        wanted = job.tensors()
        for _ in range(10):
            keep_busy()
        earlier_work = torch.cuda.current_stream().record_event()
        checkpointer.save_in_background(tmp_path / "c", job.tree, overlap=True)
        assert not earlier_work.query(), "the call has waited"
        job.step()
        assert not earlier_work.query(), "the step has waited"
    assert_same_bits(restored(tmp_path / "c", layout, fused=True), wanted)


def test_a_write_before_the_step_fails_the_save(tmp_path):
    job = Training(0)
    job.step()
    with shardpoint.Checkpointer() as checkpointer:
        keep_busy()
        handle = checkpointer.save_in_background(tmp_path / "c", job.tree, overlap=True)
        with torch.no_grad():
            job.model[0].weight.clamp_(-0.01, 0.01)
        with fails("Source", "model/0.weight", "changed in place"):
            handle.wait()
    assert not (tmp_path / "c").exists()


def test_a_model_may_leave_the_gpu_during_the_copy(tmp_path):
    job = Training(0)
    job.step()
    wanted = job.tensors()
    with shardpoint.Checkpointer() as checkpointer:
        keep_busy()
        checkpointer.save_in_background(tmp_path / "c", job.tree, overlap=True)
        job.optimizer.state.clear()
        job.model.to("meta")
        torch.cuda.empty_cache()
        assert [noise(1024, 4096) for _ in range(8)]
    assert_same_bits(restored(tmp_path / "c"), wanted)


def test_a_graph_may_be_captured_during_a_save(tmp_path):
    """By default, a capture fails if any thread of the process waits for the GPU meanwhile."""
    weight = torch.nn.Parameter(noise(64, 1 << 20, dtype=torch.int32).float())
    tree = {"w": weight, "optimizer": torch.optim.SGD([weight])}
    count = torch.zeros((), device=GPU) + 0
    graph = torch.cuda.CUDAGraph()
    with shardpoint.Checkpointer(budget="16MiB") as checkpointer:
        handle = checkpointer.save_in_background(tmp_path / "c", tree, overlap=True)
        with torch.cuda.graph(graph):
            count += 1
            handle.wait()
    graph.replay()
    assert count == 1
    assert torch.equal(shardpoint.restore(tmp_path / "c")["w"], weight)


def test_a_compiled_model_with_graphs_and_a_scaler_is_saved(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 8)).to(GPU)
    compiled = torch.compile(model, backend="cudagraphs")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(GPU, 256.0)
    wanted = []
    with shardpoint.Run(tmp_path) as run:
        for step in range(5):
            optimizer.zero_grad()
            with torch.autocast(GPU):
                loss = compiled(torch.randn(4, 2048, device=GPU)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            wanted.append({name: own.clone() for name, own in model.state_dict().items()})
            tree = {"model": compiled, "optimizer": optimizer, "scaler": scaler}
            run.save(step, tree, overlap=True)
    for step, own in enumerate(wanted):
        assert_same_bits(shardpoint.restore(tmp_path / str(step))["model"], own)

"""PyTorch.

| file | what it does |
|---|---|
| `tensors` | It is the adapter. |
| `dtensor`, `sharded_tensor` | They say which parts of a sharded tensor this process holds. |
| `flattening`, `composite` | They take apart the subclasses that wrap other tensors. |
| `module`, `optimizer`, `loaders` | They handle the objects that are loaded in place. |
| `wrappers` | It takes the prefixes of DDP and `torch.compile` off a module's names. |
| `fsdp1`, `pieces` | They describe flat parameters as boxes of the original ones. |
| `parameter_names` | It finds an optimizer's parameters in the tree. |
| `names_only` | It puts a model's names into a tree, without its weights. |
| `optimizer_views`, `piece_view` | They show the optimizers of ZeRO and FSDP1 as ordinary ones. |
| `parameter_state` | It says where the arrays of a parameter's state are restored. |
| `stepped`, `guards` | They watch the tensors that only an optimizer changes, for `overlap`. |
| `hub` | It converts between Hugging Face's models and their files. |
| `store`, `transport` | They reach the job's key-value store, and send bytes over Gloo. |

Only `loaders`, `names_only`, `store` and `transport` can be imported without PyTorch, so the others
are imported on first use.
"""

import sys
import zlib
from collections.abc import Callable
from typing import Any

from shardpoint._core import overlap
from shardpoint._core.arrays import ArrayAdapter
from shardpoint._core.framework import Framework, Job
from shardpoint._core.nodes import EncodedValue, Members
from shardpoint._core.overlap import Overlap, Watch
from shardpoint._core.state import StateHandler
from shardpoint._errors import Error
from shardpoint._frameworks.torch.loaders import open_loaders
from shardpoint._frameworks.torch.names_only import ParameterNames
from shardpoint._frameworks.torch.store import TorchStore
from shardpoint._frameworks.torch.transport import GlooTransport


def _make_dtype(torch: Any, name: str) -> Any:
    from shardpoint._frameworks.torch.tensors import dtype_of

    return dtype_of(name)


def _make_generator(torch: Any, state: bytes, device: str) -> Any:
    generator = torch.Generator(device)
    return generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class Torch(Framework):
    name = "torch"
    oldest_version = "2.6"
    value_makers = {
        "torch.device": lambda torch, text: torch.device(text),
        "torch.dtype": _make_dtype,
        "torch.Size": lambda torch, extents: torch.Size(extents),
        "torch.Generator": _make_generator,
    }

    def is_array(self, value: object) -> bool:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor):
            return False
        if not hasattr(type(value), "__tensor_flatten__"):
            return True
        from shardpoint._frameworks.torch import flattening

        return not flattening.can_flatten(flattening.unwrapped(value))

    def import_adapter(self) -> ArrayAdapter:
        from shardpoint._frameworks.torch import tensors

        return tensors

    def encode_value(self, value: Any) -> EncodedValue | None:
        torch = sys.modules.get("torch")
        if torch is None:
            return None
        if isinstance(value, torch.Generator):
            state = bytes(value.get_state().numpy())
            return EncodedValue("torch.Generator", [state, str(value.device)])
        if isinstance(value, torch.device):
            return EncodedValue("torch.device", [str(value)])
        if isinstance(value, torch.dtype):
            return EncodedValue("torch.dtype", [str(value).removeprefix("torch.")])
        if isinstance(value, torch.Size):
            return EncodedValue("torch.Size", [tuple(value)])
        return None

    def open_stateful(
        self, value: Any, read: Callable[[], Any], load: Callable[[Any], object], is_like: bool
    ) -> tuple[Any, StateHandler] | None:
        torch = sys.modules.get("torch")
        if torch is None:
            return None
        if saving := overlap.current():
            saving.objects.append(value)
        if isinstance(value, ParameterNames):
            from shardpoint._frameworks.torch.parameter_names import NamesHandler

            return {}, NamesHandler(value, is_like)
        if isinstance(value, torch.nn.Module):
            from shardpoint._frameworks.torch.module import open_module

            return open_module(value, is_like)
        if isinstance(value, torch.optim.Optimizer):
            from shardpoint._frameworks.torch.optimizer import open_optimizer

            return open_optimizer(value, is_like)
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            handler = StateHandler(value, load)
            handler.kind = "scheduler"
            return read(), handler
        return open_loaders(value, read, load, is_like)

    def open_container(self, node: object, is_like: bool) -> Members | None:
        """Takes apart a subclass of `Tensor` that is not one array."""
        torch = sys.modules.get("torch")
        if torch is None:
            return None
        from shardpoint._frameworks.torch.composite import Composite

        opened = Composite(node) if isinstance(node, torch.Tensor) else node
        return opened.members(is_like) if isinstance(opened, Composite) else None

    def watch(self, overlap: Overlap) -> Watch | None:
        if "torch" not in sys.modules:
            return None
        from shardpoint._frameworks.torch.stepped import SteppedTensors

        return SteppedTensors(overlap)

    def is_generator(self, value: object) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and isinstance(value, torch.Generator)

    def global_generator(self) -> Any:
        torch = sys.modules.get("torch")
        return torch and torch.default_generator

    def check_metric(self, name: str, value: Any) -> None:
        """Refuses a DTensor of which this process holds only a part.

        Reducing it here would be a collective, which hangs if only some processes give the metric.
        """
        module = sys.modules.get("torch.distributed.tensor")
        if module is None or not isinstance(value, module.DTensor):
            return
        for placement, size in zip(value.placements, value.device_mesh.shape, strict=True):
            if size > 1 and not placement.is_replicate():
                raise Error(
                    f"the metric {name!r} is a DTensor with the placement {placement}, so this "
                    "process holds only a part of it; call its `full_tensor()` in every process, "
                    "and give that"
                )

    def current_job(self, connect: bool) -> Job | None:
        dist = sys.modules.get("torch.distributed")
        if not dist or not dist.is_available() or not dist.is_initialized():
            return None
        return self.job_of(dist.group.WORLD, connect)

    def job_of(self, group: Any, connect: bool) -> Job:
        """Returns the job that the members of a process group make up."""
        dist = sys.modules.get("torch.distributed")
        if not dist or not isinstance(group, dist.ProcessGroup):
            raise Error(f"`process_group` is {group!r}, but must be a group that has this process")
        self.check_version()
        job = Job(dist.get_rank(group), dist.get_world_size(group))
        if not connect or job.count == 1:
            return job
        store = dist.distributed_c10d._get_default_store()
        ranks = dist.get_process_group_ranks(group)
        is_whole = ranks == list(range(dist.get_world_size()))
        prefix = "" if is_whole else f"{zlib.crc32(repr(ranks).encode()):08x}-{ranks[0]}/"
        transport = GlooTransport(store, job) if dist.is_gloo_available() else None
        return job._replace(store=TorchStore(store, prefix), transport=transport)


TORCH = Torch()

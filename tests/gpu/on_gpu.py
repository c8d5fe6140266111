"""What the tests of PyTorch on a GPU share."""

import torch

GPU = "cuda"


def keep_busy():
    """Queues about a third of a second of work on the current stream, and returns at once."""
    torch.cuda._sleep(600_000_000)


def noise(*shape, dtype=torch.float32):
    """Makes a tensor of any bits on the GPU."""
    count = torch.Size(shape).numel() * dtype.itemsize
    raw = torch.randint(2 if dtype is torch.bool else 256, [count], dtype=torch.uint8, device=GPU)
    return raw.view(dtype).view(shape)


def bits(tensor):
    packed = torch.empty(tensor.numel(), dtype=tensor.dtype)
    packed.view(tensor.shape).copy_(tensor.detach())
    return tensor.dtype, tuple(tensor.shape), packed.view(torch.uint8).numpy().tobytes()


def assert_same_bits(got, wanted):
    assert got.keys() == wanted.keys()
    assert not [name for name in wanted if bits(got[name]) != bits(wanted[name])]


class Training:
    """A small network with convolutions, batch statistics and dropout."""

    def __init__(self, seed, layout=torch.contiguous_format, **adam):
        torch.manual_seed(seed)
        layers = [torch.nn.Conv2d(8, 256, 3), torch.nn.BatchNorm2d(256), torch.nn.Dropout()]
        layers += [torch.nn.Conv2d(256, 256, 3), torch.nn.Flatten(), torch.nn.Linear(1024, 4096)]
        self.model = torch.nn.Sequential(*layers).to(GPU, memory_format=layout)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **adam)
        self.tree = {
            "model": self.model,
            "optimizer": self.optimizer,
            "random": torch.cuda.default_generators[0],
        }

    def step(self):
        self.optimizer.zero_grad()
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            self.model(torch.randn(4, 8, 6, 6, device=GPU)).square().mean().backward()
        self.optimizer.step()

    def tensors(self):
        """Returns clones, which the GPU makes in their turn."""
        found = dict(self.model.state_dict())
        for number, state in self.optimizer.state_dict()["state"].items():
            found |= {f"{number}/{key}": own for key, own in state.items()}
        return {name: own.clone() for name, own in found.items()}

"""A job with one of torchdata's loaders resumes as if it had never stopped."""

import pytest
import shardpoint
import torch
from support import fails
from torch.utils.data import IterableDataset
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

pytestmark = pytest.mark.filterwarnings("ignore")


class Buffered(IterableDataset):
    """Its state has other keys, lengths and shapes at each step."""

    def __init__(self):
        self.read, self.buffer = 0, []

    def __iter__(self):
        while self.read < 6 or self.buffer:
            if not self.buffer:
                self.buffer, self.read = list(torch.arange(self.read, self.read + 3)), self.read + 3
            yield self.buffer.pop()
        self.read = 0

    def state_dict(self):
        last = {"last": torch.stack(self.buffer)} if self.buffer else {}
        return {"read": self.read, "buffer": list(self.buffer), **last}

    def load_state_dict(self, state):
        self.read, self.buffer = state["read"], list(state["buffer"])


def loader(dataset=range(6), **options):
    if options.get("num_workers"):
        # Python 3.14's default would import PyTorch again in each of these many workers.
        options["multiprocessing_context"] = "fork"
    return StatefulDataLoader(dataset, batch_size=2, **options)


def own_generator():
    return torch.Generator().manual_seed(3)


def distributed(**options):
    return loader(sampler=StatefulDistributedSampler(range(6), 1, 0), **options)


LOADERS = {
    "shuffled": lambda: loader(shuffle=True),
    "shuffled, workers": lambda: loader(shuffle=True, num_workers=2),
    "persistent workers": lambda: loader(shuffle=True, num_workers=1, persistent_workers=True),
    "own generator": lambda: loader(shuffle=True, generator=own_generator()),
    "own generator, workers": lambda: loader(
        shuffle=True, generator=own_generator(), num_workers=1
    ),
    "distributed": distributed,
    "distributed, workers": lambda: distributed(num_workers=1),
    "buffered": lambda: loader(Buffered()),
    "buffered, workers": lambda: loader(Buffered(), num_workers=1),
    "nodes": lambda: nodes.Loader(nodes.Batcher(nodes.IterableWrapper(range(6)), 2), False),
}


def train(data, first_epoch=0, after_step=lambda epoch, done: None):
    """Returns each batch, with a draw from the global generator such as dropout makes."""
    seen = []
    for epoch in range(first_epoch, 3):
        getattr(getattr(data, "sampler", None), "set_epoch", id)(epoch)
        for batch in data:
            seen.append((list(map(int, batch)), torch.rand(1).item()))
            after_step(epoch, len(seen))
    return seen


@pytest.mark.parametrize("name", LOADERS)
def test_a_job_resumes_to_the_same_batches_and_random_numbers(tmp_path, name):
    def make(seed):
        torch.manual_seed(seed)
        return LOADERS[name]()

    def tree(data, epoch):
        return {"random": torch.get_rng_state(), "data": data, "epoch": epoch}

    wanted = train(make(1))
    data = make(1)
    shardpoint.save(tmp_path / "0", tree(data, 0))
    seen = train(
        data, 0, lambda epoch, done: shardpoint.save(tmp_path / str(done), tree(data, epoch))
    )
    assert seen == wanted, "saving has no effect"

    # The saves come before the first batch, at the end of an epoch, and in the middle of the next.
    for done, is_iterating in (0, False), (3, True), (4, False), (4, True):
        data = make(2)
        if is_iterating:
            next(iter(data))
        restored = shardpoint.restore(tmp_path / str(done), tree(data, 0))
        # A save before the next batch has the same state, and no effect either.
        shardpoint.save(again := tmp_path / f"{done} {is_iterating}", restored)
        if not is_iterating:
            restored = shardpoint.restore(again, tree(data := make(3), 0))
        torch.set_rng_state(restored["random"])
        assert train(data, restored["epoch"]) == wanted[done:], (done, is_iterating)


@pytest.mark.parametrize("name", ["shuffled", "own generator", "distributed, workers", "nodes"])
def test_reading_a_loader_in_like_has_no_effect(tmp_path, name):
    shardpoint.save(tmp_path / "c", {"step": 1})
    torch.manual_seed(1)
    wanted = train(LOADERS[name]())
    torch.manual_seed(1)
    like = {"step": 0, "data": LOADERS[name]()}
    with fails("Mismatch", 'lacks "data'):
        shardpoint.restore(tmp_path / "c", like)
    assert shardpoint.restore(tmp_path / "c", like, allow_missing=True)["data"] is like["data"]
    assert train(like["data"]) == wanted


@pytest.mark.parametrize("name", ["shuffled", "nodes"])
def test_a_loader_inside_another_object_resumes_too(tmp_path, name):
    class Trainer:
        def __init__(self):
            self.data = LOADERS[name]()

        def state_dict(self):
            return {"data": self.data.state_dict(), "random": torch.get_rng_state()}

        def load_state_dict(self, state):
            self.data.load_state_dict(state["data"])
            torch.set_rng_state(state["random"])

    trainer = Trainer()
    wanted = train(trainer.data, 0, lambda _, done: shardpoint.save(tmp_path / str(done), trainer))
    assert train(shardpoint.restore(tmp_path / "1", Trainer()).data) == wanted[1:]


class Noise:
    def __len__(self):
        return 2

    def __getitem__(self, _):
        return torch.randint(1 << 30, ())


def test_workers_that_had_not_started_get_the_seed_of_a_job_that_never_stopped(tmp_path):
    data = loader(Noise(), num_workers=1)
    shardpoint.save(tmp_path / "c", data)
    torch.manual_seed(5)
    wanted = train(data)
    data = shardpoint.restore(tmp_path / "c", loader(Noise(), num_workers=1))
    torch.manual_seed(5)
    assert train(data) == wanted


def test_a_save_after_the_end_of_an_epoch_loses_none_of_the_next(tmp_path):
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def new():
        return StatefulDataLoader(range(8), 4, sampler=StatefulDistributedSampler(range(8), 1, 0))

    def epoch(loader, number):
        loader.sampler.set_epoch(number)
        return [batch.tolist() for batch in loader]

    steady, resumed = new(), new()
    epoch(steady, 0)
    shardpoint.save(tmp_path / "c", steady)
    shardpoint.restore(tmp_path / "c", resumed)
    assert epoch(resumed, 1) == epoch(steady, 1) != []


def test_a_job_of_the_same_size_with_other_shares_of_the_data_is_refused(tmp_path):
    def new(shares):
        return loader(range(16), sampler=StatefulDistributedSampler(range(16), shares, 0))

    saved = new(2)
    batches = iter(saved)
    next(batches)
    shardpoint.save(tmp_path / "c", saved)
    with fails("Mismatch", "2 shares", "now has 4"):
        shardpoint.restore(tmp_path / "c", new(4))
    by_hand = new(2)
    by_hand.load_state_dict(shardpoint.restore(tmp_path / "c"))
    wanted = next(batches)
    for resumed in shardpoint.restore(tmp_path / "c", new(2)), by_hand:
        assert torch.equal(next(iter(resumed)), wanted)

"""Training loops put together at random, from parts that real scripts have."""

import copy
import math
import os
import random
import signal
import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data

import stoker
from stoker.errors import StokerError, StokerWarning

STEPS = 10


def sample(index, noise):
    x = torch.arange(4.0, dtype=torch.float64).add(index).sin() + 0.1 * noise
    return x, x.square().sum(0, keepdim=True)


class Augmented(data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index, self.noise())

    def noise(self):
        return random.random() + np.random.rand() + torch.rand(()).item()


@dataclass(slots=True)
class Jitter:
    rng: random.Random


class OwnGenerators(Augmented):
    def __init__(self, size):
        self.size, self.rng, self.jitter = size, np.random.default_rng(3), Jitter(random.Random(4))

    def noise(self):
        return self.rng.random() + self.jitter.rng.random()


class Counting(Augmented):
    reads = 0

    def noise(self):
        self.reads += 1
        return self.reads / 10


class EpochSampler(data.Sampler):
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.size), self.size))


class InPlaceSampler(data.Sampler):
    def __init__(self, size):
        self.order = np.arange(size)

    def __iter__(self):
        np.random.shuffle(self.order)
        return iter(self.order.tolist())


class Stream(data.IterableDataset):
    def __init__(self, size):
        self.size, self.passes = size, 0

    def order(self):
        return list(range(self.size))

    def __iter__(self):
        worker = data.get_worker_info()
        for index in self.order()[worker.id :: worker.num_workers] if worker else self.order():
            yield sample(index, random.random())


class ReshuffledStream(Stream):
    def order(self):
        self.passes += 1
        return random.Random(self.passes).sample(range(self.size), self.size)


class UnseededStream(Stream):
    def order(self):
        return random.SystemRandom().sample(range(self.size), self.size)


def mixup(samples):
    x, y = data.default_collate(samples)
    share = np.random.beta(2, 2)
    return x.lerp(x.flip(0), share), y.lerp(y.flip(0), share)


LOADERS = {  # the arguments of a DataLoader
    "in order": lambda n: {"dataset": Augmented(n)},
    "shuffled": lambda n: {"dataset": Augmented(n), "shuffle": True},
    "drop_last": lambda n: {"dataset": Augmented(n), "shuffle": True, "drop_last": True},
    "generator": lambda n: {
        "dataset": Augmented(n),
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "weighted": lambda n: {
        "dataset": Augmented(n),
        "sampler": data.WeightedRandomSampler(range(1, n + 1), n),
    },
    "set_epoch": lambda n: {"dataset": Augmented(n), "sampler": EpochSampler(n)},
    "shuffled in place": lambda n: {"dataset": Augmented(n), "sampler": InPlaceSampler(n)},
    "own generators": lambda n: {"dataset": OwnGenerators(n), "shuffle": True},
    "mixup": lambda n: {"dataset": Augmented(n), "shuffle": True, "collate_fn": mixup},
    "stream": lambda n: {"dataset": Stream(n)},
    "reshuffled stream": lambda n: {"dataset": ReshuffledStream(n)},
    "counting": lambda n: {"dataset": Counting(n)},
    "unseeded stream": lambda n: {"dataset": UnseededStream(n)},
}


class ShardedMomentum(torch.optim.Optimizer):
    """As distributed Muon does, rank r keeps the momentum of parameters r, r + world size, ..."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    @torch.no_grad()
    def step(self):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        for group in self.param_groups:
            for index, parameter in enumerate(group["params"]):
                if index % size == rank and parameter.grad is not None:
                    state = self.state[parameter]
                    state["momentum"] = 0.9 * state.get("momentum", 0) + parameter.grad
                    parameter.sub_(state["momentum"], alpha=group["lr"])
                if size > 1:
                    dist.broadcast(parameter.data, index % size)


OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.02, momentum=0.9),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.02),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, lr=0.01, momentum=0.5),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.05, lr_decay=0.1),
    "AdamW8bit": lambda parameters: stoker.AdamW8bit(parameters, lr=0.02),
    "sharded momentum": ShardedMomentum,
}
SCHEDULES = {
    "none": lambda optimizer: None,
    "by hand": lambda optimizer: None,
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, 2),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, 0.05, STEPS + 1, cycle_momentum=False
    ),
    "warmup": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1, 1, 4), lr_scheduler.ExponentialLR(optimizer, 0.8)],
        [4],
    ),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 1),
}
FREEZING = ["none", "always", "freeze later", "unfreeze later", "add a group later"]
EXTRAS = ["none", "EMA", "generator", "parameters in a dict", "second optimizer", "second loader"]
FORGOTTEN = ["optimizer", "scheduler", "second"]
LOOPS = {"one": [STEPS], "two": [4, 6], "five": [2] * 5}
STOPS = ["crash in a batch", "crash after the update", "signal", "save, then crash"]


@dataclass(frozen=True)
class Case:
    loader: str
    size: int
    workers: int
    persistent: bool
    batches_per_step: int
    optimizer: str
    schedule: str
    freezing: str
    change_at: int  # the step at whose start freezing changes
    extra: str
    forgotten: str | None  # not passed to run.track
    loops: str
    checkpoint_every: int
    stop: str
    stop_at: int
    world_size: int
    resumed_on: int

    @classmethod
    def draw(cls, seed):
        choice = random.Random(seed).choice
        freezing, world_size = choice(FREEZING), choice([1, 1, 2, 2, 3])
        # torch's other schedulers can't take a new group.
        schedules = ["none", "by hand", "step"] if freezing == "add a group later" else SCHEDULES
        return cls(
            loader=choice(list(LOADERS)),
            size=choice([9, 14, 23]),
            workers=choice([0, 0, 0, 1, 2]),
            persistent=choice([False, True]),
            batches_per_step=choice([1, 2, 3]),
            optimizer=choice(list(OPTIMIZERS)),
            schedule=choice(list(schedules)),
            freezing=freezing,
            change_at=choice(range(2, 8)),
            extra=choice(EXTRAS),
            forgotten=choice([None] * 17 + FORGOTTEN),
            loops=choice(list(LOOPS)),
            checkpoint_every=choice([1, 2, 3]),
            stop=choice(STOPS),
            stop_at=choice(range(2, STEPS + 1)),
            world_size=world_size,
            resumed_on=choice([world_size] * 6 + [1, 2, 3]),
        )

    @property
    def may_be_inexact(self):
        """Whether a part can't be resumed, so that a warning or a refusal is the right result."""
        changes_size = self.resumed_on != self.world_size
        return bool(
            self.forgotten
            or self.loader in ("counting", "unseeded stream")
            or (self.optimizer == "sharded momentum" and changes_size)
        )

    @property
    def dtype(self):
        """In float64, rounding is far smaller than any fault. AdamW8bit doesn't take it."""
        return torch.float32 if self.optimizer == "AdamW8bit" else torch.float64


class Crash(Exception):
    pass


class Loop:
    def __init__(self, run, case):
        self.run, self.case = run, case
        layers = nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1)
        self.network = network = nn.Sequential(*layers).to(case.dtype)
        network[0].requires_grad_(case.freezing in ("none", "freeze later"))
        self.model = run.wrap(network)
        parameters = [*network[3].parameters()]
        if case.freezing != "add a group later":
            parameters += network[0].parameters()
        self.tracked = tracked = {"model": self.model}
        if case.extra == "second optimizer":
            tracked["second"] = torch.optim.Adam([parameters.pop(0)], lr=0.01)
        elif case.extra == "EMA":
            tracked["ema"] = copy.deepcopy(network).eval().requires_grad_(False)
        elif case.extra == "generator":
            tracked["generator"] = torch.Generator().manual_seed(5)
        elif case.extra == "parameters in a dict":
            tracked["model"] = dict(network.named_parameters())
        tracked["optimizer"] = self.optimizer = OPTIMIZERS[case.optimizer](parameters)
        if scheduler := SCHEDULES[case.schedule](self.optimizer):
            tracked["scheduler"] = scheduler
        loader = data.DataLoader(
            **LOADERS[case.loader](case.size),
            batch_size=3,
            num_workers=case.workers,
            persistent_workers=case.persistent and case.workers > 0,
        )
        self.batches = run.shard(loader)
        side = data.DataLoader(Augmented(4), batch_size=2, shuffle=True)
        self.side = run.shard(side)
        run.track(**{name: thing for name, thing in tracked.items() if name != case.forgotten})

    def train(self, stop):
        case = self.case
        for steps in LOOPS[case.loops]:
            for step in self.run.steps(
                self.batches, steps=steps, batches_per_step=case.batches_per_step
            ):
                self.take(step, stop if step.number == case.stop_at else None)
        modules = self.network, self.tracked.get("ema", self.network)
        return torch.cat([p.detach().flatten() for each in modules for p in each.parameters()])

    def take(self, step, stop):
        weight = self.begin(step.number)
        for x, y in step:
            x, y = x.to(self.case.dtype), y.to(self.case.dtype)
            if "ema" in self.tracked:
                y = y + 0.5 * self.tracked["ema"](x)
            self.run.backward(weight * (self.model(x) - y).square().mean(), count=len(y))
            if stop == "crash in a batch":
                raise Crash
        self.update()
        if stop == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        elif stop:
            if stop == "save, then crash":
                self.run.save()
            raise Crash

    def begin(self, number):
        """Returns the weight of the step's losses."""
        case, first_layer = self.case, self.network[0]
        if number == case.change_at and case.freezing.endswith("later"):
            first_layer.requires_grad_(case.freezing != "freeze later")
            if case.freezing == "add a group later":
                self.optimizer.add_param_group({"params": [*first_layer.parameters()], "lr": 0.01})
                if isinstance(self.optimizer, torch.optim.Adagrad):  # which makes state only once
                    for parameter in first_layer.parameters():
                        fresh = {"step": torch.tensor(0.0), "sum": torch.zeros_like(parameter)}
                        self.optimizer.state[parameter] = fresh
        if case.schedule == "by hand":
            for group in self.optimizer.param_groups:
                group["lr"] = 0.02 / math.sqrt(number)
        if case.extra == "generator":
            return 1 + torch.rand((), generator=self.tracked["generator"]).item()
        if case.extra == "second loader":
            return 1 + torch.cat([self.run.gather(y) for _, y in self.side])[0].sin().item() / 2
        return 1

    def update(self):
        nn.utils.clip_grad_norm_(self.network.parameters(), 5.0)
        for name in {"optimizer", "second"} & self.tracked.keys():
            self.tracked[name].step()
        self.network.zero_grad()
        if self.case.schedule == "plateau":
            self.tracked["scheduler"].step(self.network[3].bias.cos().item())
        elif "scheduler" in self.tracked:
            self.tracked["scheduler"].step()
        if "ema" in self.tracked:
            pairs = zip(self.tracked["ema"].parameters(), self.network.parameters(), strict=True)
            for average, parameter in pairs:
                average.lerp_(parameter.detach(), 0.2)


def start(case, folder, label):
    """One start of the loop. Saves this rank's final weights, and all that stoker told it."""
    weights, told = None, []
    name, stop = ("resumed", case.stop) if label == "stopped" else (label, None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            settings = {"seed": 1, "checkpoint_every": case.checkpoint_every, "timeout": 120}
            with suppress(Crash, SystemExit), stoker.Run(folder / name, **settings) as run:
                weights = Loop(run, case).train(stop)
        except StokerError as error:
            told.append(str(error))
    told += [str(each.message) for each in caught if each.category is StokerWarning]
    torch.save((weights, told), folder / f"{label}-{os.environ.get('RANK', 0)}.pt")

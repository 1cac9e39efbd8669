"""`recipe: esm`: fine-tune on a table of labels, and keep the model that validates best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from stoker.errors import ConfigError
from stoker.esm.data.dataset import load_dataset
from stoker.esm.data.labels import Task
from stoker.esm.model.architecture import CONFIG_NAME, find_model
from stoker.esm.model.predictor import Predictor, regression_values
from stoker.esm.model.predictor_config import PredictorConfig
from stoker.esm.train.batches import LengthBuckets, SplitData
from stoker.esm.train.config import EsmConfig
from stoker.esm.writers import write_table
from stoker.native.transfer import send
from stoker.run.folder import RunFolder
from stoker.run.optimizer import learning_rate, make_optimizer
from stoker.run.run import Run
from stoker.terminal import format_count, format_table
from stoker.weights import VarBuilder

_MAX_GRADIENT_NORM = 1.0
_SPLITS_NAME = "splits_used.csv"


def train(run: Run, config: EsmConfig) -> None:
    _refuse_overwriting_inputs(run, config)
    dataset = load_dataset(config.data, config.seed)
    run.print(dataset.summary)
    predictor = _make_predictor(run, config, dataset.task)
    model, trainable = run.wrap(predictor), predictor.trainable()
    optimizer = make_optimizer(_param_groups(trainable), config.optim)
    best = _Best()
    # The frozen weights stay out of the checkpoints, as they may be a hundred times the rest.
    run.track(
        data=dataset, model=nn.ParameterList(trainable.values()), optimizer=optimizer, best=best
    )
    if run.rank == 0:
        write_table(run.dir / _SPLITS_NAME, ["id", "split", "label"], dataset.listing)
    training, validation, test = (
        SplitData(run, name, samples, predictor, config.run.bf16)
        for name, samples in dataset.splits.items()
    )
    buckets = _make_buckets(run, config, training)
    epoch_steps = math.ceil(len(training.sequences) / config.data.batch_size)
    total_steps = config.train.steps or epoch_steps * (config.train.epochs or 1)
    validate_every = config.train.validate_every or epoch_steps

    batches = training.batches(buckets)
    for step in run.steps(
        batches, steps=total_steps, batches_per_step=buckets.batches_per_step, unit="sequences"
    ):
        lr = learning_rate(config.optim, run.step, total_steps)
        for group in optimizer.param_groups:
            group["lr"] = lr * (config.optim.head_lr_scale if group["is_head"] else 1)
        for inputs, targets in step:
            run.backward(compute_loss(model(inputs), targets, dataset.task), count=len(targets))
        nn.utils.clip_grad_norm_(trainable.values(), _MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        is_due = step.number % validate_every == 0 or step.number == total_steps
        if is_due and validation.sequences:
            _validate(run, step.number, predictor, validation, best)

    predictor.load_state_dict(best.weights, strict=False)
    _finish(run, predictor, test, best)


@dataclass
class _Best:
    """The best validation so far, with its weights: the saved model may postdate the checkpoint."""

    step: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)

    def is_beaten_by(self, scores: Mapping[str, float]) -> bool:
        key = "mcc" if "mcc" in scores else "spearman"
        return not self.scores or (
            (scores[key], -scores["loss"]) > (self.scores[key], -self.scores["loss"])
        )

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.scores, self.weights = state["step"], state["scores"], state["weights"]


def _refuse_overwriting_inputs(run: Run, config: EsmConfig) -> None:
    inputs = [Path(config.model.name, CONFIG_NAME), *config.data.train]
    for output in (run.dir / CONFIG_NAME, run.dir / _SPLITS_NAME):
        if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
            raise ConfigError(
                f"The run would write over {output}, which it reads. Set run.dir to another folder."
            )


def _make_predictor(run: Run, config: EsmConfig, task: Task) -> Predictor:
    data = config.data
    source, architecture = find_model(config.model.name)
    predictor_config = PredictorConfig(
        task=task, max_residues=data.max_residues, long=data.long, columns=data.named_columns()
    )
    pretrained = VarBuilder.open(source, device=run.device, dtype=torch.float32)
    head = VarBuilder.zeros(device=run.device)
    predictor = Predictor(pretrained, head, architecture, predictor_config)
    predictor.freeze_all_but(config.model.tune)
    trainable, total = (
        format_count(sum(map(torch.numel, weights)))
        for weights in (predictor.trainable().values(), predictor.parameters())
    )
    run.print(f"Training {trainable} of the {total} weights of {config.model.name}")
    return predictor


def _param_groups(trainable: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """The head has its own learning rate, and biases and norms don't decay."""
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for name, weight in trainable.items():
        is_head, decays = name.startswith("head."), weight.ndim > 1
        group = {"params": [], "is_head": is_head} | ({} if decays else {"weight_decay": 0.0})
        groups.setdefault((is_head, decays), group)["params"].append(weight)
    return list(groups.values())


def _make_buckets(run: Run, config: EsmConfig, training: SplitData) -> LengthBuckets:
    lengths = list(map(len, training.sequences))
    buckets = LengthBuckets(lengths, config.data.batch_size, config.data.batches_per_step)
    if run.world_size > buckets.batches_per_step:
        run.print(
            f"Warning: a step has {buckets.batches_per_step} batches, so only that many of the "
            f"{run.world_size} processes have work. Raise data.batches_per_step in a new run."
        )
    return buckets


def _validate(
    run: Run, step: int, predictor: Predictor, validation: SplitData, best: _Best
) -> None:
    scores = compute_metrics(validation.outputs(), validation.targets, predictor.config.task)
    run.log(**{f"val_{name}": value for name, value in scores.items()})
    is_best = best.is_beaten_by(scores)
    listed = "  ".join(f"{name} {value:.4g}" for name, value in scores.items())
    run.print(f"Step {step:,}, validation: {listed}{'  (best so far)' * is_best}")
    if is_best:
        best.step, best.scores = step, scores
        best.weights = {
            name: weight.detach().to("cpu", copy=True)
            for name, weight in predictor.trainable().items()
        }
        if run.rank == 0:
            predictor.save(run.dir)


def _finish(run: Run, predictor: Predictor, test: SplitData, best: _Best) -> None:
    if run.rank == 0:
        predictor.save(run.dir)
    run.print(f"Saved the model of step {best.step or run.step:,} as {RunFolder(run.dir).weights}")
    results = {"validation": best.scores} if best.scores else {}
    if test.sequences:
        results["test"] = compute_metrics(test.outputs(), test.targets, predictor.config.task)
        run.log(**{f"test_{name}": value for name, value in results["test"].items()})
    if results and run.rank == 0:
        header = ["", *next(iter(results.values()))]
        rows = [[name, *(f"{x:.4g}" for x in scores.values())] for name, scores in results.items()]
        print(format_table([header, *rows], right={1, 2, 3}))


def compute_loss(outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
    """`targets` are float64 on the CPU, so that a large mean costs the labels no precision."""
    if task.classes:
        return cross_entropy(outputs, send(targets.long(), outputs.device))
    scaled = ((targets - task.mean) / task.deviation).to(outputs.dtype)
    return mse_loss(outputs[:, 0], send(scaled, outputs.device))


def compute_metrics(outputs: Tensor, targets: Tensor, task: Task) -> dict[str, float]:
    """A correlation with a constant counts as 0."""
    loss = compute_loss(outputs, targets, task).item()
    if task.classes:
        predicted = outputs.argmax(dim=1)
        accuracy = (predicted == targets).double().mean().item()
        return {"loss": loss, "accuracy": accuracy, "mcc": _mcc(predicted, targets.long(), task)}
    predicted = regression_values(outputs, task)
    rmse = mse_loss(predicted, targets).sqrt().item()
    return {"loss": loss, "spearman": _spearman(predicted, targets), "rmse": rmse}


def _mcc(predicted: Tensor, true: Tensor, task: Task) -> float:
    """Gorodkin's (2004) coefficient, which for two classes is Matthews's."""
    count, correct = len(true), (predicted == true).sum()
    guessed, actual = (x.bincount(minlength=len(task.classes)).double() for x in (predicted, true))
    norm = ((count**2 - guessed @ guessed) * (count**2 - actual @ actual)).sqrt()
    return float((correct * count - guessed @ actual) / norm) if norm else 0.0


def _spearman(predicted: Tensor, true: Tensor) -> float:
    first, second = _centred_ranks(predicted), _centred_ranks(true)
    norm = first.norm() * second.norm()
    return float(first @ second / norm) if norm else 0.0


def _centred_ranks(values: Tensor) -> Tensor:
    """Ties share the mean of their ranks."""
    _, groups, sizes = torch.unique(values, return_inverse=True, return_counts=True)
    ranks: Tensor = (sizes.cumsum(0) - sizes.double() / 2)[groups]
    return ranks - len(values) / 2

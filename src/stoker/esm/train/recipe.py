"""`recipe: esm`: fit a linear probe, fine-tune from it, and keep the model that validates best."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from stoker.errors import ConfigError
from stoker.esm.data.dataset import load_dataset
from stoker.esm.data.labels import Task
from stoker.esm.model.architecture import CONFIG_NAME, find_model
from stoker.esm.model.predictor import TOKENIZER_NAME, VOCABULARY_NAME, Predictor
from stoker.esm.model.predictor_config import PredictorConfig
from stoker.esm.train.batches import LengthBuckets, SplitData
from stoker.esm.train.config import EsmConfig
from stoker.esm.train.metrics import Scores, compute_loss
from stoker.esm.train.probe import Rows, constant_output, fit_probe
from stoker.esm.writers import write_table
from stoker.native.transfer import send
from stoker.run.folder import RunFolder
from stoker.run.recipe.optimizer import learning_rate, make_optimizer
from stoker.run.run import Run
from stoker.terminal import format_count, format_table
from stoker.weights import VarBuilder

_MAX_GRADIENT_NORM = 1.0
_USUAL_VARIANCE_SHARE = 0.1  # of the embeddings' mean square; unrelated proteins have more
_VARIANTS_LR_SCALE = 0.25  # GB1's variants have 0.04, and need the probe's large weights
_MIN_ROWS_FOR_NEW_HEAD = 1000  # with fewer, it has too few steps to catch up with the probe
_SPLITS_NAME = "splits_used.csv"
_PROBE, _CONSTANT = "linear probe", "constant"


def train(run: Run, config: EsmConfig) -> None:
    _refuse_overwriting_inputs(run, config)
    run.track(best=(best := _Best()))
    has_probe = run.step == 0 or best.start is not None
    if not has_probe:
        run.print(
            "An earlier stoker began this run, so it carries on as it began: with no linear "
            "probe, one plain label a row, and no use of a `validation` column. --restart "
            "begins again."
        )
    dataset = load_dataset(config.data, config.seed, legacy=not has_probe)
    run.print(dataset.summary)
    predictor = _make_predictor(run, config, dataset.task)
    model, trainable = run.wrap(predictor), predictor.trainable()
    optimizer = make_optimizer(_param_groups(trainable), config.optim)
    # The frozen weights stay out of the checkpoints, as they may be a hundred times the rest.
    run.track(data=dataset, model=nn.ParameterList(trainable.values()), optimizer=optimizer)
    if run.rank == 0:
        write_table(run.dir / _SPLITS_NAME, ["id", "split", "label"], dataset.listing)
    training, validation, test = (
        SplitData(run, name, samples, predictor, config.run.bf16)
        for name, samples in dataset.splits.items()
    )
    if best.start:
        _standardise(predictor, best.start)
    elif has_probe:
        _start_from_probe(run, config, predictor, (training, validation, test), best)
    if has_probe:
        run.save()
    trunk_lr_scale = best.start["trunk_lr_scale"] if best.start else 1
    if trunk_lr_scale < 1 and config.model.tune != "head":
        run.print(
            "The sequences' embeddings are alike, so the pretrained layers learn at "
            f"{trunk_lr_scale:.2g} times optim.lr."
        )
    buckets = _make_buckets(run, config, training)
    epoch_steps = math.ceil(len(training.sequences) / config.data.batch_size)
    total_steps = config.train.steps or epoch_steps * (config.train.epochs or 1)
    validate_every = config.train.validate_every or epoch_steps

    for step in run.steps(
        training.batches(buckets),
        steps=total_steps,
        batches_per_step=buckets.batches_per_step,
        unit="residues" if dataset.task.per_residue else "sequences",
    ):
        lr = learning_rate(config.optim, run.step, total_steps)
        for group in optimizer.param_groups:
            group["lr"] = lr * (config.optim.head_lr_scale if group["is_head"] else trunk_lr_scale)
        for inputs, labelled, targets in step:
            outputs = model(inputs)[send(labelled, run.device)]
            run.backward(compute_loss(outputs, targets, dataset.task), count=len(targets))
        nn.utils.clip_grad_norm_(trainable.values(), _MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        is_due = step.number % validate_every == 0 or step.number == total_steps
        if is_due and validation.sequences:
            _keep_if_best(
                run, step.number, predictor, validation.score(validation.embeddings()), best
            )

    predictor.load_state_dict(best.weights, strict=False)
    _finish(run, predictor, test, best)


class _Start(TypedDict):
    """What the probe leaves for the rest of the run, besides the head's weights."""

    centre: Tensor
    scale: Tensor
    trunk_lr_scale: float
    baselines: dict[str, dict[str, Scores]]  # by split, and then the probe's and a constant's


@dataclass
class _Best:
    """The best validation so far, with its weights: the saved model may postdate the checkpoint."""

    step: int = 0  # 0 is the probe
    scores: Scores = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    start: _Start | None = None  # also None in a run that began before there was a probe

    def is_beaten_by(self, scores: Scores) -> bool:
        """One score decides, but none may be worse than the probe's: ranks hide a large error."""
        if not self.scores:
            return True
        probe = self.start["baselines"]["validation"][_PROBE] if self.start else {}
        if _worse_in(scores, probe):
            return False
        [key] = scores.keys() & {"mcc", "spearman", "auprc"}
        return (scores[key], -scores["loss"]) > (self.scores[key], -self.scores["loss"])

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.scores, self.weights = state["step"], state["scores"], state["weights"]
        self.start = state.get("start")


def _worse_in(scores: Scores, others: Scores) -> list[str]:
    """The names of the scores, besides the loss, in which `others` are better."""
    return [
        name
        for name, other in others.items()
        if name != "loss" and (scores[name] > other if name == "rmse" else scores[name] < other)
    ]


def _refuse_overwriting_inputs(run: Run, config: EsmConfig) -> None:
    inputs = [Path(config.model.name, CONFIG_NAME), *config.data.train]
    for name in (CONFIG_NAME, _SPLITS_NAME, VOCABULARY_NAME, TOKENIZER_NAME):
        output = run.dir / name
        if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
            raise ConfigError(
                f"The run would write over {output}, which it reads. Set run.dir to another folder."
            )


def _make_predictor(run: Run, config: EsmConfig, task: Task) -> Predictor:
    data = config.data
    source, architecture = find_model(config.model.name)
    predictor_config = PredictorConfig(
        version=2 if task.per_residue or task.multi_label else 1,
        task=task,
        max_residues=data.max_residues,
        long=data.long,
        columns=data.named_columns(),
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


def _start_from_probe(
    run: Run, config: EsmConfig, predictor: Predictor, splits: Sequence[SplitData], best: _Best
) -> None:
    """Make the probe the best model so far, and set the head from which training starts."""
    training, validation, test = splits
    task = predictor.config.task
    rows = training.probe_rows(training.embeddings())
    held_out = {split: split.embeddings() for split in (validation, test) if split.sequences}
    choosing = validation.probe_rows(held_out[validation]) if validation.sequences else None
    # Every rank fits it, so that none waits past its timeout, and all take rank 0's.
    probe, *_ = run.gather([fit_probe(rows, choosing, task)])
    mean, deviation, weight, bias, penalty = probe
    run.print(
        f"Fitted a linear probe to {len(rows.targets):,} labels, with a penalty of {penalty:.3g}"
    )
    trunk_lr_scale = _trunk_lr_scale(rows.embeddings)
    are_variants = trunk_lr_scale < _VARIANTS_LR_SCALE
    has_new_head = choosing is not None and not are_variants and _suits_new_head(config, task, rows)
    if has_new_head:
        centre, scale, weight = torch.zeros_like(mean), torch.ones_like(mean), weight / deviation
        bias, trunk_lr_scale = bias - weight @ mean, 1.0
    else:
        # The head's input gets a length of about 1, so that one learning rate suits every table.
        length = math.sqrt(len(mean))
        centre, scale, weight = mean, 1 / (deviation * length), weight * length
    best.start = _Start(centre=centre, scale=scale, trunk_lr_scale=trunk_lr_scale, baselines={})
    _standardise(predictor, best.start)
    predictor.head.load_state_dict({"weight": weight, "bias": bias})
    constant = constant_output(rows.targets, task)
    for split, embeddings in held_out.items():
        scores = split.score(embeddings)
        best.start["baselines"][split.name] = {
            _PROBE: scores,
            _CONSTANT: split.score_outputs(constant),
        }
        if split is validation:
            _keep_if_best(run, 0, predictor, scores, best)
    if has_new_head:
        run.print("Fine-tuning starts a new head, and the probe is kept unless that does better.")
        for parameter in predictor.head.parameters():
            nn.init.zeros_(parameter)


def _suits_new_head(config: EsmConfig, task: Task, rows: Rows) -> bool:
    """Whether a head that starts from zero is expected to end better than the probe's would.

    Under a probe's large weights, the trunk's first steps raise the loss, and it learns less.
    That was measured for one class to a sequence, so other tasks start from the probe.
    """
    has_one_class = bool(task.classes) and not (task.multi_label or task.per_residue)
    is_large = len(rows.targets) >= _MIN_ROWS_FOR_NEW_HEAD
    return has_one_class and is_large and config.model.tune != "head"


def _trunk_lr_scale(embeddings: Tensor) -> float:
    """Below 1 where the rows differ little, as a protein's variants do.

    The head magnifies those differences, and with them any change of the trunk: at the full
    learning rate, the first steps would undo the probe.
    """
    variance, mean = torch.var_mean(embeddings, dim=0, correction=0)
    share = variance.sum() / (variance.sum() + mean.square().sum())
    return min(float(share) / _USUAL_VARIANCE_SHARE, 1.0)


def _standardise(predictor: Predictor, start: _Start) -> None:
    predictor.centre.copy_(start["centre"])
    predictor.scale.copy_(start["scale"])


def _keep_if_best(run: Run, step: int, predictor: Predictor, scores: Scores, best: _Best) -> None:
    run.log(**{f"val_{name}": value for name, value in scores.items()})
    is_best = best.is_beaten_by(scores)
    run.log(saved_step=step if is_best else best.step)
    listed = "  ".join(f"{name} {value:.4g}" for name, value in scores.items())
    name = f"Step {step:,}" if step else "The probe"
    run.print(f"{name}, validation: {listed}{'  (best so far)' * is_best}")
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
    is_probe, path = bool(best.scores) and best.step == 0, RunFolder(run.dir).weights
    if is_probe:
        run.print(f"Saved the linear probe as {path}, since no step validated better")
    else:
        run.print(f"Saved the model of step {best.step or run.step:,} as {path}")
    baselines = best.start["baselines"] if best.start else {}
    results = {"validation": best.scores} if best.scores else {}
    if test.sequences:
        results["test"] = baselines["test"][_PROBE] if is_probe else test.score(test.embeddings())
        run.log(**{f"test_{name}": value for name, value in results["test"].items()})
    rows = []
    for split, scores in results.items():
        rows += [(split, scores), *((f"  {k}", v) for k, v in baselines.get(split, {}).items())]
    if rows and run.rank == 0:
        header = ["", *rows[0][1]]
        cells = [[name, *(f"{x:.4g}" for x in scores.values())] for name, scores in rows]
        print(format_table([header, *cells], right=range(1, len(header))))
    for split, others in baselines.items():
        if worse := _worse_in(results[split], others[_CONSTANT]):
            run.print(
                f"Warning: on the {split} rows, a constant has a better {' and '.join(worse)} than "
                "the model. They may be unlike the training rows, or there may be too few of those."
            )

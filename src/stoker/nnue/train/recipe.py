"""`recipe: nnue`: train a chess network, summarise it, and export it for an engine."""

import copy
from contextlib import closing, suppress

import torch

from stoker.errors import ConfigError, DataError, WeightsError
from stoker.messages import warn
from stoker.nnue.data.batch import PackedBatch, SparseBatch, batch_from, tensors_of
from stoker.nnue.data.files import shown_path
from stoker.nnue.data.loader import BatchLoader
from stoker.nnue.export.exporter import export, round_output_weights
from stoker.nnue.model.network import Network
from stoker.nnue.train.clipping import find_clipped_weights, find_unsafe_clip, weight_limits
from stoker.nnue.train.config import NnueConfig, NnueLoss
from stoker.nnue.train.gpu_step import GpuObjective, takes_gpu_step
from stoker.nnue.train.int16 import Int16Objective, int16_factor
from stoker.nnue.train.load import load_network, make_network, save_network
from stoker.nnue.train.objective import FloatObjective, Objective
from stoker.nnue.train.run_data import make_catalog
from stoker.nnue.train.shadow_weights import Lookahead, WeightAverage
from stoker.nnue.train.stages import Schedule, StagedLoader, refuse_changes_to_past_steps
from stoker.nnue.train.summary import (
    advise,
    fit_material,
    format_evaluations,
    format_losses,
    format_totals,
    material_loss,
    read_validation_curve,
)
from stoker.nnue.train.validation import (
    find_leaked_file,
    join,
    mean_loss,
    read_validation,
    steps_between_validations,
)
from stoker.run.folder import RunFolder
from stoker.run.recipe.optimizer import make_optimizer
from stoker.run.run import Run
from stoker.terminal import printable

_SUMMARY_POSITIONS = 1 << 16  # over which the summary's training loss is taken
MAX_SUMMARY_BATCHES = 256


def train(run: Run, config: NnueConfig) -> None:
    data, loss = config.data, config.loss
    network = _starting_network(run, config)
    catalog = make_catalog(run, config)
    validation = read_validation(config, catalog)  # first, to sample files as they are measured
    schedule = Schedule(run, config, catalog, packed=takes_gpu_step(config, run.device))
    with closing(schedule.loader) as loader:
        refuse_changes_to_past_steps(run, config, schedule)
        if (first := config.train.average_from or 0) > schedule.total_steps:
            raise ConfigError(
                f"train.average_from is {first:,}, but the run has {schedule.total_steps:,} steps. "
                "Give a step within the run."
            )
        if leaked := find_leaked_file(config, catalog):
            _warn(run, f"{leaked} is in data.train too, so the validation loss will look too good.")
        _training_loop(run, config, network, schedule, validation)
        network.eval()  # a custom head may have dropout or batch norm
        if run.rank == 0:
            save_network(network, run.dir, run.step)
        if data.holdout and not validation:
            _warn(run, f"Too few games to hold out {data.holdout:g} of them (data.validation).")
        if loader.bad_records:
            run.print(f"Damaged records skipped: {loader.bad_records:,}")
        losses = _final_losses(run, network, _draw_sample(run, loader), validation, loss)
    network.int16_factor = None  # the export is compared with the weights before any rounding
    if run.rank == 0:
        _summarise_and_export(run, config, network.cpu(), losses)


def _training_loop(
    run: Run,
    config: NnueConfig,
    network: Network,
    schedule: Schedule,
    validation: SparseBatch | None,
) -> None:
    _choose_arithmetic(run, config, network)
    objective = _make_objective(run, config, network, packed=schedule.is_packed)
    wrapped = run.wrap(objective)
    optimizer = _make_optimizer(network, config)
    lookahead = Lookahead(network) if config.optim.name == "ranger" else None
    average_from = config.train.average_from
    average = WeightAverage(network, run, average_from) if average_from else None
    copies = {"slow_weights": lookahead, "average": average}
    run.track(model=network, optimizer=optimizer, **{n: each for n, each in copies.items() if each})
    total_steps, last_start = schedule.total_steps, schedule.starts[-1]
    validate_every = steps_between_validations(config, total_steps, len(validation or ()))
    unrounded_steps = last_start + schedule.stages[-1].unrounded_steps(total_steps - last_start)
    limits = weight_limits(network, config)

    for step in run.steps(schedule.loader, steps=total_steps, unit="positions"):
        optimizer.param_groups[0]["lr"] = schedule.learning_rate(run.step)
        for batch in step:
            loss, count = wrapped(batch), batch.size
            if objective.keeps_gradients:
                run._loop.count_loss(loss, count, objective.positions_on_all_ranks(count))
            else:
                run.backward(loss, count=count)
        unclipped = objective.step(optimizer, limits)
        if lookahead:
            lookahead.after_step(step.number)
        if step.number > unrounded_steps:
            round_output_weights(network, config.constants)
            unclipped |= {name: limits[name] for name in limits if name == "layers.0.weight"}
        if unclipped:
            network.clip_weights(unclipped)
        if average:
            average.after_step(step.number)
        if validation and step.number % validate_every == 0:
            run.log(val_loss=mean_loss(run, network.eval(), validation, config.loss))
            network.train()
        if config.export.every and step.number % config.export.every == 0 and run.rank == 0:
            _export_on_the_way(run, config, network, step.number)
    if average:
        average.copy_to_network()


def _make_objective(run: Run, config: NnueConfig, network: Network, *, packed: bool) -> Objective:
    if packed:
        return GpuObjective(network, config, run.world_size)
    if network.int16_factor:
        return Int16Objective(network, config.loss, across_ranks=run.world_size > 1)
    return FloatObjective(network, config.loss)


def _choose_arithmetic(run: Run, config: NnueConfig, network: Network) -> None:
    """A run that began in int16 tracks an empty marker. One without it carries on in float32."""
    was_float = run.step > 0 and not run._checkpointer.holds("int16")
    network.int16_factor = int16_factor(config, run.device, was_float=was_float)
    if not was_float and (run.step or network.int16_factor):
        run.track(int16={})


def _make_optimizer(network: Network, config: NnueConfig) -> torch.optim.Optimizer:
    optim = config.optim
    if optim.name != "ranger":
        return make_optimizer(network.parameters(), optim)
    settings = optim.lr, optim.betas, optim.eps, optim.weight_decay
    return torch.optim.RAdam(network.parameters(), *settings, decoupled_weight_decay=True)


def _export_on_the_way(run: Run, config: NnueConfig, network: Network, step: int) -> None:
    path, settings = RunFolder(run.dir).nets / f"step-{step:08}.bin", config.export
    path.parent.mkdir(exist_ok=True)
    on_cpu = network if run.device.type == "cpu" else copy.deepcopy(network).cpu()
    try:
        export(
            on_cpu, config.constants, settings.layout, path, allow_overflow=settings.allow_overflow
        )
    except WeightsError as error:
        warn(f"No net was exported at step {step:,}. {error}")


def _starting_network(run: Run, config: NnueConfig) -> Network:
    """Before hours are spent, refuses a layout that doesn't fit, and warns of a wrong clip."""
    if unsafe := find_unsafe_clip(config):
        _warn(run, unsafe)
    if run.step or not config.model.init:
        return make_network(config)
    network = load_network(config.model.init, config)
    if clipped := find_clipped_weights(network, config):
        _warn(run, clipped)
    return network


def _warn(run: Run, message: str) -> None:
    if run.rank == 0:
        warn(message)


def _draw_sample(run: Run, loader: BatchLoader | StagedLoader) -> SparseBatch:
    """The next training positions, gathered so that every rank has them all."""
    batches: list[SparseBatch] = []
    positions = 0
    while positions < _SUMMARY_POSITIONS and len(batches) < MAX_SUMMARY_BATCHES:
        _, own = loader.next_batch("cpu")
        own = own.expanded() if isinstance(own, PackedBatch) else own
        batches.append(batch_from(*run.gather(tuple(tensors_of(own)))))
        positions += batches[-1].size
    return join(batches)


def _final_losses(
    run: Run, network: Network, sample: SparseBatch, validation: SparseBatch | None, loss: NnueLoss
) -> dict[str, tuple[float, float]]:
    values = fit_material(sample, loss.power, loss.win_rate)
    losses = {
        part: (
            mean_loss(run, network, positions, loss),
            material_loss(values, positions, loss.power, loss.win_rate),
        )
        for part, positions in {"training": sample, "validation": validation}.items()
        if positions
    }
    if validation:
        run.log(val_loss=losses["validation"][0], material_val_loss=losses["validation"][1])
    return losses


def _summarise_and_export(
    run: Run, config: NnueConfig, network: Network, losses: dict[str, tuple[float, float]]
) -> None:
    positions, seconds = (float(run.metrics.get(name) or 0) for name in ("samples", "seconds"))
    parts = [format_totals(network.architecture, positions, seconds), format_losses(losses)]
    curve = read_validation_curve(RunFolder(run.dir).metrics) if "validation" in losses else {}
    if advice := advise(losses, curve, is_fine_tune=bool(config.model.init)):
        parts[-1] += f"\n{advice}"
    with suppress(DataError):  # a custom head may read scores, which these positions lack
        parts.append(format_evaluations(network, config.loss.scale))
    print(*parts, sep="\n\n", end="\n\n", flush=True)
    folder = shown_path(run.dir)
    if config.model.custom_head:
        print(
            printable(
                f"No layout holds a custom head. The weights are in {RunFolder(folder).weights}."
            )
        )
        return
    try:
        report = export(
            network,
            config.constants,
            config.export.layout,
            RunFolder(folder).net,
            allow_overflow=config.export.allow_overflow,
        )
    except WeightsError as error:
        raise WeightsError(
            f"{error}\nThe float weights are saved in {folder}, for `stoker nnue export`."
        ) from error
    print(printable(report))

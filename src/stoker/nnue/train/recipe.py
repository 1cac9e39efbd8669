"""`recipe: nnue`: train a chess network, summarise it, and export it for an engine."""

from torch import Tensor, nn

from stoker.errors import WeightsError
from stoker.messages import warn
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.data.files import shown_path
from stoker.nnue.data.loader import BatchLoader
from stoker.nnue.export.exporter import export, round_output_weights
from stoker.nnue.model.network import Network
from stoker.nnue.train.clipping import find_clipped_weights, find_unsafe_clip, weight_limits
from stoker.nnue.train.config import NnueConfig, NnueLoss
from stoker.nnue.train.load import load_network, make_network, save_network
from stoker.nnue.train.summary import (
    fit_material,
    format_evaluations,
    format_losses,
    format_totals,
    material_loss,
)
from stoker.nnue.train.validation import (
    find_leaked_file,
    join,
    mean_loss,
    read_validation,
    steps_between_validations,
)
from stoker.run.folder import RunFolder
from stoker.run.optimizer import learning_rate, make_optimizer
from stoker.run.run import Run
from stoker.terminal import printable

_SUMMARY_POSITIONS = 1 << 16  # over which the summary's training loss is taken
MAX_SUMMARY_BATCHES = 256


def train(run: Run, config: NnueConfig) -> None:
    data, loss = config.data, config.loss
    network = _starting_network(run, config)
    with BatchLoader(
        data.train,
        data.batch_size,
        wdl=lambda step: loss.wdl_at(step, total_steps),  # set below, before any batch is drawn
        seed=config.seed,
        rank=run.rank,
        world_size=run.world_size,
        holdout=data.holdout,
        device=run.device,
        **data.loader_options(),
        **loss.target_options(),
    ) as loader:
        total_steps = config.train.steps or loader.count_batches() * (config.train.epochs or 1)
        validation = read_validation(config)
        if leaked := find_leaked_file(config):
            _warn(run, f"{leaked} is in data.train too, so the validation loss will look too good.")
        _training_loop(run, config, network, loader, validation, total_steps)
        if run.rank == 0:
            save_network(network, run.dir, run.step)
        if data.holdout and not validation:
            _warn(run, f"Too few games to hold out {data.holdout:g} of them (data.validation).")
        if loader.bad_records:
            run.print(f"Damaged records skipped: {loader.bad_records:,}")
        losses = _final_losses(run, network, _draw_sample(run, loader), validation, loss)
    if run.rank == 0:
        _summarise_and_export(run, config, network.cpu(), losses)


class _Objective(nn.Module):
    """DistributedDataParallel follows only `forward`, and the fused path is `loss`."""

    def __init__(self, network: Network, loss: NnueLoss) -> None:
        super().__init__()
        self.network, self.settings = network, loss

    def forward(self, batch: SparseBatch) -> Tensor:
        loss = self.settings
        return self.network.loss(batch, loss.power, l1=loss.l1, win_rate=loss.win_rate)


def _training_loop(
    run: Run,
    config: NnueConfig,
    network: Network,
    loader: BatchLoader,
    validation: SparseBatch | None,
    total_steps: int,
) -> None:
    objective = run.wrap(_Objective(network, config.loss))
    optimizer = make_optimizer(network.parameters(), config.optim)
    run.track(model=network, optimizer=optimizer)
    validate_every = steps_between_validations(config, total_steps, len(validation or ()))
    unrounded_steps = config.unrounded_steps(total_steps)
    limits = weight_limits(network, config)

    for step in run.steps(loader, steps=total_steps, unit="positions"):
        optimizer.param_groups[0]["lr"] = learning_rate(config.optim, run.step, total_steps)
        for batch in step:
            run.backward(objective(batch), count=batch.size)
        optimizer.step()
        optimizer.zero_grad()
        if step.number > unrounded_steps:
            round_output_weights(network, config.constants)
        network.clip_weights(limits)
        if validation and step.number % validate_every == 0:
            run.log(val_loss=mean_loss(run, network, validation, config.loss))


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


def _draw_sample(run: Run, loader: BatchLoader) -> SparseBatch:
    """The next training positions, gathered so that every rank has them all."""
    batches: list[SparseBatch] = []
    while sum(map(len, batches)) < _SUMMARY_POSITIONS and len(batches) < MAX_SUMMARY_BATCHES:
        _, own = loader.next_batch("cpu")
        batches.append(SparseBatch(*run.gather((own.stm, own.nstm, own.target))))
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
    print(
        format_totals(network.architecture, positions, seconds),
        format_losses(losses),
        format_evaluations(network, config.loss.scale),
        sep="\n\n",
        end="\n\n",
        flush=True,
    )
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

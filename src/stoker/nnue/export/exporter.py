"""From a float network to the file that an engine loads."""

from pathlib import Path

import torch

from stoker.errors import WeightsError
from stoker.messages import warn
from stoker.nnue.data.batch import SparseBatch
from stoker.nnue.data.loader import BatchLoader
from stoker.nnue.export.choice import Constants, LayoutChoice
from stoker.nnue.export.file import write_net
from stoker.nnue.export.net import QuantisedNet, quantise
from stoker.nnue.export.overflow import find_overflow
from stoker.nnue.model.network import Network
from stoker.terminal import format_bytes

# The bundled games, so that the rounding error needs no data and can be compared between nets.
_GAMES = Path(__file__).parents[1] / "configs" / "demo.vf"
_POSITIONS_TO_COMPARE = 1000
_SAFE_IN_GAMES = 1 << 13  # of an accumulator in those positions: a quarter of its range


def export(
    network: Network,
    constants: Constants,
    layout: LayoutChoice,
    path: Path,
    *,
    allow_overflow: bool,
) -> str:
    """Write a network on the CPU as a quantised net with its JSON file. Returns a report."""
    arrays = {name: tensor.numpy() for name, tensor in engine_weights(network).items()}
    net = quantise(arrays, network.architecture, constants, layout)
    with BatchLoader(_GAMES, _POSITIONS_TO_COMPARE) as loader:
        _, positions = loader.next_batch()
    _check_overflow(net, positions, allow_overflow)
    errors = _rounding_errors(network, net, positions)
    write_net(net, path)
    written = f"Wrote {path} ({format_bytes(path.stat().st_size)})."
    if not any(tensor.is_integer for tensor in net.layout.saved.values()):
        return written
    return (
        f"{written}\n"
        f"Rounding to integers moved {len(errors):,} evaluations by {errors.mean():.1f} cp on "
        f"average, and {errors.max():.0f} at most."
    )


def _check_overflow(net: QuantisedNet, positions: SparseBatch, allow_overflow: bool) -> None:
    """The largest rows of threats and pawn pairs alone nearly fill 16 bits in a well-trained net.

    No position has them all. So where they decide the bound, real positions are checked instead.
    """
    if (overflow := find_overflow(net)) is None:
        return
    if not (without_byte_rows := find_overflow(net, count_byte_rows=False)):
        sums = map(net.evaluator().accumulators, positions.stm.numpy(), positions.nstm.numpy())
        if (largest := max(abs(each).max() for each in sums)) <= _SAFE_IN_GAMES:
            warn(
                f"{overflow} That needs the largest rows of every feature set at once. In "
                f"{positions.size:,} positions of games, no accumulator passes {largest:,}."
            )
            return
    overflow = without_byte_rows or overflow
    if not allow_overflow:
        raise WeightsError(
            f"{overflow} Export with smaller constants, or train with a lower model.clip. "
            "For an engine with wider integers, export with --allow-overflow."
        )
    warn(overflow)


@torch.no_grad()
def round_output_weights(network: Network, constants: Constants) -> None:
    """Round the output layer's weights to values that an export stores exactly.

    Their steps of 1/QB are coarse, and activations are never negative, so rounding them shifts all
    evaluations one way. Further training steps correct that shift.
    """
    network.get_parameter("layers.0.weight").mul_(constants.qb).round_().div_(constants.qb)


def engine_weights(network: Network) -> dict[str, torch.Tensor]:
    """The network's weights with the factoriser folded in."""
    weights = network.state_dict() | {"input.weight": network.input_weight().detach()}
    weights.pop("factoriser", None)
    return weights


@torch.no_grad()
def _rounding_errors(network: Network, net: QuantisedNet, batch: SparseBatch) -> torch.Tensor:
    """How far the integer evaluation of each position is from the float one, in centipawns."""
    integers = list(map(net.evaluator(), batch.stm.numpy(), batch.nstm.numpy()))
    errors: torch.Tensor = torch.tensor(integers) - net.scale * network(batch)
    return errors.abs()

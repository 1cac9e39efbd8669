"""`stoker verify` on a script that always calls `fully_shard`, and so needs a launcher."""

import pytest
from click.testing import CliRunner

from stoker.cli import main
from tests.run.distributed.sharded import needs_fsdp
from tests.run.verify.scripts import write_script

pytestmark = pytest.mark.slow

SHARDED = {
    "top": "from torch.distributed.fsdp import fully_shard",
    "wrap": "run.wrap(fully_shard(network))",
    "steps": "run.steps(batches, steps=6, batches_per_step=3)",
}


def verify(script):
    result = CliRunner().invoke(main, ["verify", script], catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


@needs_fsdp
def test_a_sharded_run_passes(project):
    code, output = verify(write_script(**SHARDED))
    assert code == 0, output
    assert "2 processes, resumed" in output
    assert "DTensor" not in output
    assert "run.track was not given" not in output


def test_one_shard_that_a_resume_changes_is_found(project):
    change = "if run.step and run.rank == 1: network[0].bias.detach().to_local().add_(1)"
    code, output = verify(
        write_script(**SHARDED, begin=f"if not data.reads:\n    data.reads = 1\n    {change}")
    )
    assert code == 1, output
    assert "2 processes, resumed" in output.partition("DIFFERS")[0]

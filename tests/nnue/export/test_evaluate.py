import shutil
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest

from stoker.nnue.export.choice import Constants
from stoker.nnue.export.file import write_net
from stoker.nnue.model.features import features_of
from tests.nnue.export.nets import ARCHITECTURES, random_fens, random_net

EXAMPLE = Path(__file__).parents[3] / "examples" / "evaluate_net.c"


def compile_example(net, program):
    architecture = net.architecture
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    constants = {
        "HIDDEN": architecture.hidden,
        "ACTIVATION": architecture.activation.upper(),
        "MIRROR": int(architecture.mirror),
        "KING_BUCKETS": architecture.input_buckets,
        "KING_TABLE": ",".join(map(str, architecture.king_buckets or [0])),
        "OUTPUT_BUCKETS": architecture.output_buckets,
        "PAIRWISE": int(architecture.pairwise),
        "WIDTHS": ",".join(map(str, architecture.widths[1:])),
        **{name.upper(): value for name, value in asdict(net.constants).items()},
    }
    flags = ["-std=c11", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
    flags += [f"-D{name}={value}" for name, value in constants.items()]
    subprocess.run([compiler, *flags, EXAMPLE, "-o", program], check=True)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_c_example_gives_the_same_integers(name, tmp_path):
    net = random_net(ARCHITECTURES[name], Constants(qa=181, qb=80, qc=512, scale=266))
    write_net(net, tmp_path / "net.bin")
    compile_example(net, tmp_path / "engine")
    printed = subprocess.check_output(
        [tmp_path / "engine", tmp_path / "net.bin"], input="\n".join(random_fens()), text=True
    )
    expected = [net.evaluator()(*features_of(fen)) for fen in random_fens()]
    assert list(map(int, printed.split())) == expected
    assert len(set(expected)) > 30
    for side in ("  b", " B", " "):  # none of these is White
        fen = f"4k3/8/8/8/8/8/8/3QK3{side}".encode()
        assert subprocess.run([tmp_path / "engine", tmp_path / "net.bin"], input=fen).returncode

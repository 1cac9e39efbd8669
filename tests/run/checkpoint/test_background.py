"""Writing in the background. A gate holds the writer, so that nothing here depends on timing."""

import errno
import os
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file

import stoker
from stoker.errors import SetupError
from stoker.run.checkpoint import staging, store
from stoker.run.checkpoint.format import Snapshot
from stoker.run.checkpoint.writer import TensorWriter
from stoker.writing import atomic_path
from tests.run import toy
from tests.run.processes import needs_fork, run_ranks, started
from tests.run.scripts import opened

SIZE = 20_000


@pytest.fixture
def gate(monkeypatch):
    """A background write goes on only once this is set."""
    event, finish = threading.Event(), TensorWriter.finish

    def held(writer):
        assert threading.current_thread() is threading.main_thread() or event.wait(120)
        finish(writer)

    monkeypatch.setattr(TensorWriter, "finish", held)
    yield event
    event.set()


def saved(folder, step):
    return load_file(folder / f"checkpoints/step-{step:08}/tensors.safetensors")


def visible(folder):
    return [name for name in toy.checkpoints(folder) if not name.startswith(".")]


def count_steps(run, steps, after=lambda number: None):
    """Adds one to tensors of several types in each step."""
    kinds = {"wide": torch.float64, "narrow": torch.uint8, "half": torch.bfloat16}
    held = {name: torch.zeros(SIZE + 1, dtype=kind) for name, kind in kinds.items()}
    held["turned"] = torch.zeros(3, SIZE).T
    run.track(**held, empty=torch.zeros(0, 2), scalar=torch.tensor(True))
    for step in run.steps(run.shard(range(99)), steps=steps):
        list(step)
        for each in held.values():
            each += 1
        after(step.number)
    return held


def fail_in_the_background(patch):
    sync = os.fsync

    def no_space(descriptor):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    patch.setattr(os, "fsync", no_space)


@pytest.mark.parametrize("spare", [10**9, 8 * SIZE, 0], ids=["all copied", "some", "none"])
def test_the_loop_goes_on_and_the_checkpoint_holds_its_own_step(tmp_path, gate, monkeypatch, spare):
    def after(number):
        if number == 5:
            assert visible(tmp_path) == []
            gate.set()

    monkeypatch.setattr("stoker.run.checkpoint.store.spare_memory", lambda: spare)
    with opened(tmp_path, checkpoint_every=3) as run:
        count_steps(run, 7, after)
        assert toy.checkpoints(tmp_path) == [f"step-0000000{step}" for step in (3, 6, 7)]
    for step in (3, 6, 7):
        found = {name: each.unique().tolist() for name, each in saved(tmp_path, step).items()}
        assert (found.pop("empty"), found.pop("scalar")) == ([], [True])
        assert list(found.values()) == [[step]] * 4


def test_an_older_checkpoint_stays_until_the_new_one_is_durable(tmp_path, gate):
    with opened(tmp_path, keep=1) as run:
        run.track(weights=(weights := torch.zeros(SIZE)))
        assert run.save().name == "step-00000000"
        weights += 1
        assert run.save("best", wait=False) is None
        weights += 1
        assert visible(tmp_path) == ["step-00000000"]
        gate.set()
    assert toy.checkpoints(tmp_path) == ["best", "step-00000000-2"]
    assert load_file(tmp_path / "checkpoints/best/tensors.safetensors")["weights"].max() == 1


@pytest.mark.parametrize("end", ["next save", "end of loop", "break", "exit", "other error"])
def test_a_failed_write_is_raised_however_the_script_goes_on(
    tmp_path, monkeypatch, capsys, gate, end
):
    def script(run):
        run.track(weights=torch.zeros(SIZE))
        run.save()
        fail_in_the_background(monkeypatch)
        for step in run.steps(run.shard(range(9)), steps=3 if end == "end of loop" else 9):
            list(step)
            if step.number == 3:
                gate.set()
                if end == "break":
                    break
                if end in ("exit", "other error"):
                    raise SystemExit(0) if end == "exit" else KeyError(end)

    with (
        pytest.raises(KeyError if end == "other error" else SetupError),
        opened(tmp_path, checkpoint_every=2, keep=1) as run,
    ):
        script(run)
    for text in (capsys.readouterr().err, (tmp_path / "log.txt").read_text()):
        assert "step-00000002: No space left" in text
    assert toy.checkpoints(tmp_path) == ["step-00000000"]


def fail_on_rank_one(folder):
    with (
        pytest.raises(SetupError, match="step-00000000 on rank 1: No space"),
        pytest.MonkeyPatch.context() as patch,
        opened(folder) as run,
    ):
        run.track(own=torch.full([SIZE], run.rank))
        if run.rank:
            fail_in_the_background(patch)
        run.save(wait=False)


@needs_fork
def test_a_write_that_fails_on_one_rank_counts_on_none(tmp_path):
    run_ranks(fail_on_rank_one, tmp_path, world_size=2).check()
    assert toy.checkpoints(tmp_path) == []


def killed_at(folder, call):
    """Dies before that call, among those by which a save changes the folder."""
    calls = iter(range(1, 1000))

    def fatal(function):
        def counted(*arguments, **options):
            if next(calls) == call:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return counted

    with opened(folder, keep=1) as run:
        run.track(base=torch.ones(300_000), score=(score := torch.zeros(1)))
        run.save("best")
        score += 1
        for name in ("link", "rename", "replace", "rmdir"):
            setattr(os, name, fatal(getattr(os, name)))
        run.save("best", wait=False)


@needs_fork
def test_a_kill_at_any_point_leaves_the_old_checkpoint_or_the_new_with_its_name(tmp_path):
    scores = []
    for call in range(1, 99):
        (code,) = run_ranks(killed_at, folder := tmp_path / str(call), call).codes
        with opened(folder) as run:
            run.track(base=(base := torch.zeros(300_000)), score=(score := torch.zeros(1)))
        best = stoker.VarBuilder.open(folder / "checkpoints/best")
        assert (base.min(), best.get("base").min(), best.get("score")) == (1, 1, score)
        assert visible(folder) == toy.checkpoints(folder)
        scores.append(score.item())
        if code != -signal.SIGKILL:
            break
    assert (code, scores) == (0, sorted(scores))
    assert min(scores.count(0), scores.count(1)) > 2


@pytest.mark.parametrize(
    ("cgroup", "files", "spare"),
    [
        ("0::/", {}, 900),
        ("0::/job/task", {"job/memory.max": 512_000, "job/task/memory.max": "max"}, 370),
        ("4:memory:/job\n3:cpu:/", {"memory/job/memory.limit_in_bytes": 512_000}, 340),
    ],
)
def test_spare_memory_leaves_room_for_the_peak_within_any_limit(
    tmp_path, monkeypatch, cgroup, files, spare
):
    usage = "anon 20480\nanon_thp 7\nfile 99999\nshmem 10240\ntotal_rss 40960\ntotal_shmem 20480\n"
    files = files | {name.rpartition("/")[0] + "/memory.stat": usage for name in files}
    files |= {"meminfo": "MemFree: 1 kB\nMemAvailable:  1000 kB", "self/cgroup": cgroup}
    for name, text in (files | {"self/status": "VmHWM:\t 300 kB\nVmRSS:\t 200 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    for root in ("_PROC", "_CGROUPS"):
        monkeypatch.setattr(staging, root, tmp_path)
    assert staging.spare_memory() == 1024 * spare


def room_for_shards(folder):
    del os.environ["LOCAL_WORLD_SIZE"]  # which srun doesn't set
    store.spare_memory = lambda: 4000
    with opened(folder) as run:
        sharded = Snapshot({}, {}, pieces={"weight[0:1]": None})
        assert run._checkpointer._store._room_for_copies(sharded, all_bytes=1e9) == 1000


@needs_fork
def test_the_ranks_of_a_machine_share_its_spare_memory(tmp_path):
    run_ranks(room_for_shards, tmp_path, world_size=2).check()


def test_pruning_leaves_a_file_that_the_script_is_writing_meanwhile(tmp_path, gate):
    with opened(tmp_path, keep=1) as run:
        run.track(weights=torch.zeros(SIZE))
        run.save()
        run.save(wait=False)
        with atomic_path(tmp_path / "checkpoints/own.txt") as partial:  # as `save_weights` does
            partial.write_text("kept")
            gate.set()
            run.close()
    assert toy.checkpoints(tmp_path) == ["own.txt", "step-00000000-2"]


NEVER_CLOSED = """
import atexit, os, sys, threading, pytest, torch, stoker
from tests.run.checkpoint.test_background import SIZE, fail_in_the_background

atexit.register(print, "cleaned up")
run = stoker.Run(sys.argv[1], device="cpu")
run.track(weights=torch.zeros(SIZE))
fail_in_the_background(pytest.MonkeyPatch())
returned, sync = threading.Event(), os.fsync
is_main = lambda: threading.current_thread() is threading.main_thread()
os.fsync = lambda descriptor: (is_main() or returned.wait()) and sync(descriptor)
run.save(wait=False)
returned.set()
if sys.argv[2] == "handled":
    pytest.raises(stoker.StokerError, run.save)
"""


@pytest.mark.parametrize(
    ("error", "status"), [("unseen", 120), pytest.param("handled", 0, marks=pytest.mark.slow)]
)
def test_a_run_that_is_never_closed_fails_with_its_last_write(tmp_path, error, status):
    with started("-c", NEVER_CLOSED, tmp_path, error) as process:
        output, _ = process.communicate()
    assert process.returncode == status, output
    assert "No space left" in output
    assert "cleaned up" in output

"""Scripts with one planted fault each are found out, and sound ones pass."""

import shutil
from importlib.resources import files

import pytest

from tests.esm.tiny import save_tiny_model, write_labelled_table
from tests.run.processes import ROOT
from tests.run.verify.scripts import write_script

EMA = "ema = copy.deepcopy(network).eval().requires_grad_(False)"
UPDATE_EMA = "for e, p in zip(ema.parameters(), network.parameters()): e.lerp_(p.detach(), 0.1)"
SCHEDULER = "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)"
FORGETFUL = """\
class Warmup:
    count = 0
    def state_dict(self): return dict(count=self.count)
    def load_state_dict(self, state): pass
"""
RESUME = "at step 4, after a resume from step 3"

FAULTS = {
    "counter in the loss": (
        {"setup": "n = 0", "begin": "n += 1", "batch": "loss = loss * min(1, n / 9)"},
        [RESUME, "The loss is", "not tracked: a counter"],
    ),
    "counter in the learning rate": (
        {"setup": "n = 0", "begin": "n += 1; optimizer.param_groups[0]['lr'] = n / 100"},
        [RESUME, "optimizer/param_groups/0/lr is 0.01, instead of 0.04"],
    ),
    "scheduler": (
        {"setup": SCHEDULER, "end": "scheduler.step()"},
        [RESUME, "optimizer/param_groups/0/lr", "The scheduler"],
    ),
    "EMA as a teacher": (
        {"setup": EMA, "batch": "loss = loss + (ema(x) - y).square().mean()", "end": UPDATE_EMA},
        [RESUME, "The loss is", "an EMA"],
    ),
    "EMA that is only logged": (
        {"setup": EMA, "end": f"{UPDATE_EMA}\nrun.log(ema_loss=(ema(x) - y).square().mean())"},
        ["at step 4", "The logged value ema_loss"],
    ),
    "EMA that is only saved": (
        {"setup": EMA, "end": UPDATE_EMA, "after": "torch.save(ema.state_dict(), 'ema.pt')"},
        ["The file ema.pt differs", "an EMA"],
    ),
    "EMA that is saved in another format": (
        {"setup": EMA, "end": UPDATE_EMA, "after": "ema[0].bias.numpy().dump('ema.pkl')"},
        ["The file ema.pkl differs"],
    ),
    "counter that is only saved": (
        {"setup": "n = 0", "end": "n += 1", "after": "torch.save(dict(n=n), 'last.pth.tar')"},
        ["The file last.pth.tar (besides its tensors) differs"],
    ),
    "best score that only names files": (
        {"setup": "best = 0", "end": "if not best: best = 1; np.save(f'best-{step.number}', 0)"},
        ["The file best-4.npy is not written by the unbroken run"],
    ),
    "scheduler whose first change is far off": (
        {"setup": SCHEDULER.replace("2,", "1000,"), "end": "scheduler.step()"},
        ["tracked state INCOMPLETE", "not given the scheduler"],
    ),
    "generator": (
        {"setup": "g = np.random.default_rng(1)", "batch": "loss = loss * g.uniform(1, 2)"},
        [RESUME, "The loss is", "a random generator"],
    ),
    "optimizer": ({"track": "model=model"}, [RESUME, "values in model/0.weight", "an optimizer"]),
    "model": ({"track": "optimizer=optimizer"}, [RESUME, "A model that is wrapped"]),
    "load_state_dict that loads nothing": (
        {"top": FORGETFUL, "setup": "run.track(warmup=(w := Warmup()))", "end": "w.count += 1"},
        [RESUME, "warmup/count is 1, instead of 4", "did not bring back warmup/count"],
    ),
    "mode set once": (
        {"end": "if step.number == 5: model.eval()"},
        ["at step 7, after a resume from step 6", "layers of model are in train mode"],
    ),
    "dataset that counts its reads": (
        {"sample": "Data.reads += 1; x = x + Data.reads / 100"},
        [RESUME, "Batch 1 of the step differs, in batch/x", "such as a counter"],
    ),
    "early stopping": (
        {"setup": "n = 0", "begin": "if (n := n + 1) > 10: break"},
        ["It took 11 or more steps, instead of 10", "early stopping"],
    ),
    "folder named for the time": (
        {"folder": "f'runs/{time.time_ns()}'"},
        ["It took step 1 instead", "another name at each start"],
    ),
    "batch from the clock": (
        {"sample": "x = x + time.time_ns() % 999983 / 1e6"},
        ["unbroken again DIFFERS at step 1", "in batch/x", "the clock"],
    ),
    "model made before the seed is set": (
        {"top": "torch.seed(); early = nn.Linear(4, 1)", "network": "early"},
        ["unbroken again DIFFERS at step 1", "model/weight and 1 more differed already"],
    ),
    "state that can't be loaded": (
        {"top": FORGETFUL.replace("pass", "state['n']"), "setup": "run.track(warmup=Warmup())"},
        ["FAILS after step 3", "doesn't fit what is tracked as warmup"],
    ),
}
FAULTS_ON_TWO = {
    "model not wrapped": ({"wrap": "network"}, ["at step 1", "ranks have different values"]),
    "batch size divided": ({"batch_size": "4 // run.world_size"}, ["not the one that one process"]),
    "learning rate multiplied": ({"lr": "0.01 * run.world_size"}, ["typically by 100%"]),
    "loss divided": ({"batch": "loss = loss / run.world_size"}, ["The mean loss is"]),
    "attribute that DDP hides": ({"end": "model[0]"}, ["FAILS before any step", "TypeError"]),
    "length divided": (
        {"steps": "run.steps(batches, steps=12 // run.world_size, batches_per_step=2)"},
        ["It took 6 steps, instead of 12"],
    ),
    "counter of rank 1": (
        {"setup": "n = 0", "batch": "n += run.rank; loss = loss + n * 1e-4"},
        ["resumed after step 7 DIFFERS at step 8 on rank 1"],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(verify, fault):
    parts, expected = FAULTS[fault]
    status, output = verify("--nproc", 1, write_script(**parts))
    assert status == 1, output
    assert [text for text in expected if text not in output] == [], output


@pytest.mark.parametrize(
    "fault",
    [pytest.param(f, marks=[pytest.mark.slow] * (i > 1)) for i, f in enumerate(FAULTS_ON_TWO)],
)
def test_a_fault_that_needs_two_processes_is_named(verify, fault):
    parts, expected = FAULTS_ON_TWO[fault]
    status, output = verify(write_script(**parts))
    assert status == 1, output
    assert "resumed after steps 3, 6, 7 the same, bit for bit" in output
    assert [text for text in expected if text not in output] == [], output


def test_the_same_parts_pass_once_they_are_tracked(verify):
    script = write_script(
        network="nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))",
        setup=f"{EMA}\n{SCHEDULER}\ng, own = np.random.default_rng(1), dict(n=0)\n"
        "run.track(ema=ema, scheduler=scheduler, g=g, own=own)",
        begin="own['n'] += 1; weight = g.uniform(1, 2) / own['n']",
        batch="loss = loss * weight",
        end=f"scheduler.step()\n{UPDATE_EMA}\nrun.log(n=own['n'])",
        after="if not run.rank: torch.save([ema.state_dict(), optimizer.state_dict()], 'a.pt')",
    )
    status, output = verify(script)
    assert status == 0, output
    assert "2 processes the same, up to rounding" in output
    assert "2 processes, resumed after step 7 the same, bit for bit" in output


def test_an_average_on_rank_0_and_an_optimizer_without_state_are_no_faults(verify):
    script = write_script(
        track="model=model",
        setup=f"{EMA}\nrun.track(ema=ema)\noptimizer = torch.optim.SGD(model.parameters(), 0.01)",
        end=f"if run.rank == 0:\n    {UPDATE_EMA}",
    )
    status, output = verify(script)
    assert status == 0, output
    assert "It resumes exactly, but see the warnings." in output


def test_times_are_left_out_and_listed(verify):
    script = write_script(
        setup="run.track(stats=(stats := dict(history=[])))",
        end="stats['history'].append(dict(at=time.time())); run.log(now=time.time())",
        after="Path('ended.txt').write_text(str(time.time()))",
    )
    status, output = verify("--nproc", 1, script)
    assert status == 0, output
    assert "as a time does: ended.txt, now, stats/history/*/at." in output


def test_a_step_that_grows_with_the_processes_is_compared_by_its_batches(verify):
    status, output = verify(write_script(steps="run.steps(batches, epochs=2)"))
    assert status == 0, output
    assert "2 processes the same batches" in output
    assert "2 processes, resumed after step 3 the same" in output


def test_an_endless_script_is_stopped_and_told_what_was_not_seen(verify):
    script = write_script(steps="run.steps(batches)", after="raise AssertionError")
    status, output = verify("--nproc", 1, "--steps", 5, script)
    assert status == 0, output
    assert "unbroken 5 steps unbroken again" in output
    assert "What happens after step 5" in output
    assert "An epoch's end" in output


def test_a_fault_in_a_second_run_is_found(verify, project):
    first = (project / write_script()).read_text()
    faulty = FAULTS["counter in the loss"][0]
    second = (project / write_script(folder="'runs/second'", **faulty)).read_text()
    (project / "train.py").write_text(first + second)
    status, output = verify("--nproc", 1, "train.py")
    assert status == 1
    assert "at step 6 of run 2, after a resume from step 5 of run 2" in output


def test_several_loops_are_stopped_between_them(verify):
    steps = "(step for _ in range(3) for step in run.steps(batches, steps=4))"
    status, output = verify("--nproc", 1, write_script(steps=steps))
    assert status == 0, output
    assert "resumed after steps 3, 4, 7 the same" in output


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"top": "sys.exit()"}, "ended without making a stoker.Run"),
        ({"steps": "run.steps(batches, steps=1)"}, "expected 2 or more steps"),
        ({"track": "", "batch": "continue"}, "nothing to compare"),
        ({"end": "1 / (step.number - 2)"}, "ZeroDivisionError"),
        ({"end": "os.kill(os.getpid(), 9)"}, "killed by signal 9"),
    ],
)
def test_a_script_that_cannot_be_compared_is_no_pass(verify, parts, message):
    status, output = verify(write_script(**parts))
    assert status == 1
    assert message in output
    assert "stoker-verify-" not in output


@pytest.mark.parametrize(
    "example", ["loop_recipe.yaml", pytest.param("loop_stoker.py", marks=pytest.mark.slow)]
)
def test_the_examples_pass(verify, project, example):
    shutil.copytree(ROOT / "examples", project, dirs_exist_ok=True)
    status, output = verify("--steps", 24, example)
    assert status == 0, output
    assert not (project / "runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    sorted(
        path.name.removesuffix(".yaml")
        for recipe in ("nnue", "esm")
        for path in (files("stoker") / recipe / "configs").iterdir()
        if path.name.endswith(".yaml")
    ),
)
def test_the_bundled_configs_pass(verify, project, name):
    overrides = []
    if name.startswith("esm"):
        table = write_labelled_table(project / "proteins.csv", 90)
        overrides = [f"data.train={table.name}", f"model.name={save_tiny_model(project / 'tiny')}"]
    steps = 4 if name == "nnue-stockfish15" else 24  # whose step takes seconds
    status, output = verify("--steps", steps, name, *overrides)
    assert status == 0, output
    assert "2 processes the same, up to rounding" in output

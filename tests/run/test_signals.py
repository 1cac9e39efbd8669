import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import stoker
from tests.run import toy
from tests.run.scripts import Crash, Script, assert_same_bits, train

NOTICES = [getattr(signal, f"SIG{name}", None) for name in ("HUP", "USR1", "USR2", "XCPU")]
SIGNALS = [signal.SIGINT, signal.SIGTERM, *filter(None, NOTICES)]


def signal_in(number, *signals):
    def after(script):
        for each in signals if script.run.step + 1 == number else ():
            signal.raise_signal(each)

    return after


@pytest.fixture(autouse=True)
def handlers_come_back():
    inherited = {each: signal.signal(each, signal.SIG_DFL) for each in filter(None, NOTICES)}
    before = [signal.getsignal(each) for each in SIGNALS]
    yield
    assert [signal.getsignal(each) for each in SIGNALS] == before
    for each, handler in inherited.items():  # the tests themselves may run under nohup
        signal.signal(each, handler)


@pytest.mark.parametrize("sent", SIGNALS)
def test_a_signal_saves_at_the_end_of_the_step_and_exits(tmp_path, sent):
    with pytest.raises(SystemExit) as stop:
        train(tmp_path / "stopped", signal_in(4, sent))
    assert stop.value.code == 128 + sent
    assert toy.checkpoints(tmp_path / "stopped")[-1] == "step-00000004"
    assert_same_bits(train(tmp_path / "stopped").model, train(tmp_path / "whole").model)


@pytest.mark.parametrize(
    ("sent", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_second_signal_exits_at_once(tmp_path, sent, ending):
    with pytest.raises(ending):
        train(tmp_path, signal_in(4, sent, sent))
    assert toy.checkpoints(tmp_path) == ["step-00000003"]


@pytest.mark.skipif(not all(NOTICES), reason="needs POSIX signals")
@pytest.mark.parametrize("names", ["HUP HUP", "TERM HUP", "USR1 TERM"])
def test_only_a_second_interrupt_gives_up_the_save(tmp_path, names):
    with pytest.raises(SystemExit):
        train(tmp_path, signal_in(4, *(signal.Signals[f"SIG{name}"] for name in names.split())))
    assert toy.checkpoints(tmp_path)[-1] == "step-00000004"


@pytest.mark.parametrize("sent", list(filter(None, NOTICES)))
@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["ignored", "handled"])
def test_a_signal_that_the_user_ignores_or_handles_stops_nothing(tmp_path, sent, handler):
    before = signal.signal(sent, handler)
    try:
        assert train(tmp_path, signal_in(2, sent), steps=3).run.step == 3
    finally:
        signal.signal(sent, before)


def test_torchruns_echo_of_a_signal_is_not_a_second_one(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.run.signals.under_torchrun", lambda: True)
    monkeypatch.setattr("stoker.run.signals._DUPLICATE_SECONDS", 1e6)
    with pytest.raises(SystemExit):
        train(tmp_path, signal_in(4, signal.SIGTERM, signal.SIGTERM))
    assert toy.checkpoints(tmp_path)[-1] == "step-00000004"


def test_a_signal_outlives_a_break(tmp_path):
    with pytest.raises(SystemExit), stoker.Run(tmp_path, device="cpu") as run:
        script = Script(run)
        for step in run.steps(script.batches):
            script.take(step)
            signal.raise_signal(signal.SIGTERM)
            break
        script.loop(steps=5)
    assert run.step == 2


def test_handlers_come_back_from_a_loop_that_a_variable_holds(tmp_path):
    with pytest.raises(Crash), stoker.Run(tmp_path, device="cpu") as run:
        loop = run.steps(run.shard([1]))
        next(loop)
        raise Crash
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_run_works_off_the_main_thread(tmp_path):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(train, tmp_path, steps=2).result().run.step == 2

"""`read_fen`, where it must differ from the decoder of text files, and buffers lent to C."""

import gc
import sys

import pytest

from stoker.errors import DataError
from stoker.nnue.data.decode import Decoder, empty_samples, find_boundary, read_fen
from stoker.nnue.data.formats import TEXT, Dialect
from stoker.nnue.data.permutation import draw_samples
from stoker.nnue.data.settings import ReadingSettings

BOARD = "4k3/8/8/8/8/8/8/4K3"


def test_pawns_may_stand_on_the_first_and_last_ranks():
    [sample] = read_fen("P3k3/8/8/8/8/8/8/4K2p w")
    assert sample["occupied"] == sum(1 << square for square in (4, 7, 56, 60))


@pytest.mark.parametrize("shape", ["{},b,35", "'{} B'", "{}\xa0b", "{}|b|é", "\t{} ; b x y z\n"])
def test_any_separator_will_do_and_later_fields_are_ignored(shape):
    assert read_fen(shape.format(BOARD)).tobytes() == read_fen(f"{BOARD} b").tobytes()


@pytest.mark.parametrize("side", ["w-", "white", "w\0", "\udcff"])
def test_the_side_to_move_is_a_whole_field(side):
    with pytest.raises(DataError, match="without w or b"):
        read_fen(f"{BOARD} {side}")


def test_an_error_in_a_reference_cycle_can_be_collected():
    """CPython can crash when it collects a memoryview that cffi still borrows."""
    try:
        read_fen("hello")
    except DataError as error:
        error.cycle = error
    gc.collect()


def decode_into():
    decoder = Decoder(ReadingSettings(), "ChessSample")
    decoder.decode_into(empty_samples(4), Dialect(TEXT), memoryview(b"line"), 0)


CALLS_TO_C = {
    "find_boundary": lambda: find_boundary(TEXT, memoryview(b"one\ntwo")),
    "draw_samples": lambda: draw_samples(empty_samples(4), 0, 0, empty_samples(4)),
    "decode_into": decode_into,
}


@pytest.mark.parametrize("name", CALLS_TO_C)
def test_ctrl_c_after_a_call_to_c_can_be_collected(name):
    def interrupt(frame, event, _):
        if event == "return" and frame.f_code.co_name == name:
            raise KeyboardInterrupt

    gc.collect()  # the crash depends on the order of collection
    sys.setprofile(interrupt)  # Python removes it when it raises
    with pytest.raises(KeyboardInterrupt) as caught:
        CALLS_TO_C[name]()
    caught.value.cycle = caught.value
    del caught
    gc.collect()

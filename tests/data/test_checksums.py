import pytest

from stoker.data.checksums import checksum


@pytest.mark.parametrize("indices", [[], [0], [3, -1, 2**63 - 1], [1, 2**63], [1, True], [1, 2.5]])
def test_a_list_of_indices_has_the_checksum_of_the_same_tuple(indices):
    """Only a list takes the short way, and stored states hold what the long one gave."""
    assert checksum(indices, 7) == checksum(tuple(indices), 7) != checksum(indices, 8)

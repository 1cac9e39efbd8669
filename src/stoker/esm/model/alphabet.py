"""ESM-2's 33 tokens."""

import re

from stoker.errors import DataError

RESIDUES = "LAGVSERTIDPKQNFYMHWCXBUZO"
TOKENS = ("<cls>", "<pad>", "<eos>", "<unk>", *RESIDUES, ".", "-", "<null_1>", "<mask>")
CLS, EOS, MASK = map(TOKENS.index, ("<cls>", "<eos>", "<mask>"))

CONTEXT = 1022  # the most residues that the models saw at once in training

_IDS = {token.upper(): index for index, token in enumerate(TOKENS)}
_TOKEN = re.compile(r"<\w+>|\S")


def encode(sequence: str) -> list[int]:
    """The ids of a sequence in either case, in which `<mask>` is one token. No cls or eos."""
    tokens = _TOKEN.findall(sequence.upper())
    if not tokens:
        raise DataError("Expected a protein sequence, found an empty one.")
    try:
        return [_IDS[token] for token in tokens]
    except KeyError as error:
        [token] = error.args
        raise DataError(
            f"Residue {tokens.index(token) + 1} of {sequence[:20]!r}: expected an amino acid or "
            f"<mask>, found {token!r}. Write X for a residue that is not known."
        ) from None

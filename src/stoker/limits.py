"""The largest inputs that stoker accepts. Anything larger is refused before it is read."""

CONFIG_BYTES = 1 << 20
CONFIG_DEPTH = 32
CONFIG_FILES = 256  # that one config brings in through `defaults`
CONFIG_NODES = 100_000
CONFIG_REFERENCE_DEPTH = 100  # references, and the sections between them, on the way to one value
HEADER_BYTES = 100_000_000  # of a safetensors file or its index
LINE_BYTES = 1 << 20
PROCESSES = 1024  # that one command starts
BATCH_SIZE = 1 << 22  # chess positions
HIDDEN_SIZE = 4096
FEATURES = 1 << 24  # in one feature set
ACTIVE_FEATURES = 128  # of one feature set, in one perspective of a position
NETWORK_WEIGHTS = 1 << 28  # of a chess network in training, which takes 16 bytes for each
PROTEIN_RESIDUES = 100_000  # the longest known protein has 45,212
TENSOR_DIMENSIONS = 64
PICKLE_DEPTH = 32  # of the dictionaries in a torch.save file
PICKLE_ENTRIES = 500_000
PROTEIN_ID_LENGTH = 1024
MULTI_LABEL_CELLS = 1 << 28  # a table's rows times its classes
BINPACK_CHUNK_BYTES = 100 << 20  # as in Stockfish's own reader
PGN_GAME_BYTES = 1 << 22
BOOK_BYTES = 1 << 29  # of an opening book, once unpacked
BOOK_LINES = 1 << 23
ENGINE_ANSWER_LINES = 10_000  # an engine may print more, and the earliest are then dropped

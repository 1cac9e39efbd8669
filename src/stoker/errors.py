"""stoker's errors. A message says where, what was expected, what was found and what to do."""


class StokerError(Exception):
    """A problem that the user can fix. The command line prints it without a traceback."""


class ConfigError(StokerError, ValueError):
    """A setting or an argument is unknown, out of range or in conflict with another."""


class DataError(StokerError):
    """Input data is missing, damaged or not of the expected kind."""


class WeightsError(StokerError):
    """Weights are missing or damaged, or don't fit the model."""


class CheckpointError(StokerError):
    """Saved state is damaged, or doesn't belong to this run."""


class SetupError(StokerError):
    """The machine or the installation lacks something: a library, a device, disk space."""


class StokerWarning(UserWarning):
    """Work continues, but perhaps not as the user meant."""

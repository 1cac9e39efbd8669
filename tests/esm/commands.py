"""The `stoker` command, in this process or in forked ones."""

from click.testing import CliRunner

from stoker.cli import main


def stoker(*arguments, fails=False):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result


def stoker_main(*arguments):
    """A target for `run_ranks`."""
    main(list(map(str, arguments)), prog_name="stoker")

"""The doctor's findings, as a table and as JSON."""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from stoker.terminal import format_table

JSON_VERSION = 1

Status = Literal["ok", "warn", "fail"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str  # what was found, and its cause
    code: str | None = None  # names the fault for scripts, since the detail's wording may change
    fix: str | None = None


def passed(findings: Sequence[Finding]) -> bool:
    return all(finding.status != "fail" for finding in findings)


def to_table(findings: Sequence[Finding]) -> str:
    rows = []
    for finding in findings:
        first, *rest = finding.detail.split("\n")
        status = finding.status if finding.status == "ok" else finding.status.upper()
        rows.append((status, finding.check, first))
        rows += [("", "", line) for line in rest]
        if finding.fix:
            rows += [("", "", line) for line in f"fix: {finding.fix}".split("\n")]
    return format_table(rows)


def to_json(findings: Sequence[Finding]) -> str:
    report = {"version": JSON_VERSION, "ok": passed(findings), "findings": findings}
    return json.dumps(report, indent=2, default=asdict)


def shell_line(*words: str) -> str:
    """A command to paste, quoted for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)

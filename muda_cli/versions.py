"""muda versions"""

from argparse import Namespace

import muda_tf
from muda_tf.serving.versions import VersionInfo, roll_back
from muda_tf.tables import format_markdown_table

_UNRECORDED = "not recorded"


def run(flags: Namespace) -> None:
    if flags.rollback is not None:
        copy = roll_back(flags.base_path, flags.rollback)
        print(f"Production was replaced: {copy} is a copy of version {flags.rollback}.\n")
    versions = muda_tf.versions(flags.base_path)
    header = ["Version", "Run", "Date", "Verdict", "State"]
    print(format_markdown_table([header, *map(_build_row, versions)]))
    if commands := [version.rollback_command for version in versions if version.rollback_command]:
        print("To serve an earlier version again:", *reversed(commands), sep="\n    ")


def _build_row(version: VersionInfo) -> list[str]:
    verdict = version.verdict["status"] if version.verdict else _UNRECORDED
    if version.verdict and version.verdict["low"] is not None:
        verdict += ", {low:.0%} to {high:.0%}".format(**version.verdict)
    states = {
        "served": version.is_served,
        "damaged": version.is_damaged,
        f"rollback to {version.rollback_of}": version.rollback_of is not None,
    }
    state = ", ".join(name for name, applies in states.items() if applies)
    run_name, date = version.run or _UNRECORDED, version.date or _UNRECORDED
    return [str(version.number), run_name, date, verdict, state]

"""Says which tuning table ranks would use. The library is asked, in a process of its own."""

import json

from kingpost._doctor.child import run_child
from kingpost._doctor.finding import Finding
from kingpost._paths import EXECUTABLES

_REFUSED = 2


def check_table(subject: str, device: str, ranks: int, seconds: float) -> Finding:
    command = [str(EXECUTABLES / "kingpost-table"), "show", f"--device={device}"]
    try:
        outcome = run_child([*command, f"--ranks={ranks}"], seconds)
    except OSError as error:
        return Finding("problem", subject, str(error), "install Kingpost again")
    refusal = outcome.errors.strip().removeprefix("kingpost-table: ")
    if outcome.status == _REFUSED and refusal.startswith("KINGPOST_TABLE"):
        return Finding("problem", subject, refusal, "correct or unset KINGPOST_TABLE")
    if outcome.status != 0:
        return Finding("note", subject, f"unknown, since set-up {outcome.complaint(seconds)}")
    table = json.loads(outcome.output)
    source = f"the built-in {table['name']}" if table["built_in"] else table["name"]
    text = f"{source}, {table['origin']}; the topology is {table['topology']}"
    if table["origin"] == "measured":
        return Finding("ok", subject, text)
    return Finding("note", subject, text, f"to measure one, run `kingpost tune --device {device}`")

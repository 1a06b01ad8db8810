"""The outcome of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A note is worth knowing. A problem makes calls fail."""

    level: Literal["ok", "note", "problem"]
    subject: str
    text: str
    remedy: str = ""

    def render(self) -> str:
        lines = self.text.splitlines() + ([f"-> {self.remedy}"] if self.remedy else [])
        head = f"{self.level:<8} {self.subject:<17} "
        return head + ("\n" + " " * len(head)).join(map(printable, lines))


def printable(line: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)

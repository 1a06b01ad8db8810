"""The variables that put Kingpost in the place of NCCL."""

from collections.abc import Mapping
from pathlib import Path


def variables(libraries: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """What to add to `inherited`. Raises ValueError if the loader could not use `libraries`."""
    library = libraries / "libkingpost_nccl.so"
    # The second answers to NCCL's own name, for programs that ask the loader for that.
    preloads = [library, libraries / "kingpost" / "libkingpost_nccl_alias.so"]
    # The loader would only warn of a preload that it cannot find, and then run NCCL.
    for path in preloads:
        if not path.is_file():
            raise ValueError(f"{path} is missing: install Kingpost again")
    if set(str(libraries)) & set(":;$"):
        raise ValueError(f"cannot preload from {libraries}: install to a path without :, ; or $")

    lists = {"LD_PRELOAD": [str(path) for path in preloads]}
    if " " in str(libraries):  # A space separates preloads, but not folders to search.
        lists = {
            "LD_PRELOAD": [path.name for path in preloads],
            "LD_LIBRARY_PATH": [str(path.parent) for path in preloads],
        }
    return {"VLLM_NCCL_SO_PATH": str(library)} | {
        name: ":".join(filter(None, [*entries, inherited.get(name)]))
        for name, entries in lists.items()
    }

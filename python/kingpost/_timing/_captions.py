"""The words that go with the figures, in the table and in the plot."""

from kingpost._timing._results import Report


def size_text(size: int) -> str:
    """In the largest binary unit that it reaches, to three digits."""
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << shift:
            value = size / (1 << shift)
            return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    return f"{size} B"


def ranks_text(ranks: int) -> str:
    return "1 rank" if ranks == 1 else f"{ranks} ranks"


def title(report: Report) -> str:
    libraries = f"Kingpost {report.settings.version}"
    if report.peer:
        name, version = report.peer.name, report.peer.version
        libraries += f" and {version if name in version else f'{name} {version}'}"
    return f"{libraries} on {report.settings.hardware}"


def conditions(report: Report) -> str:
    settings = report.settings
    parts = [settings.type]
    if settings.device == "cpu":
        parts.append(
            f"{'processes' if settings.processes else 'threads'} on {settings.cores} cores"
        )
    else:
        if not settings.shares_gpu:
            parts.append("a GPU for each rank")
        parts.append("cold buffers, a kernel between calls" if settings.cold else "warm buffers")
    if settings.eager:
        parts.append("without graphs")
    if settings.order != "rank":
        parts.append(f"order {settings.order}")
    if settings.host_memory:
        parts.append("through host memory")
    if settings.late:
        parts.append(f"times beyond the {settings.late:g} us by which one rank is late")
    if settings.tcp:
        parts.append("a host for each rank, over loopback TCP")
    if settings.hosts:
        parts.append(f"{settings.hosts} hosts, over loopback TCP")
    if settings.max_blocks:
        unit = "threads" if settings.device == "cpu" else "blocks"
        parts.append(f"at most {settings.max_blocks} {unit} a rank")
    if settings.offset:
        parts.append(f"buffers offset by {settings.offset} elements")
    if any(name.endswith("_v") for name in settings.collectives):
        parts.append(f"variable counts on the {settings.counts}")
    parts.append(f"slowest rank, median of {settings.repeats}")
    return "; ".join(parts)


def caveats(report: Report) -> list[str]:
    """What a reader must know before quoting a figure."""
    settings = report.settings
    peer = report.peer.library if report.peer else None
    notes = []
    if settings.shares_gpu:
        notes.append("Ranks share one GPU, so these figures say nothing of NVLink bandwidth.")
    if settings.device != "cpu" and (settings.host_memory or settings.hosts or settings.tcp):
        notes.append("Nothing is packed unless KINGPOST_PACK is set: the values are not real ones.")
    if settings.shares_gpu and settings.processes:
        notes.append("Processes take turns on a GPU unless MPS is running.")
    if settings.device == "cpu" and any(row.ranks > settings.cores for row in report.rows):
        notes.append("Where ranks outnumber cores, the times mostly measure the scheduler.")
    peer_cells = [row.cell for row in report.rows if row.library == peer]
    if peer == "nccl":
        notes.append("NCCL's time is its best over default and tuned settings.")
    elif report.peer and len(set(peer_cells)) < len(peer_cells):
        notes.append(f"Where {report.peer.name} has several rows for a call, its best is shown.")
    if peer == "gloo":
        notes.append("Gloo is called from a Python loop, Kingpost from C++.")
    if peer in ("mpi", "gloo") and "window" in settings.buffers:
        notes.append("The peer has no windows: it always runs on ordinary buffers.")
    wrong = sorted({row.library for row in report.rows if row.wrong})
    notes += [f"WRONG RESULTS from {library}." for library in wrong]
    notes += [f"INCOMPLETE: {failure}." for failure in report.failures]
    return notes

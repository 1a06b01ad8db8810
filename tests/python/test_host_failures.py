"""Hosts that are killed, stopped and cut off."""

import json
import signal
import sys
import time

import pytest

from harness import PROGRAMS, finish, python
from hosts import hosts_of, needs_ucx, outputs_of

pytestmark = needs_ucx


def hear(rank):
    line = rank.stdout.readline()
    assert line, rank.stderr.read()
    return json.loads(line)


def total_of(ranks):
    return {"total": sum(10**rank for rank in ranks)}


def ranks_on(layout, names):
    return [rank for rank, name in enumerate(layout) if name in names]


def start(hosts, layout, force=""):
    processes = hosts.start_job(layout, [sys.executable, PROGRAMS / "lose_a_host.py", force])
    assert [hear(each) for each in processes] == [total_of(range(len(layout)))] * len(layout)
    return processes


def expect_named(process, layout, names, fate, since, within):
    news = hear(process)
    assert (news["kind"], news["ranks"]) == ("PeerLost", ranks_on(layout, names)), news["text"]
    assert all(f'"{name}"' in news["text"].rpartition("(host")[2] for name in names)
    assert fate in news["text"]
    assert news["at"] - since < within


@pytest.mark.parametrize(
    ("layout", "victim"), [("ab", "a"), ("abcb", "b"), ("abcdea", "a"), ("abcde", "e")]
)
def test_a_killed_host_is_named_and_the_rest_go_on(layout, victim):
    survivors = ranks_on(layout, set(layout) - {victim})
    with hosts_of(layout) as hosts:
        processes = start(hosts, layout)
        since = time.time()
        for rank in ranks_on(layout, victim):
            processes[rank].kill()
        for rank in survivors:
            expect_named(processes[rank], layout, victim, "died", since, 2)
            assert hear(processes[rank]) == total_of(survivors)


@pytest.mark.parametrize(("layout", "victim"), [("aab", "b"), ("abcdea", "a")])
def test_a_stopped_host_is_named_and_stays_out_when_it_wakes(layout, victim):
    survivors = ranks_on(layout, set(layout) - {victim})
    with hosts_of(layout) as hosts:
        processes = start(hosts, layout)
        stopped = [processes[rank] for rank in ranks_on(layout, victim)]
        since = time.time()
        for process in stopped:
            process.send_signal(signal.SIGSTOP)
        for rank in survivors:
            expect_named(processes[rank], layout, victim, "fell silent", since, 5)
            assert hear(processes[rank]) == total_of(survivors)
        for process in stopped:
            process.send_signal(signal.SIGCONT)
        for process in stopped:
            assert hear(process)["kind"] == "PeerLost"
            assert "refusal" in hear(process)


@pytest.mark.parametrize(
    ("layout", "apart", "force"),
    [("abc", "a", ""), ("abcde", "bd", ""), ("abab", "b", ""), ("aab", "b", "force")],
)
def test_after_a_partition_only_a_majority_shrinks_unless_forced(layout, apart, force):
    rest = set(layout) - set(apart)
    with hosts_of(layout) as hosts:
        processes = start(hosts, layout, force)
        since = time.time()
        hosts.partition(apart)
        for own, other in ((apart, rest), (rest, apart)):
            side = ranks_on(layout, own)
            for rank in side:
                expect_named(processes[rank], layout, other, "fell silent", since, 5)
                outcome = hear(processes[rank])
                if force or 2 * len(side) > len(layout):
                    assert outcome == total_of(side)
                else:
                    assert "no majority" in outcome["refusal"]


@pytest.mark.parametrize("call", ["remote.put(x, 1, 0)", "comm.send(x, 1)"])
def test_a_full_socket_to_a_stopped_host_holds_up_nothing(call):
    program = python(f"""
        import kingpost, os, signal, time
        comm = kingpost.init(device="cpu")
        window = comm.window(64 << 20)
        remote, x = comm.expose(window), window.array(64 << 20, "uint8")
        if comm.rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.4)
        try:
            {call}
        except kingpost.PeerLost as error:
            comm.close()
            print(list(error.ranks))
    """)
    with hosts_of("ab") as hosts:
        first, _ = hosts.start_job("ab", program, KINGPOST_SILENCE=1)
        assert outputs_of([finish(first, patience=10)]) == ["[1]"]

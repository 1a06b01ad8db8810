"""Peers' addresses, adopted memory and the error word."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import kingpost
from harness import PROGRAMS, in_threads, launch, lines_of, local_ranks, on_ranks, run


def test_peers_address_each_share():
    def work(comm):
        window = comm.window(64)
        np.from_dlpack(window.array(1, "int32"))[0] = 10 + comm.rank
        comm.barrier()
        assert np.from_dlpack(window.peer_table()).tolist() == window.peers
        return [ctypes.c_int32.from_address(peer).value for peer in window.peers]

    assert on_ranks(3, work) == [[10, 11, 12]] * 3


def test_adopted_memory_is_a_window_that_keeps_its_owner():
    with local_ranks(2) as comms:
        shares = [np.full(1 << 18, rank + 1, np.float32) for rank in range(2)]
        peers = [share.ctypes.data for share in shares]
        owners = [weakref.ref(share) for share in shares]
        windows = in_threads(
            comms, lambda comm: comm.adopt(peers, 1 << 20, owner=shares[comm.rank])
        )
        shares.clear()
        assert windows[1].peers == peers
        in_threads(
            comms, lambda comm: comm.all_reduce(windows[comm.rank].array(1 << 18, "float32"))
        )
        assert all((owner() == 3).all() for owner in owners)
        windows.clear()
        in_threads(comms, lambda comm: comm.window(1))
        gc.collect()
        assert [owner() for owner in owners] == [None, None]


@pytest.mark.parametrize(
    ("peers", "message"),
    [([4096], "needs one for each"), ([4096, 0], "null"), ([4096, "x"], "must be an integer")],
)
def test_adopt_refuses(peers, message):
    with local_ranks(2) as comms, pytest.raises((ValueError, TypeError), match=message):
        comms[0].adopt(peers, 64)


def test_the_error_word_is_read_only_and_outlives_the_communicator():
    def work(comm):
        word = np.from_dlpack(comm.error_word())
        assert word.tolist() == [0]
        assert not word.flags.writeable
        with pytest.raises(ValueError, match="read-only"):
            comm.all_reduce(comm.error_word())
        with pytest.raises(kingpost.CallMismatch):
            comm.all_reduce(np.zeros(1 + comm.rank))
        return word

    assert all(word[0] != 0 for word in on_ranks(2, work))


@pytest.mark.gpu
def test_triton_and_symmetric_memory():
    pytest.importorskip("triton")
    result = run(launch(2, [PROGRAMS / "gpu_peers.py", "cuda"]))
    assert sum(" ok gpu_check" in line for line in lines_of(result)) == 4

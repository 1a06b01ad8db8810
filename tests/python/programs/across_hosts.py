"""Uses collectives, one-sided access and a region, and prints each rank's host."""

import numpy as np

import kingpost


def values(rank, count):
    return np.random.default_rng(rank).standard_normal(count, dtype=np.float32)


def gathered(comm, number):
    return comm.all_gather(np.int64([number]), np.empty(comm.size, np.int64)).tolist()


def collectives(comm):
    ranks = range(comm.size)
    for count in (comm.size, 300_000 * comm.size):
        by_host = [
            sum(values(rank, count) for rank in ranks if comm.hosts[rank] == host)
            for host in range(max(comm.hosts) + 1)
        ]
        x, total = values(comm.rank, count), sum(by_host)
        own = np.split(total, comm.size)[comm.rank]
        assert np.array_equal(comm.reduce_scatter(x, np.empty_like(own)), own)
        parts = [np.split(values(rank, count), comm.size)[comm.rank] for rank in ranks]
        assert np.array_equal(comm.all_to_all(x, np.empty_like(x)), np.concatenate(parts))
        assert np.array_equal(comm.all_reduce(x), total)
    assert gathered(comm, comm.rank) == list(ranks)
    assert comm.broadcast(np.array([comm.rank]), root=1)[0] == 1
    assert comm.network_stats().bytes > 0


def one_sided(comm):
    remote = comm.expose(comm.window(1 << 20))
    following, previous = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    remote.put_signal(values(comm.rank, 100_000), following, 64, 0)
    assert remote.wait(0, 1) == 1
    out = np.empty(100_000, np.float32)
    assert np.array_equal(remote.get(out, comm.rank, 64), values(previous, 100_000))
    assert sorted(gathered(comm, remote.fetch_add(1, 8, 1))) == list(range(comm.size))
    assert np.array_equal(remote.get(out, following, 64), values(comm.rank, 100_000))
    comm.barrier()


def region(comm):
    shared = comm.region(200_000)
    shared.write(np.uint8([comm.rank + 1]), 70_000 + comm.rank)
    shared.lock()
    shared.write(shared.read(np.zeros(1, np.int64), 0) + 1, 0)
    shared.unlock()
    shared.barrier()
    assert shared.read(np.zeros(1, np.int64), 0)[0] == comm.size
    assert shared.read(np.zeros(comm.size, np.uint8), 70_000).tolist() == [*range(1, comm.size + 1)]
    assert shared.stats().write_backs == 2
    shared.barrier()


with kingpost.init(device="cpu", timeout=60) as world:
    collectives(world)
    one_sided(world)
    region(world)
    assert world.network_stats().refused == 0
    print(world.hosts)

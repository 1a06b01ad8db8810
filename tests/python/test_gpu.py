"""torch and CuPy on ranks that share GPU 0.

While one rank's kernel waits for a peer, allocating memory, loading a kernel or synchronising the
device may block. So each test prepares everything first, and then issues nothing but collectives
and loaded kernels. Calls only queue work, so one thread can drive all ranks.
"""

import numpy as np
import pytest

import kingpost
import reference
from harness import PROGRAMS, in_threads, launch, lines_of, local_ranks, run

pytestmark = pytest.mark.gpu

SIZE = 2
DELAY_CYCLES = 100_000_000  # About 50 ms.


@pytest.fixture(scope="module")
def torch():
    module = pytest.importorskip("torch")
    module.cuda._sleep(1)  # Loads the kernel.
    return module


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def streams(torch):
    return [torch.cuda.Stream() for _ in range(SIZE)]


@pytest.fixture
def comms():
    with local_ranks(SIZE, device="cuda:0", timeout=5) as ranks:
        yield ranks


@pytest.fixture
def issue(torch, comms, streams):
    """Runs `work(comm)` for each rank with that rank's stream as torch's current one, and waits."""

    def issue_all(work):
        torch.cuda.synchronize()
        for comm, stream in zip(comms, streams, strict=True):
            with torch.cuda.stream(stream):
                work(comm)
        torch.cuda.synchronize()
        for comm in comms:
            comm.synchronize()

    return issue_all


@pytest.fixture
def rows(torch):
    """A tensor on the GPU with a row for each rank."""
    return lambda values, dtype=torch.float32: torch.tensor(values, dtype=dtype).cuda()


def capture(torch, comms, streams, work):
    graphs = [torch.cuda.CUDAGraph() for _ in comms]
    for comm, stream, graph in zip(comms, streams, graphs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            work(comm)
    return graphs


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "float8_e4m3fn", "int64"])
def test_reductions_give_the_reference_bits(torch, issue, name):
    if name in reference.EXTENDED_FLOATS:
        pytest.importorskip("ml_dtypes")
    for count, op in [(33, "sum"), (1025, "max"), (600_001, "avg")]:
        inputs = [reference.sample(rank, count, name) for rank in range(SIZE)]
        memory = [torch.from_numpy(each.view(np.uint8)).cuda() for each in inputs]
        x = [each.view(getattr(torch, name)) for each in memory]
        issue(lambda comm, x=x, op=op: comm.all_reduce(x[comm.rank], op=op))
        for each in memory:
            reference.assert_same_bits(each.cpu().numpy().view(name), reference.reduced(inputs, op))


def test_every_call(issue, rows):
    x = rows([[1, 2], [10, 20]])
    out = rows([[[0, 0]] * 7] * SIZE)

    def work(comm):
        own, results, peer = x[comm.rank], out[comm.rank], 1 - comm.rank
        comm.all_gather(own[:1], results[0])
        comm.reduce_scatter(own, results[1, :1])
        comm.all_to_all(own, results[2])
        comm.reduce(own, results[3], 0)
        comm.gather(own[1:], results[4], 1)
        comm.scatter(own, results[5, :1], 0)
        comm.barrier()
        comm.exchange([(own, peer)], [(results[6], peer)])
        comm.all_reduce(own[:0])
        comm.broadcast(own, 1)

    issue(work)
    assert out.tolist() == [
        [[1, 10], [11, 0], [1, 10], [11, 22], [0, 0], [1, 0], [10, 20]],
        [[1, 10], [22, 0], [2, 20], [0, 0], [2, 20], [2, 0], [1, 2]],
    ]
    assert x.tolist() == [[10, 20]] * SIZE


@pytest.mark.parametrize("spelling", ["current", "object", "integer"])
def test_call_runs_in_stream_order(torch, issue, rows, streams, spelling):
    x, result = ([rows([0]) for _ in range(SIZE)] for _ in range(2))
    source = [rows([rank]).add_(rows([1])) for rank in range(SIZE)]  # Loads the kernel of add_.

    def work(comm):
        rank, stream = comm.rank, streams[comm.rank]
        torch.cuda._sleep(DELAY_CYCLES)
        x[rank].add_(source[rank])
        if spelling == "current":
            comm.all_reduce(x[rank])
        else:
            given = stream if spelling == "object" else stream.cuda_stream
            with torch.cuda.stream(torch.cuda.default_stream()):
                comm.all_reduce(x[rank], stream=given)
        result[rank].add_(x[rank])

    issue(work)
    assert [each.item() for each in result] == [3, 3]


def test_threads_on_the_default_stream(comms, rows):
    x = rows([[1], [2]])
    in_threads(comms, lambda comm: (comm.all_reduce(x[comm.rank]), comm.synchronize()))
    assert x.tolist() == [[3], [3]]


def test_graph_replays_follow_data_and_counts(torch, comms, streams, issue, rows):
    x, total, out = (rows([[0, 0, 0]] * SIZE) for _ in range(3))
    sent, received = (rows([[0, 0]] * SIZE, torch.int32) for _ in range(2))

    def work(comm):
        rank = comm.rank
        comm.all_reduce(x[rank], total[rank])
        comm.barrier()
        comm.all_to_all(x[rank], out[rank], send_counts=sent[rank], recv_counts_out=received[rank])

    graphs = capture(torch, comms, streams, work)
    assert [call.captured for call in comms[0].recent_calls()] == [True] * 3
    for step, counts, expected in [
        (0, [[1, 2], [2, 1]], [[1, 4, 5], [2, 3, 6]]),
        (10, [[0, 3], [3, 0]], [[14, 15, 16], [11, 12, 13]]),
    ]:
        x.copy_(torch.tensor([[1.0, 2, 3], [4, 5, 6]]) + step)
        sent.copy_(torch.tensor(counts, dtype=torch.int32))
        issue(lambda comm: graphs[comm.rank].replay())
        assert total.tolist() == [[5 + 2 * step, 7 + 2 * step, 9 + 2 * step]] * SIZE
        assert out.tolist() == expected
        assert received.tolist() == np.transpose(counts).tolist()


def test_host_counts_with_gpu_arrays(issue, rows):
    x, out = rows([[1, 1], [2, 2]]), rows([[0, 0, 0]] * SIZE)
    counts = np.array([1, 2])
    issue(
        lambda comm: comm.all_gather(x[comm.rank, : comm.rank + 1], out[comm.rank], counts=counts)
    )
    assert out.tolist() == [[1, 2, 2]] * SIZE


def test_windows(torch, comms, issue):
    count = 1 << 20
    arrays = in_threads(comms, lambda comm: comm.window(2 * count).array(count, torch.bfloat16))
    views = [torch.from_dlpack(array) for array in arrays]
    for rank, view in enumerate(views):
        view.fill_(rank + 1)
    issue(lambda comm: comm.all_reduce(arrays[comm.rank]))
    issue(lambda comm: comm.all_reduce(views[comm.rank]))
    for comm in comms:
        comm.close()
    assert all(view.cpu().eq(6).all() for view in views)


def test_cupy(cupy, comms):
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in comms]
    x = [cupy.asarray(np.full(5, rank + 1, np.float32)) for rank in range(SIZE)]
    cupy.cuda.runtime.deviceSynchronize()

    graphs = []
    for comm, stream in zip(comms, streams, strict=True):
        with stream:
            stream.begin_capture()
            comm.all_reduce(x[comm.rank])  # It is captured only if it takes CuPy's current stream.
            graphs.append(stream.end_capture())
        assert comm.recent_calls()[-1].captured
    for graph, stream in zip(graphs, streams, strict=True):
        graph.launch(stream)
    cupy.cuda.runtime.deviceSynchronize()
    for comm, stream in zip(comms, streams, strict=True):
        comm.all_reduce(x[comm.rank], stream=stream)
    for comm in comms:
        comm.synchronize()
    assert [each.tolist() for each in x] == [[6] * 5] * SIZE

    array = in_threads(comms, lambda comm: comm.window(20).array(5, cupy.float32))[0]
    cupy.from_dlpack(array).set(np.arange(5, dtype=np.float32))
    assert cupy.from_dlpack(array).tolist() == [0, 1, 2, 3, 4]


def test_wrong_device(torch, comms, rows):
    with pytest.raises(ValueError, match="out is on cpu, but the communicator is on cuda:0"):
        comms[0].all_reduce(rows([1]), torch.ones(1))
    with local_ranks(1) as (host,):
        with pytest.raises(ValueError, match="x is on cuda:0, but the communicator is on cpu"):
            host.all_reduce(rows([1]))
        assert host.all_reduce(torch.ones(1).pin_memory()).item() == 1


def test_timeout_leaves_nan_and_a_usable_gpu(torch, streams, rows):
    x = rows([1, 2])
    torch.cuda.synchronize()
    with local_ranks(SIZE, device="cuda:0", timeout=0.5) as (comm, _):
        comm.all_reduce(x, stream=streams[0])
        with pytest.raises(kingpost.PeerTimeout) as raised:
            comm.synchronize()
    assert raised.value.ranks == [1]
    assert x.isnan().all()


def test_processes_with_expandable_segments(torch):
    job = launch(2, [PROGRAMS / "gpu_pair.py"])
    result = run(job, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert lines_of(result) == ["[0] exact", "[1] exact"]


def test_hosts_need_one_hardware_queue(torch):
    job = launch(3, [PROGRAMS / "gpu_hosts.py"])
    result = run(job, CUDA_DEVICE_MAX_CONNECTIONS="1", UCX_NET_DEVICES="lo")
    assert lines_of(result) == ["[0] exact", "[1] exact", "[2] exact"]


def test_calls_on_the_default_stream_leave_another_threads_capture_alone(torch, comms):
    xs = [torch.ones(4, device="cuda") for _ in comms]
    y = torch.ones(4, device="cuda").add_(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        in_threads(comms, lambda comm: comm.all_reduce(xs[comm.rank], stream=0))
        y.add_(1)
    graph.replay()
    assert [each.tolist() for each in (*xs, y)] == [[2] * 4, [2] * 4, [3] * 4]

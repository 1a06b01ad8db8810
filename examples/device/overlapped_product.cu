// A row-parallel matrix product that overlaps its own all-reduce, tile by tile.
//
// Eight warps of each block multiply. Four send each finished tile, straight from shared memory, to
// the rank that owns it. Four more sum the tiles that their own rank owns, and put the sums into
// every rank's C. The result has the bits of the product followed by `all_reduce`, and the program
// times both.
#include <algorithm>
#include <functional>

#include "product_tile.cuh"
#include "ranks.cuh"

namespace {

namespace device = kingpost::device;
using example::Bf16;
using example::ProductTile;

constexpr int m = 4096;
constexpr int n = 4096;
constexpr int k = 1024;
constexpr int side = ProductTile::side;
constexpr int tiles = m / side * (n / side);
constexpr std::size_t tile_count = std::size_t{side} * side;
constexpr int team_warps = 4;
constexpr int first_sender = ProductTile::warps;
constexpr int first_summer = first_sender + team_warps;
constexpr int block_threads = (first_summer + team_warps) * 32;

enum Barrier : int {
  among_multipliers = 1,
  among_senders,
  among_summers,
  result_full,
  result_free
};

struct Shared {
  ProductTile::Operands operands;
  ProductTile::Result result;
  alignas(16) Bf16 sum[tile_count];
  const Bf16* terms[kingpost::max_ranks];
};

struct Product {
  const Bf16* a;
  const Bf16* b;
  device::WindowPointer<Bf16> c;
  /// For each tile that this rank owns, a place for every rank's term.
  device::WindowPointer<Bf16> inbox;
};

__device__ void await(Barrier barrier, int threads = first_summer * 32) {
  __syncwarp();
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ void announce(Barrier barrier) {
  __syncwarp();
  asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "n"(first_summer * 32) : "memory");
}

__device__ std::size_t first_row(unsigned tile) { return std::size_t{tile / (n / side)} * side; }
__device__ std::size_t first_column(unsigned tile) { return std::size_t{tile % (n / side)} * side; }

__device__ void multiply_tiles(const Product& product, Shared& shared) {
  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const ProductTile sums(product.a + first_row(tile) * k, product.b + first_column(tile) * k, k,
                           shared.operands,
                           [] { await(among_multipliers, ProductTile::warps * 32); });
    await(result_free);
    sums.store(shared.result);
    announce(result_full);
  }
  // Warps that exit can undo their arrival at a barrier that is still open.
  await(result_free);
}

/// Where a block's tile of one round goes. Ranks take turns to own it.
struct Route {
  int owner;
  device::WindowPointer<Bf16> terms;
  device::WindowPointer<Bf16> place;

  __device__ Route(const Product& product, unsigned tile, int ranks) {
    const unsigned round = tile / gridDim.x;
    owner = static_cast<int>((round + blockIdx.x) % ranks);
    terms =
        product.inbox + (std::size_t{round / ranks} * gridDim.x + blockIdx.x) * ranks * tile_count;
    place = product.c + (first_row(tile) * n + first_column(tile));
  }
};

/// After an error the port does nothing, while the barriers go on, so the kernel still ends.
template <bool Overlapped>
__device__ void send_tiles(const device::Handle& handle, const Product& product, Shared& shared) {
  device::Port port(handle, device::warps(first_sender, team_warps, among_senders));
  announce(result_free);
  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Route route(product, tile, port.size());
    await(result_full);
    if constexpr (Overlapped) {
      port.start(route.owner, static_cast<int>(blockIdx.x), route.terms + port.rank() * tile_count,
                 shared.result.values[0], {side, side, side, ProductTile::result_pitch});
    } else {
      port.put(port.rank(), route.place, shared.result.values[0],
               device::Tile{side, side, n, ProductTile::result_pitch});
    }
    announce(result_free);
  }
}

__device__ void sum_tiles(const device::Handle& handle, const Product& product, Shared& shared) {
  device::Port port(handle, device::warps(first_summer, team_warps, among_summers));
  const int channel = static_cast<int>(blockIdx.x);
  const int ranks = port.size();
  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Route route(product, tile, ranks);
    if (route.owner != port.rank()) continue;
    Bf16* const terms = port.address(port.rank(), route.terms, ranks * tile_count);
    for (int source = 0; source < ranks && port.wait(source, channel) == device::Status::ok;
         ++source) {
      if (port.team().thread() == 0) shared.terms[source] = terms + source * tile_count;
    }
    port.reduce(terms, shared.terms, ranks, tile_count);
    port.copy(shared.sum, terms, tile_count);
    for (int distance = 0; distance < ranks; ++distance) {
      port.put((port.rank() + distance) % ranks, route.place, shared.sum,
               device::Tile{side, side, n, side});
    }
  }
  // Once every rank's block has come here, this block's tiles are in C, and the inboxes are free.
  (void)port.barrier(channel);
}

template <bool Overlapped>
__global__ __launch_bounds__(block_threads, 1) void product_kernel(device::Handle handle,
                                                                   Product product) {
  extern __shared__ __align__(16) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < first_sender * 32) {
    multiply_tiles(product, shared);
  } else if (threadIdx.x < first_summer * 32) {
    send_tiles<Overlapped>(handle, product, shared);
  } else if (Overlapped) {
    sum_tiles(handle, product, shared);
  }
}

/// The median microseconds of `work`.
float time(const example::Rank& rank, const std::function<void()>& work) {
  constexpr int calls = 10;
  std::vector<float> times(7);
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  example::check(cudaEventCreate(&start));
  example::check(cudaEventCreate(&stop));
  for (float& milliseconds : times) {
    rank.comm.barrier({.stream = rank.stream});
    work();
    example::check(cudaEventRecord(start, rank.stream));
    for (int call = 0; call < calls; ++call) work();
    example::check(cudaEventRecord(stop, rank.stream));
    example::check(cudaEventSynchronize(stop));
    example::check(cudaEventElapsedTime(&milliseconds, start, stop));
  }
  std::ranges::sort(times);
  return times[times.size() / 2] * 1000 / calls;
}

/// Small integers, so that the host can check the product exactly.
float operand(int rank, std::size_t index) {
  return static_cast<float>((index * 2654435761U >> 13) % (3 + rank % 2)) - 1;
}

bool has_product(const std::vector<Bf16>& c, int ranks) {
  for (std::size_t at = 0; at < c.size(); at += 4099) {
    float total = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      float term = 0;
      for (std::size_t i = 0; i < k; ++i)
        term += operand(rank, at / n * k + i) * operand(rank + 1, at % n * k + i);
      total += static_cast<float>(Bf16(term));
    }
    if (c[at] != Bf16(total)) return false;
  }
  return true;
}

bool run_rank(example::Rank& rank) {
  kingpost::Communicator& comm = rank.comm;
  cudaDeviceProp gpu = {};
  example::check(cudaGetDeviceProperties(&gpu, comm.device().index()));
  if (gpu.sharedMemPerBlockOptin < sizeof(Shared)) {
    std::printf("this example needs a GPU with %zu bytes of shared memory for a block\n",
                sizeof(Shared));
    return true;
  }
  // Both versions may use this rank's whole share of the GPU, the all-reduce included.
  const int blocks = comm.max_blocks();
  const kingpost::Channels channels = comm.channels(blocks, 0);
  const kingpost::Window c = comm.window(sizeof(Bf16) * m * n);
  const kingpost::Window inbox = comm.window(sizeof(Bf16) * tile_count *
                                             (tiles + std::size_t{1} * blocks * (comm.size() + 1)));
  const Product product = {
      rank.buffer<Bf16>(std::size_t{m} * k, [&](std::size_t i) { return operand(comm.rank(), i); }),
      rank.buffer<Bf16>(std::size_t{n} * k,
                        [&](std::size_t i) { return operand(comm.rank() + 1, i); }),
      device::WindowPointer<Bf16>(c.handle()), device::WindowPointer<Bf16>(inbox.handle())};
  const std::span result = c.span<Bf16>(std::size_t{m} * n);
  const auto launcher = [&](auto kernel) {
    example::check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
    return [&, kernel] {
      kernel<<<blocks, block_threads, sizeof(Shared), rank.stream>>>(channels.handle(), product);
    };
  };
  const auto overlapped = launcher(product_kernel<true>);
  const auto plain = launcher(product_kernel<false>);

  const float overlapped_time = time(rank, overlapped);
  const std::vector<Bf16> overlapped_result = rank.read(result.data(), result.size());
  const float plain_time = time(rank, plain);
  float separate_time = INFINITY;
  for (const int limit : {16, 32, blocks}) {
    separate_time = std::min(separate_time, time(rank, [&] {
                               plain();
                               comm.all_reduce(result, kingpost::Op::sum,
                                               {.stream = rank.stream, .max_blocks = limit});
                             }));
  }
  if (comm.rank() == 0) {
    std::printf(
        "%d ranks of %d blocks on %s, %d x %d x %d: product alone %.0f us, then all_reduce %.0f "
        "us, overlapped %.0f us\n",
        comm.size(), blocks, gpu.name, m, n, k, plain_time, separate_time, overlapped_time);
  }
  return has_product(overlapped_result, comm.size()) &&
         rank.read(result.data(), result.size()) == overlapped_result;
}

}  // namespace

int main() {
  int status = EXIT_SUCCESS;
  for (const int ranks : {2, 4, 8})
    status |= example::run(ranks, run_rank, {.timeout = kingpost::Seconds(10), .max_blocks = 128});
  return status;
}

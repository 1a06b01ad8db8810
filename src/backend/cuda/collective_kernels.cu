// The collectives' kernels for the reducer at KINGPOST_REDUCER_INDEX.
#include "backend/cuda/atoms.cuh"
#include "backend/cuda/unguarded.cuh"
#include "kingpost/protocol/streaming.hpp"
#include "tuning/reducers.hpp"

namespace kingpost::detail {

// Two blocks of a packet kernel fit on an SM, so the next call can become resident beside this one.

template <class Reducer, int Ranks, bool Aligned>
__global__ __launch_bounds__(kernel_block_threads, 2) void one_pass_kernel(
    const __grid_constant__ PacketArguments arguments) {
  OnePass<Ranks, Reducer, BlockTeam, Aligned>(arguments.workspace, arguments.call, arguments.route,
                                              {})
      .run();
}

template <class Reducer, int Ranks>
__global__ __launch_bounds__(kernel_block_threads, 2) void unguarded_kernel(
    const __grid_constant__ PacketArguments arguments) {
  UnguardedOnePass<Ranks, Reducer>(arguments.workspace, arguments.call, arguments.route, {}).run();
}

template <class Reducer, int Sources, int CombinedRows, bool Aligned>
__global__ __launch_bounds__(kernel_block_threads, 2) void unrolled_packet_kernel(
    const __grid_constant__ PacketArguments arguments) {
  run_packets<Packets<ShortRoute, 4, Sources, CombinedRows, PlainBuffers, Aligned>>(
      arguments.workspace, arguments.call, arguments.route, BlockTeam(),
      Reducer(arguments.call.reduction));
}

template <class Reducer>
__global__ __launch_bounds__(kernel_block_threads, 2) void general_packet_kernel(
    const __grid_constant__ PacketArguments arguments) {
  const Flow flow(arguments.call, arguments.workspace.rank, arguments.call.plan.relayed);
  run_packets<GeneralPackets<>>(arguments.workspace, arguments.call, flow, BlockTeam(),
                                Reducer(arguments.call.reduction));
}

template <class Reducer, class Atom, int Counts>
__global__ __launch_bounds__(kernel_block_threads, 1) void streaming_kernel(
    const __grid_constant__ StreamingArguments<Counts> arguments) {
  if constexpr (is_compiled<Atom>) {
    __shared__ alignas(StreamingScratch) std::byte scratch[sizeof(StreamingScratch)];
    Atom atom = make_atom<Atom>();
    Streaming(arguments.workspace, arguments.call, arguments.lists, arguments.embedded_counts,
              BlockTeam(), Reducer(arguments.call.reduction), atom,
              *reinterpret_cast<StreamingScratch*>(scratch))
        .run();
  }
}

template <class Reducer, int Counts>
__global__ __launch_bounds__(kernel_block_threads, 1) void packing_kernel(
    const __grid_constant__ StreamingArguments<Counts> arguments) {
  __shared__ alignas(StreamingScratch) std::byte scratch[sizeof(StreamingScratch)];
  auto atom =
      make_atom<PackingAtom>(packing_in(arguments.workspace, arguments.call.signature.type));
  Streaming(arguments.workspace, arguments.call, arguments.lists, arguments.embedded_counts,
            BlockTeam(), Reducer(arguments.call.reduction), atom,
            *reinterpret_cast<StreamingScratch*>(scratch))
      .run();
}

namespace {

template <class Reducer, int Counts>
const void* find_packing_kernel() {
  if constexpr (can_pack<Reducer>()) {
    return entry(packing_kernel<Reducer, Counts>);
  } else {
    return nullptr;
  }
}

template <class Reducer, bool Aligned>
ReducerKernels::PacketKernels packet_kernels() {
  using Row = std::array<const void*, 3>;
  const auto always = [](const void* kernel) { return Row{kernel, kernel, kernel}; };
  const Row general = always(entry(general_packet_kernel<Reducer>));
  if constexpr (!Reducer::is_common) {
    return {general, general, general, general};
  } else {
    const Row one_pass = {entry(one_pass_kernel<Reducer, 2, Aligned>),
                          entry(one_pass_kernel<Reducer, 4, Aligned>),
                          entry(one_pass_kernel<Reducer, 8, Aligned>)};
    if constexpr (Reducer::reduces) {
      const Row unguarded = {entry(unguarded_kernel<Reducer, 2>),
                             entry(unguarded_kernel<Reducer, 4>),
                             entry(unguarded_kernel<Reducer, 8>)};
      return {one_pass,
              Row{entry(unrolled_packet_kernel<Reducer, 2, 4, Aligned>),
                  entry(unrolled_packet_kernel<Reducer, 4, 2, Aligned>),
                  entry(unrolled_packet_kernel<Reducer, 8, 1, Aligned>)},
              general, Aligned ? unguarded : one_pass};
    } else {
      return {one_pass, always(entry(unrolled_packet_kernel<Reducer, 1, 4, Aligned>)), general,
              one_pass};
    }
  }
}

template <class Reducer, int Counts>
KernelsByAtom streaming_kernels() {
  return {entry(streaming_kernel<Reducer, RegisterAtom, Counts>),
          entry(streaming_kernel<Reducer, CpAsyncAtom, Counts>),
          entry(streaming_kernel<Reducer, BulkAtom, Counts>)};
}

}  // namespace

template <std::size_t Index>
ReducerKernels reducer_kernels() {
  using Reducer = ReducerAt<Index>;
  // A reduction has one list of counts.
  constexpr int most_counts = Reducer::reduces ? few_counts : all_counts;
  return {
      packet_kernels<Reducer, true>(),
      packet_kernels<Reducer, false>(),
      streaming_kernels<Reducer, few_counts>(),
      streaming_kernels<Reducer, most_counts>(),
      {find_packing_kernel<Reducer, few_counts>(), find_packing_kernel<Reducer, most_counts>()}};
}

template ReducerKernels reducer_kernels<KINGPOST_REDUCER_INDEX>();

}  // namespace kingpost::detail

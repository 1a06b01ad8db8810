// Performs a script's steps through a Port. It compiles for the CPU and the GPU.
#pragma once

#include <utility>

#include "device/script.hpp"

namespace kingpost::test {

template <DataType Type>
struct Stored {
  alignas(size_of(Type)) std::byte bytes[size_of(Type)];
};

}  // namespace kingpost::test

template <kingpost::DataType Type>
struct kingpost::DataTypeOf<kingpost::test::Stored<Type>> : DataTypeConstant<Type> {};

namespace kingpost::test {

using device::Status;

/// A block's shared memory.
template <Repertoire>
struct Stage {
  const void* sources[max_ranks];
  alignas(16) std::byte tile[shared_tile_bytes];
};

template <>
struct Stage<Repertoire::collectives> {
  device::CollectiveScratch scratch;
  float value;
};

template <class T, class Operator, class Port, class AnyStage>
KINGPOST_INLINE Status reduce_list(Port& port, const Step& step, AnyStage& stage) {
  const auto** const sources = reinterpret_cast<const T**>(stage.sources);
  for (int i = port.team().thread(); i < step.peer; i += port.team().threads()) {
    sources[i] = static_cast<const T*>(step.from) + i * step.stride;
  }
  return port.reduce(static_cast<T*>(step.to), sources, step.peer, step.count, Operator());
}

template <class Port>
KINGPOST_INLINE Status perform(Port& port, const Step& step, Stage<Repertoire::primitives>& stage) {
  auto* const to = static_cast<std::byte*>(step.to);
  const auto* const from = static_cast<const std::byte*>(step.from);
  const auto in_window = device::WindowPointer<std::byte>(step.window) + step.index;
  const device::Tile& tile = step.tile;
  switch (step.verb) {
    case Verb::copy:
      return port.copy(to, from, step.count);
    case Verb::copy_tile:
      return port.copy(to, from, tile);
    case Verb::put:
      return port.put(step.peer, in_window, from, step.count);
    case Verb::put_tile:
      return port.put(step.peer, in_window, from, tile);
    case Verb::get:
      return port.get(step.peer, to, in_window, step.count);
    case Verb::get_tile:
      return port.get(step.peer, to, in_window, tile);
    case Verb::put_signal:
      return port.put_signal(step.peer, step.channel, in_window, from, step.count);
    case Verb::start:
      return port.start(step.peer, step.channel, in_window, from, tile);
    case Verb::start_from_shared:
      port.copy(stage.tile, from, (tile.rows - 1) * tile.from_pitch + tile.columns);
      return port.start(step.peer, step.channel, in_window, stage.tile, tile);
    case Verb::store_at_address: {
      std::byte* const remote = port.address(step.peer, in_window, step.count);
      if (remote == nullptr) return Status::out_of_range;
      for (std::size_t i = port.team().thread(); i < step.count; i += port.team().threads())
        remote[i] = from[i];
      return Status::ok;
    }
    case Verb::reduce_list:
      return reduce_list<float, device::Sum>(port, step, stage);
    case Verb::reduce_window:
      return port.reduce(static_cast<float*>(step.to),
                         device::WindowPointer<const float>(step.window) + step.index, step.count);
    case Verb::signal:
      return port.signal(step.peer, step.channel);
    case Verb::wait:
      return port.wait(step.peer, step.channel);
    case Verb::barrier:
      return port.barrier(step.channel);
    default:
      Status status = Status::pending;
      do {
        status = port.test(step.peer, step.channel);
      } while (status == Status::pending && step.verb == Verb::test_until_taken);
      return status;
  }
}

template <class Port>
KINGPOST_INLINE Status perform(Port& port, const Step& step,
                               Stage<Repertoire::collectives>& stage) {
  auto* const out = static_cast<float*>(step.to);
  const auto* const x = step.verb == Verb::all_reduce_from_shared
                            ? &stage.value
                            : static_cast<const float*>(step.from);
  const device::WindowPointer<float> window(step.window);
  const device::Parts parts(step.count, step.stride);
  auto& scratch = stage.scratch;
  switch (step.verb) {
    case Verb::all_gather:
      return port.all_gather(step.channel, scratch, x, out, parts);
    case Verb::reduce_scatter:
      return port.reduce_scatter(step.channel, scratch, x, out, parts);
    case Verb::all_to_all:
      return port.all_to_all(step.channel, scratch, x, out, parts);
    case Verb::broadcast:
      return port.broadcast(step.channel, scratch, out, step.count, step.peer);
    case Verb::reduce:
      return port.reduce(step.channel, scratch, x, out, step.count, step.peer);
    case Verb::gather:
      return port.gather(step.channel, scratch, x, out, parts, step.peer);
    case Verb::scatter:
      return port.scatter(step.channel, scratch, x, out, parts, step.peer);
    case Verb::declared_copy:
      return port.run(step.declaration, step.channel, scratch, window + step.index,
                      window + step.out_index, parts);
    case Verb::declared_sum:
      return port.run(step.declaration, step.channel, scratch, window + step.index,
                      window + step.out_index, parts, device::Sum());
    default:
      return port.all_reduce(step.channel, scratch, x, out, step.count);
  }
}

template <std::size_t Index>
inline constexpr DataType type_at = typed_reductions[Index].type;
template <std::size_t Index>
inline constexpr Op op_at = typed_reductions[Index].op;
inline constexpr std::size_t typed_count = typed_reductions.size();

template <DataType Type>
using ElementOf =
    std::conditional_t<Type == DataType::int8, std::int8_t,
                       std::conditional_t<Type == DataType::int64, std::int64_t, Stored<Type>>>;

template <std::size_t Index = 0, class Port>
KINGPOST_INLINE Status perform(Port& port, const Step& step, Stage<Repertoire::types>& stage) {
  if constexpr (Index + 1 < typed_count) {
    if (step.index != Index) return perform<Index + 1>(port, step, stage);
  }
  return reduce_list<ElementOf<type_at<Index>>, device::BuiltIn<op_at<Index>>>(port, step, stage);
}

template <class Port, class AnyStage>
KINGPOST_INLINE void perform_script(Port& port, const Script& script, int block, AnyStage& stage) {
  KINGPOST_NO_UNROLL
  for (int index = block * script.steps_a_block; index < (block + 1) * script.steps_a_block;
       ++index) {
    const Status status = perform(port, script.steps[index], stage);
    detail::fetch_or(script.outcomes + index, std::uint64_t{1} << static_cast<int>(status));
  }
}

}  // namespace kingpost::test

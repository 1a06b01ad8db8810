// Tests of the device API are scripts of calls, which a team of any kind performs in a kernel, or
// on a CPU thread.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kingpost/device.cuh"

namespace kingpost::test {

/// Copies move bytes. Everything else works on floats, unless it says otherwise.
enum class Verb : std::uint8_t {
  copy,
  copy_tile,
  put,
  put_tile,
  get,
  get_tile,
  put_signal,
  start,
  /// Copies the tile into shared memory, and starts it from there.
  start_from_shared,
  /// Through `address`. The status is out_of_range if that is null.
  store_at_address,
  /// Of `peer` buffers that lie `stride` elements apart.
  reduce_list,
  reduce_window,
  signal,
  wait,
  test,
  test_until_taken,
  barrier,

  // Collectives. `peer` is the root.
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  broadcast,
  reduce,
  gather,
  scatter,
  /// On the window's elements from `index` and `out_index`.
  declared_copy,
  declared_sum,
  /// With the input in shared memory.
  all_reduce_from_shared,

  /// As reduce_list, with `typed_reductions[index]`.
  reduce_typed,
};

struct TypedReduction {
  DataType type;
  Op op;
};

inline constexpr auto typed_reductions =
    std::to_array<TypedReduction>({{DataType::bfloat16, Op::sum},
                                   {DataType::bfloat16, Op::avg},
                                   {DataType::float16, Op::max},
                                   {DataType::float64, Op::avg},
                                   {DataType::float8_e4m3, Op::sum},
                                   {DataType::int8, Op::min},
                                   {DataType::uint32, Op::prod},
                                   {DataType::int64, Op::avg}});

inline constexpr std::size_t shared_tile_bytes = 2048;

struct Step {
  Verb verb;
  int peer = 0;
  int channel = 0;
  void* to = nullptr;
  const void* from = nullptr;
  WindowHandle window = {};
  std::size_t index = 0;
  std::size_t out_index = 0;
  std::size_t count = 0;
  std::size_t stride = 0;
  device::Tile tile = {};
  experimental::Declaration declaration = {};
};

enum class TeamKind : std::uint8_t { thread, warp, warps, block, warps_beyond_the_block };
enum class AtomChoice : std::uint8_t { usual, cp_async, bulk };

struct Cast {
  TeamKind team;
  AtomChoice atom = AtomChoice::usual;
};

/// What a kernel gets. Block b performs the `steps_a_block` steps from `b * steps_a_block` on.
struct Script {
  device::Handle handle;
  const Step* steps;
  int steps_a_block;
  int blocks;
  /// For each step, a bit for every Status that some thread got.
  std::uint64_t* outcomes;
};

/// Set in a first outcome if the block's other threads waited in vain for the team to end.
inline constexpr std::uint64_t bystanders_held_up = std::uint64_t{1} << 63;

/// Kernels are compiled for one of these sets of verbs.
enum class Repertoire : std::uint8_t { primitives, collectives, types };

void perform_on_cpu(Repertoire repertoire, const Script& script);
/// The kernel's address, or null if there is none for that cast.
const void* primitives_kernel(Cast cast);
const void* collectives_kernel(Cast cast);
const void* types_kernel(Cast cast);

}  // namespace kingpost::test

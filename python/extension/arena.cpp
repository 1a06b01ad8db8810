#include "arena.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "arguments.hpp"
#include "window_array.hpp"

namespace kingpost::python {
namespace {

/// What torch promises of its own blocks.
constexpr std::size_t alignment_bytes = 512;

/// Any thread may use it, and it never needs the GIL: torch calls it with its own lock held.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  explicit Arena(Window window) : window_(std::move(window)) {}

  [[nodiscard]] const Window& window() const { return window_; }
  [[nodiscard]] std::byte* base() const { return static_cast<std::byte*>(window_.data()); }

  /// The offset of the first gap that fits. The arena lives until its last piece is given back.
  std::optional<std::size_t> take(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    bytes = std::max<std::size_t>(bytes, 1);
    std::size_t offset = 0;
    for (const auto& [start, piece] : pieces_) {
      if (start - offset >= bytes) break;
      offset = (start + piece.bytes + alignment_bytes - 1) / alignment_bytes * alignment_bytes;
    }
    if (offset > window_.bytes() || bytes > window_.bytes() - offset) return std::nullopt;
    pieces_.emplace(offset, Piece{bytes, shared_from_this()});
    return offset;
  }

  void give_back(std::size_t offset) {
    const std::shared_ptr<Arena> outlives_lock = shared_from_this();
    const std::scoped_lock lock(mutex_);
    pieces_.erase(offset);
  }

  [[nodiscard]] std::size_t used_bytes() {
    const std::scoped_lock lock(mutex_);
    std::size_t total = 0;
    for (const auto& [start, piece] : pieces_) total += piece.bytes;
    return total;
  }

 private:
  struct Piece {
    std::size_t bytes;
    std::shared_ptr<Arena> arena;
  };

  Window window_;
  std::mutex mutex_;
  std::map<std::size_t, Piece> pieces_;
};

/// torch's callbacks take no argument of the caller's, so each arena needs a pair of its own.
class Slots {
 public:
  static constexpr std::size_t limit = 64;

  /// Never destroyed, since torch may free memory while the process exits.
  static Slots& instance() {
    static auto* const slots = new Slots;
    return *slots;
  }

  std::size_t assign(const std::shared_ptr<Arena>& arena) {
    const std::scoped_lock lock(mutex_);
    for (std::size_t slot = 0; slot < limit; ++slot) {
      if (!arenas_[slot].expired()) continue;
      arenas_[slot] = arena;
      return slot;
    }
    throw Error(
        join("a process has at most ", limit, " allocators; drop some, with their tensors"));
  }

  std::shared_ptr<Arena> find(std::size_t slot) {
    const std::scoped_lock lock(mutex_);
    return arenas_[slot].lock();
  }

 private:
  std::mutex mutex_;
  std::array<std::weak_ptr<Arena>, limit> arenas_;
};

template <std::size_t Slot>
void* allocate(std::size_t bytes, int gpu, CUstream_st* /*stream*/) {
  const std::shared_ptr<Arena> arena = Slots::instance().find(Slot);
  if (!arena || arena->window().device().index() != gpu) return nullptr;
  const std::optional<std::size_t> offset = arena->take(bytes);
  return offset ? arena->base() + *offset : nullptr;
}

template <std::size_t Slot>
void release(void* piece, std::size_t /*bytes*/, int /*gpu*/, CUstream_st* /*stream*/) {
  const std::shared_ptr<Arena> arena = Slots::instance().find(Slot);
  if (arena) arena->give_back(static_cast<std::byte*>(piece) - arena->base());
}

template <std::size_t... Slot>
nb::tuple callbacks_of(std::size_t slot, std::index_sequence<Slot...> /*all*/) {
  return nb::make_tuple(reinterpret_cast<std::uintptr_t>(std::array{&allocate<Slot>...}[slot]),
                        reinterpret_cast<std::uintptr_t>(std::array{&release<Slot>...}[slot]));
}

/// The object behind kingpost._core.Arena.
struct Handle {
  explicit Handle(const Window& window) : arena(std::make_shared<Arena>(window)) {}

  std::shared_ptr<Arena> arena;
};

WindowArray take(const Handle& self, std::size_t bytes) {
  Arena& arena = *self.arena;
  const std::optional<std::size_t> offset = arena.take(bytes);
  if (!offset) {
    PyErr_SetString(PyExc_MemoryError, join("no room for ", bytes, " bytes in an allocator of ",
                                            arena.window().bytes(), ", of which ",
                                            arena.used_bytes(), " are in use: make a larger one")
                                           .c_str());
    throw nb::python_error();
  }
  const std::shared_ptr<Arena> claim(&arena,
                                     [start = *offset](Arena* own) { own->give_back(start); });
  return WindowArray(arena.window(), {static_cast<std::int64_t>(bytes)},
                     *element_type_named("uint8"), *offset)
      .holding(claim);
}

nb::tuple callbacks(const Handle& self) {
  return callbacks_of(Slots::instance().assign(self.arena),
                      std::make_index_sequence<Slots::limit>());
}

}  // namespace

void bind_arena(nb::module_& module) {
  nb::class_<Handle>(module, "Arena")
      .def(nb::init<const Window&>(), nb::arg("window"))
      .def_prop_ro(
          "address",
          [](const Handle& self) { return reinterpret_cast<std::uintptr_t>(self.arena->base()); })
      .def_prop_ro("used_bytes", [](const Handle& self) { return self.arena->used_bytes(); })
      .def("take", &take, nb::arg("nbytes"), "Bytes that are given back when their last view goes.")
      .def("callbacks", &callbacks,
           "The addresses of two C functions for torch's pluggable allocator. Call it once.");
}

}  // namespace kingpost::python

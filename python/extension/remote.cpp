// kingpost.RemoteWindow and kingpost.CoherentRegion.
#include <array>
#include <atomic>

#include "borrowed_array.hpp"
#include "endpoint.hpp"

namespace kingpost::python {
namespace {

std::size_t to_offset(nb::handle offset, const char* name = "offset") {
  return to_integer<std::size_t>(offset, name);
}

/// Any 64 bits, given as a signed or an unsigned number.
std::uint64_t to_word(nb::handle number, const char* name) {
  std::uint64_t word = 0;
  return nb::try_cast(number, word) ? word : static_cast<std::uint64_t>(to_int64(number, name));
}

/// These calls have no stream, so they first wait for the one that an array's framework is using.
Device settled_device(const BorrowedArray& array, nb::handle object, Device device) {
  if (array.on_host()) return Device::cpu();
  if (device.is_cuda()) nb::module_::import_("kingpost._frameworks").attr("synchronize")(object);
  return device;
}

/// Runs `work(array)` without the GIL.
template <class Work>
void with_input(nb::handle x, Device device, Work work) {
  const BorrowedArray array(x, "x");
  const ConstArray elements = array.input(settled_device(array, x, device));
  without_gil([&] { work(elements); });
}

template <class Work>
nb::object with_output(nb::handle out, Device device, Work work) {
  const BorrowedArray array(out, "out");
  const Array elements = array.output(settled_device(array, out, device));
  without_gil([&] { work(elements); });
  return nb::borrow(out);
}

struct Remote {
  RemoteWindow window;
  Device device;
};

void put(const Remote& self, nb::handle x, nb::handle peer, nb::handle offset) {
  const int target = to_integer<int>(peer, "peer");
  const std::size_t place = to_offset(offset);
  with_input(x, self.device,
             [&](ConstArray elements) { self.window.put(elements, target, place); });
}

void put_signal(const Remote& self, nb::handle x, nb::handle peer, nb::handle offset,
                nb::handle signal_offset) {
  const int target = to_integer<int>(peer, "peer");
  const std::size_t place = to_offset(offset);
  const std::size_t signal = to_offset(signal_offset, "signal_offset");
  with_input(x, self.device,
             [&](ConstArray elements) { self.window.put_signal(elements, target, place, signal); });
}

nb::object get(const Remote& self, nb::handle out, nb::handle peer, nb::handle offset) {
  const int target = to_integer<int>(peer, "peer");
  const std::size_t place = to_offset(offset);
  return with_output(out, self.device,
                     [&](Array elements) { self.window.get(elements, target, place); });
}

std::uint64_t wait(const Remote& self, nb::handle offset, nb::handle value) {
  const std::size_t place = to_offset(offset);
  const std::uint64_t least = to_word(value, "value");
  return without_gil([&] { return self.window.wait(place, least); });
}

template <auto Atomic>
std::uint64_t atomic(const Remote& self, nb::handle peer, nb::handle offset, nb::handle value) {
  const int target = to_integer<int>(peer, "peer");
  const std::size_t place = to_offset(offset);
  const std::uint64_t operand = to_word(value, "value");
  return without_gil([&] { return (self.window.*Atomic)(target, place, operand); });
}

std::uint64_t compare_exchange(const Remote& self, nb::handle peer, nb::handle offset,
                               nb::handle expected, nb::handle value) {
  const int target = to_integer<int>(peer, "peer");
  const std::size_t place = to_offset(offset);
  const std::array words = {to_word(expected, "expected"), to_word(value, "value")};
  return without_gil(
      [&] { return self.window.compare_exchange(target, place, words[0], words[1]); });
}

/// A second thread that enters during a call gets an exception instead of a data race.
class SharedRegion {
 public:
  SharedRegion(CoherentRegion region, Device on) : device(on), region_(std::move(region)) {}

  const Device device;

  [[nodiscard]] const CoherentRegion& shape() const { return region_; }

  template <class Work>
  auto exclusive(Work work) {
    if (in_call_->exchange(true))
      throw std::runtime_error("the region is already in a call: use it from one thread at a time");
    const std::shared_ptr<void> leave(nullptr, [this](void*) { *in_call_ = false; });
    return work(region_);
  }

  template <auto Step>
  void step() {
    without_gil([&] { exclusive([](CoherentRegion& region) { (region.*Step)(); }); });
  }

 private:
  CoherentRegion region_;
  std::unique_ptr<std::atomic<bool>> in_call_ = std::make_unique<std::atomic<bool>>();
};

nb::object read(SharedRegion& self, nb::handle out, nb::handle offset) {
  const std::size_t place = to_offset(offset);
  return with_output(out, self.device, [&](Array elements) {
    self.exclusive([&](CoherentRegion& region) { region.read(elements, place); });
  });
}

void write(SharedRegion& self, nb::handle x, nb::handle offset) {
  const std::size_t place = to_offset(offset);
  with_input(x, self.device, [&](ConstArray elements) {
    self.exclusive([&](CoherentRegion& region) { region.write(elements, place); });
  });
}

nb::object region_stats(SharedRegion& self) {
  const RegionStats stats =
      self.exclusive([](const CoherentRegion& region) { return region.stats(); });
  return nb::module_::import_("kingpost._records")
      .attr("RegionStats")(stats.hits, stats.fetches, stats.invalidations, stats.write_backs);
}

void bind_remote_window(nb::module_& module) {
  const auto peer = required("peer");
  const auto offset = required("offset");
  nb::class_<Remote>(module, "RemoteWindow",
                     "One-sided access to a window on any host. Offsets are in bytes. Calls run at "
                     "once, and any thread may make them.")
      .def(
          "nbytes",
          [](const Remote& self, nb::handle rank) {
            return self.window.bytes(to_integer<int>(rank, "peer"));
          },
          peer, "The size of a rank's share.")
      .def("put", &put, required("x"), peer, offset,
           "Returns when `x` may be changed. The bytes may still be on their way.")
      .def("put_signal", &put_signal, required("x"), peer, offset, required("signal_offset"),
           "A put, and then 1 is added to the peer's 64-bit word at `signal_offset`.")
      .def("get", &get, required("out"), peer, offset, "Fills `out` and returns it.")
      .def(
          "flush", [](const Remote& self) { without_gil([&] { self.window.flush(); }); },
          "Returns when this rank's earlier puts have been written on all peers.")
      .def("wait", &wait, offset, required("value"),
           "Waits until this rank's own 64-bit word is at least `value`, and returns the word.")
      .def("fetch_add", &atomic<&RemoteWindow::fetch_add>, peer, offset, required("value"),
           "Adds to a 64-bit word. Atomics return its old value, without a sign.")
      .def("exchange", &atomic<&RemoteWindow::exchange>, peer, offset, required("value"),
           "Replaces a 64-bit word.")
      .def("compare_exchange", &compare_exchange, peer, offset, required("expected"),
           required("value"), "Replaces a 64-bit word if it is `expected`.");
}

void bind_region(nb::module_& module) {
  nb::class_<SharedRegion>(module, "CoherentRegion",
                           "An array that all ranks share. A rank sees the writes that another "
                           "released before it acquired. Offsets are in bytes.")
      .def_prop_ro("nbytes", [](const SharedRegion& self) { return self.shape().bytes(); })
      .def(
          "home",
          [](const SharedRegion& self, nb::handle offset) {
            return self.shape().home(to_offset(offset));
          },
          required("offset"), "The rank that keeps the granule with that byte.")
      .def("read", &read, required("out"), required("offset"), "Fills `out` and returns it.")
      .def("write", &write, required("x"), required("offset"))
      .def("release", &SharedRegion::step<&CoherentRegion::release>,
           "Sends this rank's writes home.")
      .def("acquire", &SharedRegion::step<&CoherentRegion::acquire>,
           "Drops the cached granules that others have changed.")
      .def("lock", &SharedRegion::step<&CoherentRegion::lock>,
           "Takes the region's lock, and acquires.")
      .def("unlock", &SharedRegion::step<&CoherentRegion::unlock>,
           "Releases, and gives the lock back.")
      .def("barrier", &SharedRegion::step<&CoherentRegion::barrier>,
           "Collective. Releases, waits for all ranks, and acquires.")
      .def("stats", &region_stats, "This rank's counts of granules.");
}

Remote expose(Endpoint& self, nb::handle window) {
  if (!nb::isinstance<Window>(window))
    refuse_type("window must be a kingpost.Window, not ", class_name(window));
  const auto own = nb::cast<Window>(window);
  return {self.exclusive([&](Communicator& communicator) { return communicator.expose(own); }),
          self.device()};
}

SharedRegion region(Endpoint& self, nb::handle nbytes, nb::handle cache_bytes) {
  const std::size_t bytes = to_offset(nbytes, "nbytes");
  const std::size_t cache = to_offset(cache_bytes, "cache_bytes");
  return {
      self.exclusive([&](Communicator& communicator) { return communicator.region(bytes, cache); }),
      self.device()};
}

}  // namespace

void bind_remote(nb::module_& module, nb::class_<Endpoint>& type) {
  bind_remote_window(module);
  bind_region(module);
  type.def("expose", &expose, required("window"),
           "Collective. Opens a window to one-sided access from every rank.")
      .def("region", &region, required("nbytes"), nb::kw_only(),
           nb::arg("cache_bytes") = default_cache_bytes,
           "Collective. Returns a zeroed array in host memory that all ranks share.");
}

}  // namespace kingpost::python

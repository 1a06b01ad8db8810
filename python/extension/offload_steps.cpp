// Quantised weights and experts for kingpost.offload, on the terms of offload.cpp. A `gpu` of -1
// stands for the CPU.
#include "offload_steps.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <vector>

#include "address.hpp"
#include "borrowed_array.hpp"
#include "endpoint.hpp"
#include "input_faults.hpp"
#include "offload/encoder.hpp"
#include "offload/step_calls.hpp"

namespace kingpost::python {
namespace {

using namespace detail::offload;
using Unlocked = nb::call_guard<ReleasedGil>;

Site site_of(int gpu, Address stream) { return {gpu, at<CUstream_st>(stream)}; }

void bind_matrices(nb::module_& module) {
  nb::enum_<Scheme>(module, "OffloadScheme")
      .value("sixteen_bits", Scheme::sixteen_bits)
      .value("fp8", Scheme::fp8)
      .value("mxfp4", Scheme::mxfp4)
      .value("int4", Scheme::int4);
  nb::class_<Layout>(module, "OffloadLayout")
      .def("__init__",
           [](Layout* self, nb::handle dtype, Scheme scheme, int rows, int columns, int group) {
             new (self) Layout{to_element_type(dtype).type, scheme, rows, columns, group};
           })
      .def_prop_ro("block_bytes", &Layout::block_bytes)
      .def("strip_bytes", &Layout::strip_bytes);
  module.def(
      "offload_arrange",
      [](Layout layout, int rows, Address codes, Address scales, Address out) {
        layout.rows = rows;
        arrange(layout, at<std::uint8_t>(codes), at(scales), at(out));
      },
      Unlocked());
  module.def(
      "offload_fetch",
      [](Address to, Address from, std::size_t bytes, int gpu, Address stream) {
        fetch(at(to), at(from), bytes, site_of(gpu, stream));
      },
      Unlocked());
  module.def(
      "offload_multiply",
      [](const Layout& layout, const Strips& strips, Address x, int tokens, Address bias,
         Address out, int gpu, Address stream) {
        multiply(layout, strips, at<std::uint16_t>(x), tokens, at<std::uint16_t>(bias),
                 at<std::uint16_t>(out), site_of(gpu, stream));
      },
      Unlocked());
  module.def(
      "offload_expand",
      [](const Layout& layout, const Strips& strips, Address out, int gpu, Address stream) {
        expand(layout, strips, at<std::uint16_t>(out), site_of(gpu, stream));
      },
      Unlocked());
}

void bind_experts(nb::module_& module) {
  module.attr("OFFLOAD_EXPERT_LIMIT") = expert_limit;
  nb::enum_<Gating>(module, "OffloadGating")
      .value("silu", Gating::silu)
      .value("gelu_tanh", Gating::gelu_tanh)
      .value("clamped_swiglu", Gating::clamped_swiglu);
  nb::class_<ExpertMatrix>(module, "OffloadExpertMatrix")
      .def("__init__",
           [](ExpertMatrix* self, Address host, std::uint32_t bytes, std::uint32_t block_bytes,
              std::uint32_t spills, std::uint32_t bias, std::uint32_t order) {
             new (self) ExpertMatrix{at(host), bytes, block_bytes, spills, bias, order};
           });
  module.def("offload_directory_bytes", &directory_bytes);
  module.def("offload_write_directory",
             [](const std::vector<ExpertMatrix>& matrices, int slots, Address out) {
               write_directory(matrices, slots, at(out));
             });
  module.attr("OFFLOAD_GUESS_BYTES") = sizeof(Guess);
  nb::class_<Ahead>(module, "OffloadAhead")
      .def("__init__", [](Ahead* self, Address guess, Address chunks, std::uint32_t bytes) {
        new (self) Ahead{at<Guess>(guess), at(chunks), bytes / chunk_bytes};
      });
  nb::class_<Router>(module, "OffloadRouter")
      .def("__init__",
           [](Router* self, bool has_floats, Address weight, Address bias, Address correction) {
             new (self) Router{has_floats, at(weight), at(bias), at<float>(correction)};
           });
  nb::class_<ExpertLayer>(module, "OffloadExperts")
      .def("__init__",
           [](ExpertLayer* self, const Layout& first, const Layout& second, int experts,
              Address directory, Address cache, int slots, std::array<std::size_t, 2> room,
              std::size_t staging_bytes, Gating gating, float alpha, float limit) {
             new (self) ExpertLayer{{first, second},
                                    experts,
                                    at<CacheHeader>(directory),
                                    at(cache),
                                    slots,
                                    {room[0], room[1]},
                                    staging_bytes,
                                    gating,
                                    alpha,
                                    limit};
           })
      .def("workspace_bytes", &workspace_bytes)
      .def(
          "guess",
          [](const ExpertLayer& self, const Router& router, Address x, int picks,
             const Ahead& ahead, int gpu, Address stream) {
            guess_experts({self, router, at<std::uint16_t>(x), picks, ahead.guess},
                          site_of(gpu, stream));
          },
          Unlocked())
      .def(
          "read_ahead",
          [](const ExpertLayer& self, const Ahead& ahead, int gpu, Address stream) {
            read_experts_ahead(self, ahead, site_of(gpu, stream));
          },
          Unlocked())
      .def("run", [](const ExpertLayer& self, int tokens, int picks, Address x, Address ids,
                     Address weights, bool weights_are_floats, Address out, Address workspace,
                     const Ahead& ahead, Address arrived, int gpu, Address stream) {
        const Site site = site_of(gpu, stream);
        const ExpertBuffers buffers = {
            tokens,
            picks,
            at<std::uint16_t>(x),
            at<std::int64_t>(ids),
            at(weights),
            weights_are_floats,
            at<std::uint16_t>(out),
            gpu < 0 ? detail::InputAlarm() : input_alarm(gpu, site.stream)};
        without_gil([&] {
          run_experts(self, buffers, at(workspace), ahead, at<CUevent_st>(arrived), site);
        });
      });
}

}  // namespace

void bind_offload_steps(nb::module_& module) {
  bind_matrices(module);
  bind_experts(module);
}

}  // namespace kingpost::python

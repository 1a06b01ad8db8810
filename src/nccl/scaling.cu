#include "nccl/scaling.hpp"

namespace kingpost::nccl {
namespace {

template <class Stored>
struct alignas(16) Vector {
  static constexpr std::size_t count = 16 / sizeof(Stored);
  Stored elements[count];
};

template <class Format>
__global__ void scale(const Scaling scaling) {
  using Stored = typename Format::Stored;
  detail::await_previous_kernel();
  // The collective that follows waits in turn, and this kernel waits for nobody.
  detail::admit_next_kernel();
  const Multiplier<Format> multiply(scaling.factor);
  const Stored* const source =
      static_cast<const Stored*>(scaling.source) + blockIdx.y * scaling.stride_count;
  Stored* const destination =
      static_cast<Stored*>(scaling.destination) + blockIdx.y * scaling.count;
  const std::size_t thread = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const std::size_t threads = std::size_t{gridDim.x} * blockDim.x;

  const bool aligned = (detail::address_of(source) | detail::address_of(destination)) % 16 == 0;
  const std::size_t vectors = aligned ? scaling.count / Vector<Stored>::count : 0;
  for (std::size_t i = thread; i < vectors; i += threads) {
    Vector<Stored> vector = reinterpret_cast<const Vector<Stored>*>(source)[i];
    KINGPOST_UNROLL
    for (Stored& element : vector.elements) element = multiply(element);
    reinterpret_cast<Vector<Stored>*>(destination)[i] = vector;
  }
  for (std::size_t i = vectors * Vector<Stored>::count + thread; i < scaling.count; i += threads) {
    destination[i] = multiply(source[i]);
  }
}

struct KernelOf {
  template <class Format>
  const void* operator()(Format /*format*/) const {
    return reinterpret_cast<const void*>(&scale<Format>);
  }
};

}  // namespace

const void* scaling_kernel(DataType type) { return with_format(type, KernelOf()); }

}  // namespace kingpost::nccl

// With MISUSE defined as a number, a mistake that the compiler must explain in a few lines.
// Without, it shows that the header compiles alone.
#include "kingpost/device.cuh"

namespace device = kingpost::device;

__global__ void kernel(device::Handle handle, device::WindowPointer<float> window, float* floats,
                       short* shorts) {
  __shared__ device::CollectiveScratch scratch;
  device::Port port(handle, device::this_block());
#if MISUSE == 1
  device::Port(handle, device::this_thread()).all_reduce(0, scratch, floats, floats, 1);
#elif MISUSE == 2
  port.all_gather(0, scratch, floats, shorts, 1);
#elif MISUSE == 3
  port.all_reduce(0, scratch, shorts, shorts, 1);
#elif MISUSE == 4
  port.all_reduce(0, scratch, floats, floats, 1, kingpost::Op::sum);
#elif MISUSE == 5
  port.put(1, window, shorts, 1);
#elif MISUSE == 6
  __shared__ kingpost::experimental::AtomScratch<kingpost::experimental::BulkAtom, 1> tile;
  device::Mover mover(device::this_thread(), tile);
#else
  port.all_gather(0, scratch, shorts, shorts, 1);
  port.put(1, window, floats, 1);
#endif
}

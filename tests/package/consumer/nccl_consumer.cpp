// A program for NCCL that is linked to Kingpost instead. It runs where there is no GPU, and
// declares for itself what it would take from nccl.h.
#include <cstddef>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int ncclCommInitAll(void** comms, int size, const int* devices);
int ncclCommDestroy(void* comm);
int ncclGroupStart();
int ncclGroupEnd();
int ncclAllReduce(const void* x, void* out, std::size_t count, int type, int op, void* comm,
                  void* stream);
}
// NOLINTEND(readability-identifier-naming)

int main() {
  const int int32 = 2;
  const int sum = 0;
  void* comms[2] = {};
  int x[2] = {3, 4};
  if (ncclCommInitAll(comms, 2, nullptr) != 0) return 1;
  ncclGroupStart();
  for (int rank = 0; rank < 2; ++rank) {
    ncclAllReduce(&x[rank], &x[rank], 1, int32, sum, comms[rank], nullptr);
  }
  if (ncclGroupEnd() != 0 || x[0] != 7 || x[1] != 7) return 2;
  return ncclCommDestroy(comms[0]) + ncclCommDestroy(comms[1]);
}

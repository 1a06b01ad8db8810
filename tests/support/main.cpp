#include <gtest/gtest.h>

#include <cstdlib>

#include "support/launch.hpp"

int main(int argc, char** argv) {
  // Streams that share a hardware queue would put one rank's kernel behind another's.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  // The tests' hosts are labels on this machine.
  setenv("UCX_NET_DEVICES", "lo", 0);
  testing::InitGoogleTest(&argc, argv);
  kingpost::test::install_launch_listener();
  return RUN_ALL_TESTS();
}

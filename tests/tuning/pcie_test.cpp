#include "tuning/pcie.hpp"

#include <gtest/gtest.h>

namespace kingpost::detail {
namespace {

namespace fs = std::filesystem;

TEST(PcieRoute, FollowsTheLinksOfSysfs) {
  const fs::path root = fs::path(testing::TempDir()) / ("sysfs-" + std::to_string(getpid()));
  fs::create_directories(root / "pci/devices");
  for (const fs::path way :
       {"pci0000:17/0000:17:02.0/0000:18:00.0/0000:19:08.0/0000:1a:00.0",
        "pci0000:17/0000:17:02.0/0000:18:00.0/0000:19:10.0/0000:1b:00.0",
        "pci0000:17/0000:17:04.0/0000:3d:00.0", "pci0000:85/0000:85:02.0/0000:88:00.0"}) {
    fs::create_directories(root / "devices" / way);
    fs::create_directory_symlink(root / "devices" / way, root / "pci/devices" / way.filename());
  }
  const auto route_to = [&](const char* peer) {
    return find_pcie_route("0000:1A:00.0", peer, root / "pci/devices");
  };
  EXPECT_EQ(route_to("0000:1B:00.0"), PcieRoute::through_switch);
  EXPECT_EQ(route_to("0000:3D:00.0"), PcieRoute::through_root);
  EXPECT_EQ(route_to("0000:88:00.0"), PcieRoute::between_roots);
  EXPECT_EQ(route_to("0000:99:00.0"), std::nullopt);
  fs::remove_all(root);
}

}  // namespace
}  // namespace kingpost::detail

// Picks the mode, the grid and the chunks of a call, from the tuning table and the settings.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "kingpost/protocol/short_route.hpp"
#include "tuning/table.hpp"
#include "tuning/work.hpp"

namespace kingpost::detail {

/// Of a call whose plan is set. There is none for too many ranks, buffers that are too large, or
/// counts that the host does not know.
std::optional<ShortRoute> short_route(const Workspace& workspace, const CollectiveWork& work);

class Planner {
 public:
  /// `atoms` are those that it may use. The first is the default.
  Planner(const Machine& machine, const Workspace& workspace, const Settings& settings,
          std::vector<AtomKind> atoms)
      : machine_(machine), workspace_(workspace), settings_(settings), atoms_(std::move(atoms)) {}

  /// Completes `work`, whose buffers, signature and ranks are set. Only the choice of kernel and
  /// atom depends on anything in which ranks may differ, and both kernels speak the same packets.
  void plan(const Collective& collective, CollectiveWork& work) const;

  /// The sizes at which a collective's plan changes.
  [[nodiscard]] std::vector<std::size_t> thresholds(const Collective& collective) const;

  /// The least size of a message that is packed, if its type allows that.
  [[nodiscard]] std::size_t least_packed_message_bytes() const;

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] AtomKind atom() const { return atoms_.front(); }

 private:
  struct Limits {
    std::size_t one_hop_bytes;
    std::size_t packet_bytes;
    std::size_t direct_packet_bytes;
  };

  [[nodiscard]] Limits limits(const Collective& collective, const Tuning& tuning,
                              std::size_t bytes) const;
  [[nodiscard]] std::size_t least_packed_bytes() const;
  /// The most bytes between this rank and a peer, if a packet kernel could take the call.
  [[nodiscard]] std::optional<std::size_t> longest_pair(const CollectiveWork& work) const;
  void plan_packets(std::size_t pair_bytes, CollectiveWork& work) const;
  void plan_streaming(const Tuning& tuning, CollectiveWork& work) const;

  Machine machine_;
  Workspace workspace_;
  Settings settings_;
  std::vector<AtomKind> atoms_;
};

}  // namespace kingpost::detail

// Sorting by counting, with a thread for each item.
#pragma once

#include "kingpost/detail/platform.hpp"

namespace kingpost::detail::offload {

/// The place of item `own` among `count`, from the lowest key up. Equal keys keep their order, so
/// no two items have one place, unless a key is NaN.
template <class KeyOf>
KINGPOST_INLINE int rank_of(int own, int count, KeyOf key_of) {
  const float key = key_of(own);
  int rank = 0;
  for (int i = 0; i < count; ++i) {
    const float other = key_of(i);
    rank += other < key || (other == key && i < own) ? 1 : 0;
  }
  return rank;
}

}  // namespace kingpost::detail::offload

// A reference and its distance from some anchor, ordered as results are.
#pragma once

#include <cmath>
#include <cstdint>

namespace fastmine {

struct Neighbor {
  double distance;
  int32_t row;  // the caller's, which breaks ties
  int32_t slot;

  bool operator<(const Neighbor& other) const {
    return distance < other.distance || (distance == other.distance && row < other.row);
  }
};

// Fills a result that has too few candidates.
constexpr Neighbor kNoNeighbor{INFINITY, INT32_MAX, -1};

}  // namespace fastmine

// A reference and its distance from some anchor, ordered as results are.
#pragma once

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

}  // namespace fastmine

// Step 2: a bound on every distance, from tensor cores. With centred lengths ℓ,
//
//   d²(a, j) − ℓₐ² = ℓⱼ·(ℓⱼ − 2ℓₐ·cos(a, j)).
//
// A negative's score is d² and a positive's is −d², so the hardest has the lowest on either side.
// The cosine's error is taken off, which leaves a number that the score is sure not to be under.
//
// A warp takes 32 anchors and a sixteenth of the candidates. Whatever passes through one lane is a
// group, and the lane keeps its two lowest bounds, so the threads never talk to each other.
#pragma once

#include "cuda/threads.cuh"

namespace fastmine::cuda {

constexpr int kTileRows = 8;
constexpr int kSlices = kGroups / 4;
constexpr int kAnchorTiles = kStrip / kTileRows;
constexpr int kStepTiles = 4;  // of candidates, multiplied at a time
constexpr int kPanelBlocks = kPanel / 32;

struct ScanArguments {
  const int64_t* labels;
  Workspace space;
};

FASTMINE_SHARED int strip_count(const Workspace& space) { return divide_up(space.rows, kStrip); }
inline int scan_blocks(const Workspace& space) { return strip_count(space) * kSlices / kWarps; }

struct ScannedRow {
  Outline outline;
  int64_t label;
};

__device__ inline ScannedRow scanned_row(const ScanArguments& arguments, int row) {
  return {arguments.space.outlines[row], arguments.labels[min(row, arguments.space.rows - 1)]};
}

using Cosines = float[kStepTiles][kAnchorTiles / 2][4];

// All the loads of a panel come before its products, so that their latency is paid once.
__device__ inline void multiply_directions(const Workspace& space, int strip,
                                           const int (&tiles)[kStepTiles], Cosines& cosines) {
  const int64_t tile_size = space.pairs / 4 * kTileRows;
  const Halves* anchors = space.anchors + strip * kAnchorTiles * tile_size + lane_index();
  const Halves* others[kStepTiles];
#pragma unroll
  for (int n = 0; n < kStepTiles; ++n)
    others[n] = space.candidates + tiles[n] * tile_size + lane_index();

#pragma unroll 1
  for (int pair = 0; pair < space.pairs; pair += kPanel / 2) {
    Halves a[kPanelBlocks][kAnchorTiles], b[kPanelBlocks][kStepTiles];
#pragma unroll
    for (int k = 0; k < kPanelBlocks; ++k) {
#pragma unroll
      for (int n = 0; n < kStepTiles; ++n) {
        b[k][n] = *others[n];
        others[n] += kLanes;
      }
#pragma unroll
      for (int i = 0; i < kAnchorTiles; ++i, anchors += kLanes) a[k][i] = *anchors;
    }
#pragma unroll
    for (int k = 0; k < kPanelBlocks; ++k) {
#pragma unroll
      for (int i = 0; i < kAnchorTiles; ++i) {
#pragma unroll
        for (int n = 0; n < kStepTiles; ++n) {
          multiply_tiles(cosines[n][i % 2], a[k][i], b[k][n].words[i / 2 * 2],
                         b[k][n].words[i / 2 * 2 + 1]);
        }
      }
    }
  }
}

__device__ inline float score_bound(Outline anchor, Outline other, float cosine, bool positive) {
  const float twice = 2 * anchor.length;
  const float middle = other.length - twice * cosine;
  const float doubt = twice * other.error + (twice * anchor.error + 0x1p-20f * other.length);
  return ((positive ? -middle : middle) - doubt) * other.length + other.bias;
}

__device__ inline void admit(Leaders& leaders, float key) {
  leaders.second = fminf(leaders.second, fmaxf(leaders.first, key));
  leaders.first = fminf(leaders.first, key);
}

__global__ void __launch_bounds__(kThreads, 1) scan_bounds(const ScanArguments arguments) {
  const Workspace& space = arguments.space;
  // The warps of a block share their candidates, which then come from the L1 cache.
  const int strips = strip_count(space), task = blockIdx.x * kWarps + warp_index();
  const int slice = task / strips, strip = task % strips;
  const int first_anchor = strip * kStrip + lane_index() / 4, group = 4 * slice + lane_index() % 4;
  const int turns = divide_up(space.rows - 4 * slice, kTurnRows);

  ScannedRow anchors[kAnchorTiles];
  Leaders positives[kAnchorTiles], negatives[kAnchorTiles];
#pragma unroll
  for (int m = 0; m < kAnchorTiles; ++m) {
    anchors[m] = scanned_row(arguments, first_anchor + m * kTileRows);
    positives[m] = negatives[m] = {kNever, kNever};
  }

#pragma unroll 1
  for (int turn = 0; turn < turns; turn += kStepTiles) {
    int tiles[kStepTiles];
    ScannedRow others[kStepTiles][2];
#pragma unroll
    for (int n = 0; n < kStepTiles; ++n) {
      const int loaded = min(turn + n, turns - 1);
      tiles[n] = loaded * kSlices + slice;
      others[n][0] = scanned_row(arguments, member_row(group, 2 * loaded));
      others[n][1] = scanned_row(arguments, member_row(group, 2 * loaded + 1));
    }
    Cosines cosines = {};
    multiply_directions(space, strip, tiles, cosines);

#pragma unroll
    for (int column = 0; column < 2 * kStepTiles; ++column) {
      const int n = column / 2, c = column % 2;
      if (turn + n >= turns) break;
#pragma unroll
      for (int m = 0; m < kAnchorTiles; ++m) {
        const bool positive = anchors[m].label == others[n][c].label;
        const float bound = score_bound(anchors[m].outline, others[n][c].outline,
                                        cosines[n][m / 2][m % 2 * 2 + c], positive);
        const unsigned member = 2 * turn + column;
        const float key = __uint_as_float((__float_as_uint(bound) & ~space.member_mask) | member);
        if (positive) {
          admit(positives[m], key);
        } else {
          admit(negatives[m], key);
        }
      }
    }
  }

#pragma unroll
  for (int m = 0; m < kAnchorTiles; ++m) {
    const int anchor = first_anchor + m * kTileRows;
    if (anchor >= space.rows) break;
    Leaders* own = space.leaders + int64_t(anchor) * kSides * kGroups + group;
    own[kPositive * kGroups] = positives[m];
    own[kNegative * kGroups] = negatives[m];
  }
}

}  // namespace fastmine::cuda

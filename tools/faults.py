"""The faults that `make mutate` plants, each with the file of tests that must notice it."""

from typing import NamedTuple

FOLDERS = {"cpu": "csrc/cpu", "cuda": "csrc/cuda", "triton": "fastmine/backends/triton"}


class Fault(NamedTuple):
    backend: str
    tests: str
    path: str
    right: str
    wrong: str


# By back end and file of tests. Each fault is a source file, a text in it, and what replaces that.
_TABLE = {
    ("cpu", "test_known_values.py"): {
        "sign": ("hinge/sparse_loss.h", "-slope * distance_slope(n", "slope * distance_slope(n"),
    },
    ("cpu", "test_protocol.py"): {
        "hinge-corner": ("hinge/triplet_rows.h", "less_than<T>(d + rule_", "at_most<T>(d + rule_"),
    },
    ("cpu", "test_cpu_kernels.py"): {
        "tail-mask": ("search/top3_scan.h", "slots < int32_t(relations.ref_count)", "slots >= 0"),
        "tie-rule": ("search/neighbor.h", "row < other.row", "row > other.row"),
        "filter-bound": ("search/quantized.h", "slack_ = 4 *", "slack_ = 0 *"),
        "subproblem-reach": ("search/subproblems.h", "length(half) + length(", "length("),
        "subproblem-radius": ("search/subproblems.h", "+ 2 * radius *", "+ 0 * radius *"),
        "cancellation": ("distances/distance_rows.h", "kClose = 1.0 / 512", "kClose = 0"),
        "float-range": ("core/point.h", "? 1.0f / 256 :", "? 0 :"),
        "kept-close-pairs": (
            "hinge/symmetric_loss.h",
            "close(first + r, column);",
            "uint64_t{0};",
        ),
        "kept-transpose": ("hinge/symmetric_loss.h", "k * stride_) + line", "k * stride_) * 2"),
        "ranks-leaves": ("distances/ranks.h", "vmin(node - right, end)", "vmin(node, end)"),
        "ranks-bytes": ("distances/ranks.h", "127 * kVectorBytes", "300 * kVectorBytes"),
        "semihard-far-ties": (
            "hinge/triplet_rows.h",
            "nearer <= far_enough",
            "nearer < far_enough",
        ),
        "cluster-gaps": ("distances/weight_block.h", "between(other, own,", "between(own, other,"),
    },
    ("cpu", "test_hard_negatives.py"): {
        "search-beyond": ("search/candidates.h", "T(distance) > (", "T(distance) >= ("),
        "search-copies": ("search/copies.h", "copies.pairs > k ||", "copies.pairs > 0 ||"),
        "search-cut-ties": (
            "search/shortlists.h",
            "kHalfError) < cuts_[list]",
            "kHalfError) < INT32_MAX",
        ),
        "search-label-words": ("search/candidates.h", "shared |= ", "shared = "),
    },
    ("cpu", "test_corpus.py"): {
        "scan-bound": ("search/corpus_filter.h", "moved_(0.505 *", "moved_(0.0 *"),
        "scan-ties": ("search/corpus_ranks.h", "keys[place] != key", "true"),
    },
    ("cpu", "metrics/test_retrieval.py"): {
        "ranks-tie-rule": ("search/match_ranks.h", "tied ? rank_in_tie", "false ? rank_in_tie"),
    },
    ("cpu", "test_cpu_softmax.py"): {
        "softmax-centre": ("softmax/unit_rows.h", "normalize && i < width", "false"),
        "softmax-stripes": ("softmax/negatives.h", "&& first_ > 0, error", "&& false, error"),
        "softmax-cancellation": ("softmax/rounding.h", "kWorstError = 0.02", "kWorstError = 1e9"),
        "softmax-equal-rows": ("softmax/rounding.h", "Rounding = 12", "Rounding = 1"),
        "softmax-origins": ("softmax/local_origins.h", "- weight * load_as", "- 0 * load_as"),
        "softmax-triangle": ("softmax/positives.h", "(theirs < mine) return", "(false) return"),
        "softmax-hits": ("softmax/api.cpp", "> rounding_.similarity", "> 0"),
        "softmax-merge": ("softmax/log_sum_exp.h", " + x * side[kSum]", ""),
    },
    ("cuda", "gpu/test_cuda_kernels.py"): {
        "bound": ("prepare.cuh", "1.01f * sqrtf", "0.5f * sqrtf"),
        "truncation": ("prepare.cuh", "(4 * space.pairs + 32)", "32"),
        "low-parts": ("measure.cuh", " + (a.low - b.low)", ""),
        "range": ("measure.cuh", "small ? 0x1p100f : 1", "1"),
        "tie-rule": ("search.cuh", "other.row < row", "other.row > row"),
        "lower-bound": ("search.cuh", "= score - error", "= score"),
        "last-tile": ("search.cuh", "(first_place) <= last_tile", "(first_place) < last_tile"),
    },
    ("triton", "gpu/test_triton_bounds.py"): {
        "filter-bound": ("tiles.py", "(2**14 + 16)", "2**12"),
        "truncation": ("tiles.py", "error = K + 4 + (K + 10) *", "error = -16 + 0 *"),
    },
    ("triton", "gpu/test_triton_search.py"): {
        "low-parts": ("tiles.py", "x_low - y_low", "x_low - x_low"),
    },
    ("triton", "gpu/test_triton_losses.py"): {
        "tie-rule": ("triplets.py", "d > to_positive", "d >= to_positive"),
        "rounds": ("triplets.py", "(slot < slots)", "(slot < slots - 1)"),
        "left-out": ("triplets.py", "tl.where(tile == 0, left_out", "tl.where(tile >= 0, left_out"),
        "tile-order": ("tiles.py", "(tile // blocks)", "(tile % blocks)"),
    },
    ("triton", "test_hard_negatives.py"): {
        "search-beyond": ("search.py", "squares + errors >= floors", "squares - errors >= floors"),
    },
}
FAULTS = {
    f"{backend}-{name}": Fault(backend, tests, f"{FOLDERS[backend]}/{file}", right, wrong)
    for (backend, tests), faults in _TABLE.items()
    for name, (file, right, wrong) in faults.items()
}

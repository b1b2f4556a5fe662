// The calls that each instruction set provides. Their meaning is in jaxllm/kernels/interface.py.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace jaxllm {

constexpr int kPanel = 32;  // rows of a matrix that are interleaved
constexpr int kGroup = 32;  // columns that share a scale
constexpr int kPage = 16;   // tokens in a page of the KV cache
constexpr int kStreams = 4;
constexpr int kMaxHeadDim = 512;
constexpr int kRankStep = 4, kMaxRank = 512;  // of the room for an adapter

enum Format : int32_t { kFloat32, kBfloat16, kFloat16, kInt8, kInt4, kMxfp4, kInt4Symmetric, kInt4Offset, kFormats };

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A chunk is the unit of a packed matrix: some columns of one panel. It is made of lines, each one column of floats or
// four bytes of codes for every row, and if it is quantized, of a scale for every row.
constexpr bool quantized(Format format) { return format >= kInt8; }
constexpr int scale_bytes(Format format) { return format == kMxfp4 ? 1 : format == kInt4Offset ? 4 : 2 * quantized(format); }
constexpr int chunk_columns(Format format) { return quantized(format) ? kGroup : 16; }
constexpr int chunk_lines(Format format) { return format == kInt8 ? 8 : quantized(format) ? 4 : 16; }
constexpr int line_bytes(Format format) { return kPanel * (format == kBfloat16 || format == kFloat16 ? 2 : 4); }
constexpr int chunk_bytes(Format format) { return chunk_lines(format) * line_bytes(format) + scale_bytes(format) * kPanel; }
constexpr int stream_step(Format format) { return chunk_lines(format) / kStreams * line_bytes(format); }  // for a chunk

// Lines are dealt in turn into kStreams runs of memory, because a core reads several runs at once faster than one.
// The scales are one more run.
struct Panel {
  const uint8_t* data;
  size_t stream_bytes;
  const uint8_t* scales;  // [chunks, kPanel], or in kInt4Offset [chunks, 2, kPanel] with the zero points second

  template <Format F>
  const uint8_t* scale(size_t chunk, size_t row) const {
    return scales + chunk * kPanel * scale_bytes(F) + row * (F == kMxfp4 ? 1 : 2);
  }

  template <Format F>
  const uint8_t* line(size_t chunk, size_t index) const {
    return data + chunk * stream_step(F) + index % kStreams * stream_bytes + index / kStreams * line_bytes(F);
  }
};

struct Matrix {
  const uint8_t* data;
  Format format;
  int rows, columns;

  int panels() const { return ceil_div(rows, kPanel); }
  int chunks() const { return ceil_div(columns, chunk_columns(format)); }  // in a panel
  size_t bytes() const { return size_t(panels()) * chunks() * chunk_bytes(format); }

  Panel panel(int index) const {
    const size_t first = size_t(index) * chunks(), stream_bytes = size_t(panels()) * chunks() * stream_step(format);
    const uint8_t* scales = data + kStreams * stream_bytes;
    return {data + first * stream_step(format), stream_bytes, scales + first * kPanel * scale_bytes(format)};
  }
};

struct Linear {
  Matrix weight;
  const float* x;
  float* out;
  int tokens, threads;
  const int32_t* places = nullptr;  // each token's row of `out`, if it is not its own number
  int sharing = 1;                  // how many rows of `out` come from one row of `x`

  size_t place(int token) const { return places ? places[token] : token; }
  const float* input(int token) const { return x + place(token) / sharing * weight.columns; }
  float* output(int token) const { return out + place(token) * weight.rows; }
  int strips() const { return weight.panels(); }  // the tasks for each batch of tokens
};

struct Grouped {
  Matrix weight;  // the first of a stack
  const float* x;
  const int32_t* chosen;  // for each row of `out`, a matrix of the stack, or -1
  float* out;
  int choices, sharing, threads;
};

// The numbers of the choices that are not -1, in the order of what they chose.
inline std::vector<int32_t> by_matrix(const int32_t* chosen, int count) {
  std::vector<int32_t> places;
  for (int i = 0; i < count; ++i)
    if (chosen[i] >= 0) places.push_back(i);
  std::stable_sort(places.begin(), places.end(), [=](int a, int b) { return chosen[a] < chosen[b]; });
  return places;
}

struct LowRank {
  const void *down, *up;  // one layer: [adapters, projections, rank, columns] and [adapters, rank, rows]
  const int32_t *ranks, *edges, *chosen;  // `edges` has the first row of each projection, and then `rows`
  const float* x;
  float* out;
  Format format;  // kFloat32 or kBfloat16
  int tokens, projections, rank, rows, columns, threads;
};

struct Route {
  const float* logits;
  int32_t* chosen;
  float* weights;
  bool renormalize;
  int tokens, experts, k;
};

struct Mix {
  const float *x, *weights;
  float* out;
  int tokens, k, width, threads;
};

struct Norm {
  const float* x;
  float* out;
  float eps;
  bool centred;
  int rows, width, threads;
};

struct Swiglu {
  const float* x;  // [tokens, 2, width]
  float* out;
  int tokens, width, threads;
};

// The elements of the KV cache that one head of one token takes.
constexpr int entry_size(Format format, int head_dim) { return 2 * head_dim + 4 * (format == kInt8); }

struct Attention {
  const float *q, *k, *v, *rotation, *slopes, *sinks;  // sinks may be null
  const int32_t *starts, *positions, *pages;
  // One layer: [pages, kv_heads] of values [kPage, head_dim], then keys [head_dim, kPage]. In kInt8, bfloat16 scales
  // follow: kPage of the keys, then kPage of the values.
  void* cache;
  float* out;
  Format format;  // of the cache: floats, or kInt8
  float cap;
  int sequences, max_pages, heads, kv_heads, head_dim, pairs, window, threads;  // `pairs` of dimensions are rotated
};

struct Encode {
  Format format;
  const float* values;  // [groups, kGroup]
  const float* trials;  // [trial_count, 2]
  uint8_t* blocks;
  int groups, trial_count, threads;
};

struct Feedback {
  float* values;            // [columns, rows]; each is replaced by what its rounding missed
  const float* shares;      // [columns, columns]: how much of each earlier column's miss a column takes away
  const float* importance;  // [columns]
  const float* trials;      // [trial_count, 2]
  uint16_t* scales;         // [rows, columns / kGroup]
  uint8_t* codes;           // [rows, columns]
  int rows, columns, trial_count, threads;
};

// These three mirror ROW, ADJUSTMENT and SAMPLE in jaxllm/engine/step.py.
constexpr int kMaxLogprobs = 20;

struct Row {
  int32_t index;
  uint32_t seed_low, seed_high;
  float temperature;
  int32_t top_k;
  float top_p, min_p;
  int32_t logprobs, target, mask;
};

struct Adjustment {
  int32_t row, token;
  float shrink, add;
};

struct Sample {
  int32_t token;
  float logprob;
  int32_t top_ids[kMaxLogprobs];
  float top_logprobs[kMaxLogprobs];
};

struct Sampling {
  const float* logits;
  const Row* rows;
  const Adjustment* adjustments;
  const int32_t *positions, *offsets, *masks;
  Sample* out;
  int vocab, live, threads;
};

struct Path {
  void (*sample)(const Sampling&);
  void (*linear)(const Linear&);
  void (*attention)(const Attention&);
  void (*take)(const Matrix&, int row, float* out);
  void (*encode)(const Encode&);
  void (*swiglu)(const Swiglu&);
  void (*normalize)(const Norm&);
  void (*grouped)(const Grouped&);
  void (*route)(const Route&);
  void (*mix)(const Mix&);
  void (*feed_back)(const Feedback&);
  void (*low_rank)(const LowRank&);
};

extern const Path kPortable, kAvx2, kAvx512, kAvx512Vnni, kNeon;

// Null if there is no such path, or if this processor cannot run it.
const Path* find_path(const char* name, size_t length);

// Writes the results of one kernel, by its number, and returns how many there are: at most 8192, and 0 past the last.
int exercise(const Path& path, int kernel, float* out);

}  // namespace jaxllm

// Code between these two is compiled for the given instruction set, whatever the compiler's flags.
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(isa) PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(isa) PRAGMA(GCC push_options) PRAGMA(GCC target(isa))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

// Has a vector worked out here, in a register. Left alone, the compiler puts off a chain of sums until it must spill.
#ifdef __x86_64__
#define SETTLE(vector) asm volatile("" : "+v"(vector))
#else
#define SETTLE(vector)
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL PRAGMA(GCC unroll 32)

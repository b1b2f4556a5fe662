// x times the transpose of a packed matrix. docs/kernels.md describes the panels.

constexpr int kPrefetchBytes = 1024;    // in each stream
constexpr int kBatchBytes = 256 << 10;  // the activations that a pass over the weights uses stay in the second-level cache
constexpr int kManyTokens = 48;         // from here on, widening float weights ahead of their use pays
constexpr int kSerialInputs = 8192;     // fewer activations than this are prepared faster than they are shared out

template <Format F>
INLINE Floats widen(const uint8_t* line, int row) {
  if (F == kFloat32) return load<Floats>(line + row * 4);
  if (F == kFloat16) return load_halves(reinterpret_cast<const uint16_t*>(line) + row);
  const Words pairs = load<Words>(line + row % 16 * 4);
  return Floats(row < 16 ? pairs << 16 : pairs & 0xffff0000);
}

// A panel of a float matrix, as a strip. Each input of a run lies in another stream.
template <Format F>
struct FloatPanel : StripBase {
  static constexpr bool kPadded = true;
  const uint8_t* data;
  ptrdiff_t stream_bytes;
  ptrdiff_t lead, pace, stride;  // where prefetching starts, and how far it moves for each run and each pass

  INLINE Floats at(ptrdiff_t block, ptrdiff_t run, ptrdiff_t index, int output) const {
    return widen<F>(data + index * stream_bytes + block * stream_step(F) + run * line_bytes(F), output);
  }

  INLINE void touch(ptrdiff_t block, ptrdiff_t run, ptrdiff_t index, int pass) const {
    const uint8_t* next = data + index * stream_bytes + lead + pass * stride + (block * (kBlock / kRun) + run) * pace;
    UNROLL for (int i = 0; i < line_bytes(F); i += 64) prefetch(next + i);
  }
};

template <Format F>
struct FloatLinear : Linear {
  int width, tile_rows, batch;
  float* inputs;  // [tiles, width / kBlock, tile_rows, kBlock]

  explicit FloatLinear(const Linear& call) : Linear(call), width(weight.chunks() * kBlock) {
    const int tiles = ceil_div(tokens, kTileRows);
    tile_rows = ceil_div(tokens, tiles);
    batch = tile_rows * ceil_div(tiles, ceil_div(tiles, max(kBatchBytes / (4 * width * tile_rows), 4)));
  }

  size_t bytes() const { return sizeof(float) * ceil_div(tokens, tile_rows) * tile_rows * width; }
  void work_in(void* memory) { inputs = static_cast<float*>(memory); }

  void prepare(int token) const {
    const float* from = input(token);
    float* tile = inputs + size_t(token - token % tile_rows) * width;
    for (int i = 0; i < width; i += kLanes)
      store(tile + blocked(token % tile_rows, i, tile_rows), load_some(from + i, weight.columns - i));
  }

  void compute(int task) const {
    const int panel = task % weight.panels(), first = task / weight.panels() * batch;
    const int tiles = ceil_div(min(batch, tokens - first), tile_rows);
    // With several tiles, each pass of each fetches its part of the next panel, so that memory is never idle.
    const Panel weights = weight.panel(panel);
    const int passes = kStrip / kLanes / tile_width(tile_rows), shares = tiles > 1 ? tiles * passes : 1;
    const int pace = ceil_div(line_bytes(F), shares), stride = tiles > 1 ? width / kRun * pace : 0;
    const int lead = tiles > 1 ? weight.chunks() * stream_step(F) : kPrefetchBytes;
    FloatPanel<F> strip = {{}, weights.data, ptrdiff_t(weights.stream_bytes), lead, pace, stride};
    for (int i = 0, token = first; i < tiles; ++i, token += tile_rows, strip.lead += strip.stride * passes) {
      alignas(64) float sums[kTileRows * kStrip];
      const int rows = min(tile_rows, tokens - token);
      multiply(strip, {inputs + size_t(token) * width, rows, tile_rows, 0, weight.columns, sums});
      for (int row = 0; row < rows; ++row) {
        float* to = output(token + row) + panel * kPanel;
        UNROLL for (int j = 0; j < kPanel; j += kLanes)
          store_some(to + j, load<Floats>(sums + blocked(row, j, tile_rows)), weight.rows - panel * kPanel - j);
      }
    }
  }
};

#include "activations.h"
#include "quantized.h"
#include "widened.h"

// A job is a product with one matrix. It is given `bytes()` to work in, prepares each token's input there, and then
// computes in tasks: one for each strip of outputs and batch of tokens.
template <class Job>
int tasks_of(const Job& job) {
  return ceil_div(job.tokens, job.batch) * job.strips();
}

template <class Job>
struct Kind {};

// Calls `run` with the Kind of job for a format, and for so many tokens to a matrix.
template <class Run>
INLINE void with_job(Format format, int tokens, Run run) {
  const bool few = tokens < kManyTokens;
  switch (format) {
    case kFloat32: return few ? run(Kind<FloatLinear<kFloat32>>()) : run(Kind<WidenedLinear<kFloat32>>());
    case kBfloat16: return few ? run(Kind<FloatLinear<kBfloat16>>()) : run(Kind<WidenedLinear<kBfloat16>>());
    case kFloat16: return few ? run(Kind<FloatLinear<kFloat16>>()) : run(Kind<WidenedLinear<kFloat16>>());
    case kInt8: return run(Kind<QuantizedLinear<kInt8>>());
    case kInt4: return run(Kind<QuantizedLinear<kInt4>>());
    case kMxfp4: return run(Kind<QuantizedLinear<kMxfp4>>());
    case kInt4Symmetric: return run(Kind<QuantizedLinear<kInt4Symmetric>>());
    case kInt4Offset: return run(Kind<QuantizedLinear<kInt4Offset>>());
  }
}

struct RunLinear {
  const Linear& call;

  template <class Job>
  void operator()(Kind<Job>) const {
    Job job(call);
    job.work_in(scratch(job.bytes()));
    parallel<&Job::prepare>(int64_t(call.tokens) * call.weight.columns < kSerialInputs ? 1 : call.threads, call.tokens, job);
    parallel<&Job::compute>(call.threads, tasks_of(job), job);
  }
};

void linear(const Linear& call) {
  if (call.tokens) with_job(call.weight.format, call.tokens, RunLinear{call});
}

template <Format F>
void take_row(const Matrix& weight, int row, float* out) {
  const Panel panel = weight.panel(row / kPanel);
  const int lane = row % kLanes, first = row % kPanel - lane;
  for (int column = 0; column < weight.columns; ++column) {
    if constexpr (quantized(F)) {
      const Block<F> block = {panel, column / kGroup, first};
      const Ints codes = Ints(block.codes(column % kGroup / 4) >> column % 4 * 8 & 255);
      out[column] = ((to_floats(codes) - block.zero_points()) * block.scales())[lane];
    } else {
      out[column] = widen<F>(panel.line<F>(column / kBlock, column % kBlock), first)[lane];
    }
  }
}

void take(const Matrix& weight, int row, float* out) {
  switch (weight.format) {
    case kFloat32: return take_row<kFloat32>(weight, row, out);
    case kBfloat16: return take_row<kBfloat16>(weight, row, out);
    case kFloat16: return take_row<kFloat16>(weight, row, out);
    case kInt8: return take_row<kInt8>(weight, row, out);
    case kInt4: return take_row<kInt4>(weight, row, out);
    case kMxfp4: return take_row<kMxfp4>(weight, row, out);
    case kInt4Symmetric: return take_row<kInt4Symmetric>(weight, row, out);
    case kInt4Offset: return take_row<kInt4Offset>(weight, row, out);
  }
}

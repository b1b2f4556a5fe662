// The float product under both kernels: a few rows of activations by a strip of outputs.
//
// Each output is one chain of multiply-adds, in order, so its value does not depend on the rows beside it.

constexpr int kStrip = 32;
constexpr int kBlock = 16;      // activations lie as [block, row, kBlock], so one register addresses all the rows
constexpr int kRun = kStreams;  // inputs that are unrolled
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;

struct Tile {
  const float* x;
  int rows, row_slots;  // row_slots is the middle dimension of x
  int begin, end;       // the inputs to sum over
  float* out;           // [blocks of outputs, row_slots, kBlock]
};

// A strip gives at(block, run, index, output): a vector of weights for the input `run * kRun + index` of a block.
// It inherits what it does not change of this.
struct StripBase {
  static constexpr int kOutputs = kStrip, kRows = kTileRows;
  static constexpr bool kPadded = false;   // inputs and weights are zero to the end of a block, so runs can be unrolled
  static constexpr bool kResumes = false;  // the chains go on from what `out` holds

  INLINE void touch(ptrdiff_t block, ptrdiff_t run, ptrdiff_t index, int pass) const {}  // may prefetch
};

// The vectors of a strip that fit in registers beside their sums.
constexpr int tile_width(int rows, int outputs = kStrip) {
  int width = outputs / kLanes;
  while (width * (rows + 1) + 2 > kRegisters) width /= 2;
  return width;
}

// Where element `column` of `row` lies in an array of blocks.
INLINE size_t blocked(int row, int column, int row_slots) {
  return (size_t(unsigned(column) / kBlock) * row_slots + row) * kBlock + unsigned(column) % kBlock;
}

template <int First, int Rows, int Width, class Strip>
INLINE void add_input(Floats (&sums)[Rows][Width], const Strip& strip, const float* x, ptrdiff_t block, ptrdiff_t run,
                      ptrdiff_t index) {
  strip.touch(block, run, index, First / (Width * kLanes));
  Floats weights[Width];
  UNROLL for (int i = 0; i < Width; ++i) weights[i] = strip.at(block, run, index, First + i * kLanes);
  UNROLL for (int row = 0; row < Rows; ++row) {
    const Floats value = splat(x[row * kBlock + run * kRun + index]);
    UNROLL for (int i = 0; i < Width; ++i) sums[row][i] = fma(weights[i], value, sums[row][i]);
  }
}

template <int Rows, int First = 0, class Strip>
INLINE void multiply_rows(const Strip strip, const Tile tile) {
  constexpr int kWidth = tile_width(Rows, Strip::kOutputs);
  Floats sums[Rows][kWidth];
  UNROLL for (int row = 0; row < Rows; ++row) UNROLL for (int i = 0; i < kWidth; ++i)
    sums[row][i] = Strip::kResumes ? load<Floats>(tile.out + blocked(row, First + i * kLanes, tile.row_slots)) : Floats{};
  for (int block = tile.begin / kBlock; block * kBlock < tile.end; ++block) {
    const float* x = tile.x + block * tile.row_slots * kBlock;
    if constexpr (Strip::kPadded) {
      for (ptrdiff_t run = 0; run < kBlock / kRun; ++run)
        UNROLL for (int index = 0; index < kRun; ++index) add_input<First>(sums, strip, x, block, run, index);
    } else {
      const ptrdiff_t end = min(tile.end - block * kBlock, kBlock);
      for (ptrdiff_t input = max(tile.begin - block * kBlock, 0); input < end; ++input)
        add_input<First>(sums, strip, x, block, 0, input);
    }
  }
  UNROLL for (int row = 0; row < Rows; ++row) UNROLL for (int i = 0; i < kWidth; ++i)
    store(tile.out + blocked(row, First + i * kLanes, tile.row_slots), sums[row][i]);
  if constexpr (First + kWidth * kLanes < Strip::kOutputs) multiply_rows<Rows, First + kWidth * kLanes>(strip, tile);
}

template <int Rows = 1, class Strip>
void multiply(const Strip& strip, const Tile& tile) {
  if constexpr (Rows < Strip::kRows) {
    if (tile.rows > Rows) return multiply<Rows + 1>(strip, tile);
  }
  multiply_rows<Rows>(strip, tile);
}

// Runs each of a path's kernels once, on fixed inputs, so that the results can be compared with another path's.
#include <vector>

#include "kernels.h"

namespace jaxllm {
namespace {

constexpr int kRows = 70, kColumns = 160, kTokens = 50, kHeads = 2, kHeadDim = 40;

// After the product in each format.
enum Kernel { kAttention = kFormats, kBfloat16Attention, kInt8Attention, kSampler, kQuantizer, kRowWork, kExperts, kLowRank };

struct Numbers {
  uint32_t state = 1;

  uint32_t bits() { return (state = state * 1664525 + 1013904223) >> 16; }

  std::vector<float> floats(int count) {
    std::vector<float> values(count);
    for (float& value : values) value = bits() / 32768.f - 1;
    return values;
  }

  // Any two bytes of it are a number of modest size as a float16, a bfloat16 or half of a float32.
  std::vector<uint16_t> matrix(size_t bytes) {
    std::vector<uint16_t> words(bytes / 2);
    for (uint16_t& word : words) word = (bits() & 0x83ff) | 0x3c00;
    return words;
  }
};

}  // namespace

int exercise(const Path& path, int kernel, float* out) {
  Numbers numbers;
  std::vector<float> x = numbers.floats(kTokens * kColumns);
  if (kernel < kFormats) {  // one token, a few and many, and then a row
    for (int i = 0; i < kTokens; ++i) x[i * kColumns + 3 * i] *= 6;
    Matrix weight = {nullptr, Format(kernel), kRows, kColumns};
    std::vector<uint16_t> data = numbers.matrix(weight.bytes());
    if (kernel == kMxfp4)
      for (uint16_t& word : data) word = (numbers.bits() & 0x0303) | 0x7c7c;  // each byte is a modest exponent
    weight.data = reinterpret_cast<const uint8_t*>(data.data());
    float* to = out;
    for (int tokens : {1, 3, 13, kTokens}) path.linear({weight, x.data(), to, tokens, 1}), to += tokens * kRows;
    path.take(weight, kRows - 1, to);
    return to + kColumns - out;
  }
  if (kernel < kSampler) {
    constexpr int kPages = ceil_div(kTokens, kPage);
    std::vector<uint16_t> cache(kPages * kPage * entry_size(kFloat16, kHeadDim));
    int32_t positions[kTokens], pages[kPages], starts[] = {0, kTokens};
    for (int i = 0; i < kTokens; ++i) positions[i] = i, pages[i / kPage] = i / kPage;
    const float *q = x.data(), *k = q + kTokens * kHeads * kHeadDim, *v = k + kTokens * kHeadDim, slopes[kHeads] = {0, 0.1f};
    const Format format = kernel == kAttention ? kFloat16 : kernel == kBfloat16Attention ? kBfloat16 : kInt8;
    path.attention({q, k, v, q, slopes, v, starts, positions, pages, cache.data(), out, format, 0.7f, 1, kPages, kHeads, 1,
                    kHeadDim, kHeadDim / 2 - 1, 0, 1});
    return kTokens * kHeads * kHeadDim;
  }
  if (kernel == kSampler) {
    const Row row = {0, 1, 2, 0.2f, 50, 0.9f, 0, 1, -1, 1};
    const int32_t zeros[2] = {}, mask[10] = {-1, 0, 0x12345678, 0, -1, 0, 0, 0x0ff0, 0, -1};
    Sample sample = {};
    path.sample({x.data(), &row, nullptr, zeros, zeros, mask, &sample, 300, 1, 1});
    out[0] = x[sample.token], out[1] = sample.logprob, out[2] = x[sample.top_ids[0]];
    return 3;
  }
  if (kernel == kQuantizer) {
    constexpr int kGroups = 20, kBytes = kGroups * chunk_bytes(kInt4) / kPanel;
    const float trials[] = {1, 0, 0.9f, 1};
    uint8_t blocks[kBytes];
    path.encode({kInt4, x.data(), trials, blocks, kGroups, 2, 1});
    for (int i = 0; i < kBytes; ++i) out[i] = blocks[i];
    float* misses = out + kBytes;
    float shares[kGroup * kGroup], importance[kGroup];
    for (int i = 0; i < kGroup * kGroup; ++i) shares[i] = x[i % kGroups] / 8, importance[i / kGroup] = 1 + i % 3;
    std::copy_n(x.data(), kGroups * kGroup, misses);
    uint16_t scales[kGroups];
    uint8_t codes[kGroups * kGroup];
    path.feed_back({misses, shares, importance, trials, scales, codes, kGroups, kGroup, 2, 1});
    for (int i = 0; i < kGroups * kGroup; ++i) misses[i] += codes[i];
    return kBytes + kGroups * kGroup;
  }
  if (kernel == kRowWork) {
    path.swiglu({x.data(), out, 2, kRows, 1});
    path.normalize({x.data(), out + 2 * kRows, 1e-5f, true, 1, kRows, 1});
    return 3 * kRows;
  }
  if (kernel == kExperts) {
    constexpr int kCount = 5, kChoices = 2 * 8;
    Matrix weight = {nullptr, kBfloat16, kRows, kColumns};
    const std::vector<uint16_t> data = numbers.matrix(kCount * weight.bytes());
    weight.data = reinterpret_cast<const uint8_t*>(data.data());
    int32_t chosen[kChoices];
    float weights[kChoices], products[kChoices * kRows];
    path.route({x.data(), chosen, weights, false, kChoices / 2, kCount, 2});
    path.grouped({weight, x.data(), chosen, products, kChoices, 2, 1});
    path.mix({products, weights, out, kChoices / 2, 2, kRows, 1});
    return kChoices / 2 * kRows;
  }
  if (kernel == kLowRank) {
    const std::vector<uint16_t> factors = numbers.matrix(2 * 2 * kRankStep * kColumns);
    const int32_t ranks[] = {kRankStep, kRankStep}, edges[] = {0, kRows}, chosen[] = {1, 0, 1, -1, 1};
    std::fill_n(out, 5 * kRows, 0.f);
    path.low_rank({factors.data(), factors.data(), ranks, edges, chosen, x.data(), out, kBfloat16, 5, 1, kRankStep, kRows, kColumns, 1});
    return 5 * kRows;
  }
  return 0;
}

}  // namespace jaxllm

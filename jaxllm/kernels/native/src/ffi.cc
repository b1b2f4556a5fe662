// The library's exports: XLA's handlers, which check whatever could lead a kernel out of its buffers.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <string>

#include "kernels.h"

#include "xla/ffi/api/ffi.h"

namespace jaxllm {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Int = ffi::BufferR0<ffi::S32>;
using Stack = ffi::BufferR3<ffi::U8>;

// For programs that name neither, because they must be the same on unlike hosts.
std::atomic<const Path*> host_path{&kPortable};
std::atomic<int> host_threads{1};

const Path* resolve(std::string_view path) { return path.empty() ? host_path.load() : find_path(path.data(), path.size()); }
int resolve(int threads) { return threads ? threads : host_threads.load(); }

bool within(int64_t index, int64_t count) { return 0 <= index && index < count; }

ffi::Error invalid(const char* what, int64_t value) {
  return ffi::Error::InvalidArgument(std::string("jaxllm kernels: ") + what + " " + std::to_string(value) + " is out of range");
}

// Points `matrix` at one layer of the stack.
ffi::Error locate(Matrix& matrix, Stack stack, int layer) {
  const size_t bytes = matrix.bytes();
  if (!within(layer, stack.dimensions()[0])) return invalid("layer", layer);
  if (stack.size_bytes() != stack.dimensions()[0] * bytes) return invalid("packed size", stack.size_bytes());
  matrix.data = stack.typed_data() + layer * bytes;
  return ffi::Error::Success();
}

ffi::Error linear(Floats x, Stack stack, Int layer, Int live, ffi::Result<Floats> out, std::string_view path, int32_t format,
                  int32_t threads) {
  const int tokens = x.dimensions()[0], rows = out->dimensions()[1], columns = x.dimensions()[1];
  Linear call = {{nullptr, Format(format), rows, columns}, x.typed_data(), out->typed_data(),
                 std::clamp(*live.typed_data(), 0, tokens), resolve(threads)};
  if (auto error = locate(call.weight, stack, *layer.typed_data()); error.failure()) return error;
  resolve(path)->linear(call);
  std::fill(call.out + size_t(call.tokens) * rows, call.out + out->element_count(), 0.f);
  return ffi::Error::Success();
}

ffi::Error grouped(Floats x, Stack stack, Ints chosen, ffi::Result<Floats> out, std::string_view path, int32_t format,
                   int32_t threads) {
  const int choices = chosen.element_count(), inputs = x.dimensions()[0], rows = out->dimensions()[2];
  if (choices % inputs) return invalid("count of inputs", inputs);
  Grouped call = {{nullptr, Format(format), rows, int(x.dimensions()[1])}, x.typed_data(), chosen.typed_data(),
                  out->typed_data(), choices, choices / inputs, resolve(threads)};
  if (auto error = locate(call.weight, stack, 0); error.failure()) return error;
  for (int i = 0; i < choices; ++i) {
    if (call.chosen[i] >= stack.dimensions()[0]) return invalid("expert", call.chosen[i]);
    if (call.chosen[i] < 0) std::fill_n(call.out + size_t(i) * rows, rows, 0.f);
  }
  resolve(path)->grouped(call);
  return ffi::Error::Success();
}

ffi::Error low_rank(Floats, Floats x, ffi::AnyBuffer down, ffi::AnyBuffer up, Ints ranks, Ints edges, Int layer, Ints chosen,
                    ffi::Result<Floats> out, std::string_view path, int32_t format, int32_t threads) {
  const int layers = ranks.dimensions()[0], adapters = ranks.dimensions()[1], projections = ranks.dimensions()[2];
  const int index = *layer.typed_data(), rank = up.dimensions()[2], rows = out->dimensions()[1], columns = x.dimensions()[1];
  const size_t for_each_value = size_t(adapters) * rank * (format == kFloat32 ? 4 : 2);
  const size_t down_bytes = for_each_value * projections * columns, up_bytes = for_each_value * rows;
  if (!within(index, layers)) return invalid("layer", index);
  if (rank % kRankStep || rank > kMaxRank) return invalid("rank", rank);
  if (down.size_bytes() != layers * down_bytes || up.size_bytes() != layers * up_bytes) return invalid("size", up.size_bytes());
  const LowRank call = {static_cast<char*>(down.untyped_data()) + index * down_bytes, static_cast<char*>(up.untyped_data()) + index * up_bytes,
                        ranks.typed_data() + size_t(index) * adapters * projections, edges.typed_data(), chosen.typed_data(),
                        x.typed_data(), out->typed_data(), Format(format), int(chosen.element_count()), projections, rank,
                        rows, columns, resolve(threads)};
  if (call.tokens != x.dimensions()[0] || call.tokens != out->dimensions()[0]) return invalid("count of tokens", call.tokens);
  if (edges.element_count() != projections + 1 || call.edges[projections] != rows) return invalid("count of rows", rows);
  for (int i = 0; i < call.tokens; ++i)
    if (call.chosen[i] >= adapters) return invalid("adapter", call.chosen[i]);
  for (int i = 0; i < adapters * projections; ++i)
    if (!within(call.ranks[i], rank + 1)) return invalid("rank", call.ranks[i]);
  resolve(path)->low_rank(call);
  return ffi::Error::Success();
}

ffi::Error route(Floats logits, Int live, ffi::Result<Ints> chosen, ffi::Result<Floats> weights, std::string_view path,
                 bool renormalize) {
  const int tokens = logits.dimensions()[0], experts = logits.dimensions()[1], k = chosen->dimensions()[1];
  if (!within(k - 1, experts)) return invalid("count of experts", k);
  std::fill_n(chosen->typed_data(), chosen->element_count(), 0);
  std::fill_n(weights->typed_data(), weights->element_count(), 0.f);
  resolve(path)->route({logits.typed_data(), chosen->typed_data(), weights->typed_data(), renormalize,
                        std::clamp(*live.typed_data(), 0, tokens), experts, k});
  return ffi::Error::Success();
}

ffi::Error mix(Floats x, Floats weights, Int live, ffi::Result<Floats> out, std::string_view path, int32_t threads) {
  const int tokens = x.dimensions()[0], k = x.dimensions()[1], width = x.dimensions()[2];
  if (weights.element_count() != size_t(tokens) * k) return invalid("size", weights.element_count());
  const Mix call = {x.typed_data(), weights.typed_data(), out->typed_data(), std::clamp(*live.typed_data(), 0, tokens), k, width,
                    resolve(threads)};
  resolve(path)->mix(call);
  std::fill(call.out + size_t(call.tokens) * width, call.out + out->element_count(), 0.f);
  return ffi::Error::Success();
}

ffi::Error take(Stack stack, Int layer, Ints ids, ffi::Result<Floats> out, std::string_view path, int32_t format, int32_t rows) {
  Matrix matrix = {nullptr, Format(format), rows, int(out->dimensions()[1])};
  if (auto error = locate(matrix, stack, *layer.typed_data()); error.failure()) return error;
  for (size_t i = 0; i < ids.element_count(); ++i) {
    const int row = ids.typed_data()[i];
    if (!within(row, rows)) return invalid("row", row);
    resolve(path)->take(matrix, row, out->typed_data() + i * matrix.columns);
  }
  return ffi::Error::Success();
}

ffi::Error normalize(Floats x, Int live, ffi::Result<Floats> out, std::string_view path, int32_t threads, float eps,
                     bool centred) {
  const int rows = out->dimensions()[0], width = out->dimensions()[1];
  if (x.element_count() != out->element_count()) return invalid("size", x.element_count());
  const Norm call = {x.typed_data(), out->typed_data(), eps, centred, std::clamp(*live.typed_data(), 0, rows), width, resolve(threads)};
  resolve(path)->normalize(call);
  std::fill(call.out + size_t(call.rows) * width, call.out + out->element_count(), 0.f);
  return ffi::Error::Success();
}

ffi::Error swiglu(Floats x, Int live, ffi::Result<Floats> out, std::string_view path, int32_t threads) {
  const int tokens = out->dimensions()[0], width = out->dimensions()[1];
  if (x.element_count() != 2 * out->element_count()) return invalid("size", x.element_count());
  const Swiglu call = {x.typed_data(), out->typed_data(), std::clamp(*live.typed_data(), 0, tokens), width, resolve(threads)};
  resolve(path)->swiglu(call);
  std::fill(call.out + size_t(call.tokens) * width, call.out + out->element_count(), 0.f);
  return ffi::Error::Success();
}

ffi::Error check_batch(const Attention& call, int tokens, int pool_pages) {
  if (call.starts[0] != 0) return invalid("first start", call.starts[0]);
  for (int sequence = 0; sequence < call.sequences; ++sequence) {
    const int begin = call.starts[sequence], end = call.starts[sequence + 1];
    if (end < begin || end > tokens) return invalid("start", end);
    for (int token = begin; token < end; ++token) {
      const int position = call.positions[token];
      if (!within(position, int64_t(call.max_pages) * kPage) || position != call.positions[begin] + token - begin)
        return invalid("position", position);
    }
    const int32_t* pages = call.pages + size_t(sequence) * call.max_pages;
    for (int i = 0; end > begin && i <= call.positions[end - 1] / kPage; ++i)
      if (!within(pages[i], pool_pages)) return invalid("page", pages[i]);
  }
  return ffi::Error::Success();
}

ffi::Error attention(Floats q, Floats k, Floats v, ffi::AnyBuffer, Int layer, Ints starts, Ints positions, Ints pages,
                     Floats rotation, Floats slopes, Floats sinks, Int window, ffi::Result<Floats> out,
                     ffi::Result<ffi::AnyBuffer> cache, std::string_view path, int32_t threads, int32_t format, float cap) {
  const int layers = cache->dimensions()[0], index = *layer.typed_data(), pairs = rotation.dimensions()[2];
  if (!within(index, layers)) return invalid("layer", index);
  if (2 * pairs > q.dimensions()[2]) return invalid("rotation", pairs);
  const size_t entries = size_t(layers) * cache->dimensions()[1] * k.dimensions()[1] * kPage;
  const int element_bytes = format == kFloat32 ? 4 : format == kInt8 ? 1 : 2;
  if (cache->size_bytes() != entries * entry_size(Format(format), q.dimensions()[2]) * element_bytes)
    return invalid("cache size", cache->size_bytes());
  const Attention call = {
      q.typed_data(), k.typed_data(), v.typed_data(), rotation.typed_data(), slopes.typed_data(),
      sinks.element_count() ? sinks.typed_data() : nullptr, starts.typed_data(), positions.typed_data(), pages.typed_data(),
      static_cast<char*>(cache->untyped_data()) + cache->size_bytes() / layers * index, out->typed_data(),
      Format(format), cap, int(pages.dimensions()[0]), int(pages.dimensions()[1]), int(q.dimensions()[1]),
      int(k.dimensions()[1]), int(q.dimensions()[2]), pairs, *window.typed_data(), resolve(threads)};
  if (auto error = check_batch(call, q.dimensions()[0], cache->dimensions()[1]); error.failure()) return error;
  resolve(path)->attention(call);
  std::fill(call.out + size_t(call.starts[call.sequences]) * call.heads * call.head_dim, call.out + out->element_count(), 0.f);
  return ffi::Error::Success();
}

ffi::Error sample(Floats logits, Ints rows, Ints positions, Ints adjustments, Ints offsets, Ints masks, Int live,
                  ffi::Result<Ints> out, std::string_view path, int32_t threads) {
  const int count = logits.dimensions()[0];
  if (rows.size_bytes() != count * sizeof(Row) || out->size_bytes() != count * sizeof(Sample)) return invalid("rows", count);
  const Sampling call = {
      logits.typed_data(), reinterpret_cast<const Row*>(rows.typed_data()),
      reinterpret_cast<const Adjustment*>(adjustments.typed_data()), positions.typed_data(), offsets.typed_data(),
      masks.typed_data(), reinterpret_cast<Sample*>(out->typed_data()), int(logits.dimensions()[1]),
      std::clamp(*live.typed_data(), 0, count), resolve(threads)};
  if (masks.dimensions()[1] != (call.vocab + 31) / 32) return invalid("mask width", masks.dimensions()[1]);
  for (int row = 0; row < call.live; ++row) {
    if (!within(call.rows[row].mask, masks.dimensions()[0] + 1)) return invalid("mask", row);
    for (int i = call.offsets[row]; i < call.offsets[row + 1]; ++i)
      if (!within(i, adjustments.dimensions()[0]) || !within(call.adjustments[i].token, call.vocab)) return invalid("adjustment", i);
  }
  std::fill(call.out, call.out + count, Sample{});
  resolve(path)->sample(call);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" bool jaxllm_can_run(const char* path) { return find_path(path, std::strlen(path)); }

extern "C" int jaxllm_exercise(const char* path, int kernel, float* out) {
  return exercise(*find_path(path, std::strlen(path)), kernel, out);
}

extern "C" void jaxllm_set_host(const char* path, int threads) {
  host_path = find_path(path, std::strlen(path));
  host_threads = threads;
}

extern "C" void jaxllm_encode(const char* path, Format format, const float* values, const float* trials, uint8_t* blocks,
                              int groups, int trial_count, int threads) {
  find_path(path, std::strlen(path))->encode({format, values, trials, blocks, groups, trial_count, threads});
}

extern "C" void jaxllm_feed_back(const char* path, float* values, const float* shares, const float* importance,
                                 const float* trials, uint16_t* scales, uint8_t* codes, int rows, int columns,
                                 int trial_count, int threads) {
  find_path(path, std::strlen(path))->feed_back({values, shares, importance, trials, scales, codes, rows, columns, trial_count, threads});
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_linear, linear,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Stack>().Arg<Int>().Arg<Int>().Ret<Floats>()
                                  .Attr<std::string_view>("path").Attr<int32_t>("format").Attr<int32_t>("threads"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_grouped, grouped,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Stack>().Arg<Ints>().Ret<Floats>()
                                  .Attr<std::string_view>("path").Attr<int32_t>("format").Attr<int32_t>("threads"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_low_rank, low_rank,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Ints>()
                                  .Arg<Ints>().Arg<Int>().Arg<Ints>().Ret<Floats>().Attr<std::string_view>("path")
                                  .Attr<int32_t>("format").Attr<int32_t>("threads"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_route, route,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Int>().Ret<Ints>().Ret<Floats>()
                                  .Attr<std::string_view>("path").Attr<bool>("renormalize"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_mix, mix,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Int>().Ret<Floats>()
                                  .Attr<std::string_view>("path").Attr<int32_t>("threads"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_take, take,
                              ffi::Ffi::Bind().Arg<Stack>().Arg<Int>().Arg<Ints>().Ret<Floats>()
                                  .Attr<std::string_view>("path").Attr<int32_t>("format").Attr<int32_t>("rows"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_normalize, normalize,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Int>().Ret<Floats>().Attr<std::string_view>("path")
                                  .Attr<int32_t>("threads").Attr<float>("eps").Attr<bool>("centred"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_swiglu, swiglu,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Int>().Ret<Floats>()
                                  .Attr<std::string_view>("path").Attr<int32_t>("threads"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_attention, attention,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Int>()
                                  .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Int>()
                                  .Ret<Floats>().Ret<ffi::AnyBuffer>().Attr<std::string_view>("path").Attr<int32_t>("threads")
                                  .Attr<int32_t>("format").Attr<float>("cap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_sample, sample,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Int>()
                                  .Ret<Ints>().Attr<std::string_view>("path").Attr<int32_t>("threads"));

#pragma GCC visibility pop

}  // namespace jaxllm

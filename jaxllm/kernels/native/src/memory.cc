// Zeros that cost neither time nor memory until they are used. XLA would write every byte, for seconds.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace jaxllm {
namespace {

namespace ffi = xla::ffi;

ffi::Error zeros(ffi::Result<ffi::AnyBuffer> out) {
  char *begin = static_cast<char*>(out->untyped_data()), *end = begin + out->size_bytes();
#ifdef __linux__
  // Private pages that are given back read as zeros.
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  char *first = begin + -reinterpret_cast<uintptr_t>(begin) % page, *last = end - reinterpret_cast<uintptr_t>(end) % page;
  if (first < last && madvise(first, last - first, MADV_DONTNEED) == 0) {
    std::memset(last, 0, end - last);
    end = first;
  }
#endif
  std::memset(begin, 0, end - begin);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_zeros, zeros, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());
#pragma GCC visibility pop

}  // namespace jaxllm

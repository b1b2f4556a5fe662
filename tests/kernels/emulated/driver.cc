// Runs one call of one instruction set's kernels. The arguments name it and give its sizes; arrays come on standard
// input, each after its length in bytes, and the result goes to standard output.
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "kernels.h"
#ifdef __x86_64__  // the instructions are those of the header beside this file, so any processor runs them
#undef BEGIN_TARGET
#undef END_TARGET
#define BEGIN_TARGET(isa)
#define END_TARGET
#undef SETTLE
#define SETTLE(vector)
#endif
#undef UNROLL  // which only slows the compiler
#define UNROLL
#include SOURCE
#include "check.cc"
#include "pool.cc"

struct Array {
  size_t bytes = 0;
  void* data = nullptr;
  Array() {
    if (fread(&bytes, sizeof bytes, 1, stdin) && bytes) fread(data = malloc(bytes), 1, bytes, stdin);
  }
  template <class T>
  operator T*() const { return static_cast<T*>(data); }
};

int main(int, char** words) {
  using namespace jaxllm;
  const std::string_view name = words[1];
  const auto n = [&](int index) { return atoi(words[2 + index]); };
  const Array out, in[11];
  constexpr int kThreads = 2;
  if (name == "linear") PATH.linear({{in[0], Format(n(0)), n(1), n(2)}, in[1], out, n(3), kThreads});
  if (name == "exercise") exercise(PATH, n(0), out);
  if (name == "take") PATH.take({in[0], Format(n(0)), n(1), n(2)}, n(3), out);
  if (name == "encode") PATH.encode({Format(n(0)), in[0], in[1], out, n(1), n(2), kThreads});
  if (name == "sample") PATH.sample({in[0], in[1], in[2], in[3], in[4], in[5], out, n(0), n(1), kThreads});
  if (name == "attention")
    PATH.attention({in[0], in[1], in[2], in[3], in[4], in[5], in[7], in[8], in[9], in[10], out, Format(n(0)),
                    *static_cast<float*>(in[6]), n(1), n(2), n(3), n(4), n(5), n(6), n(7), kThreads});
  fwrite(out.data, 1, out.bytes, stdout);
  if (name == "attention") fwrite(in[10].data, 1, in[10].bytes, stdout);
}

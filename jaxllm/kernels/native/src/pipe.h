// A stream of bytes each way between two devices. No call blocks.
#pragma once

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstring>

namespace jaxllm {

// What one side writes, in memory that two processes share. Zeros are an empty ring.
struct Ring {
  static constexpr uint64_t kBytes = 1 << 20;
  alignas(128) std::atomic<uint64_t> written;
  alignas(128) std::atomic<uint64_t> read;
  alignas(128) std::atomic<bool> writer_sleeps;
  alignas(128) char bytes[kBytes];
};

// The bytes go through a socket, or through two rings. Then the socket only wakes a side that sleeps, or tells of its end.
class Pipe {
 public:
  // It takes over the socket. `rings` is a mapping of two, or null, and the two sides differ in `first`.
  Pipe(int socket, Ring* rings, bool first)
      : socket_(socket), rings_(rings), out_(rings ? rings + first : nullptr), in_(rings ? rings + !first : nullptr) {}
  Pipe(const Pipe&) = delete;

  ~Pipe() {
    close(socket_);
    if (rings_) munmap(rings_, 2 * sizeof(Ring));
  }

  // These two return how many bytes they could move.
  size_t write(const char* from, size_t size) {
    if (!rings_) return moved(send(socket_, from, size, MSG_DONTWAIT | MSG_NOSIGNAL));
    const uint64_t at = out_->written;
    size = std::min({uint64_t(size), Ring::kBytes - (at - out_->read), Ring::kBytes - at % Ring::kBytes});
    std::memcpy(out_->bytes + at % Ring::kBytes, from, size);
    return advance(out_->written, at, size);
  }

  size_t read(char* to, size_t size) {
    if (!rings_) return moved(recv(socket_, to, size, MSG_DONTWAIT));
    const uint64_t at = in_->read;
    size = std::min({uint64_t(size), in_->written - at, Ring::kBytes - at % Ring::kBytes});
    std::memcpy(to, in_->bytes + at % Ring::kBytes, size);
    return advance(in_->read, at, size);
  }

  // What to poll. Try to move bytes once more after this, and before sleeping: the other side may not have seen it yet.
  pollfd prepare_to_sleep(bool writing, bool reading) {
    if (rings_) out_->writer_sleeps = true;
    return {socket_, short(rings_ ? POLLIN : writing * POLLOUT | reading * POLLIN), 0};
  }

  void wake_up() {
    if (!rings_) return;
    out_->writer_sleeps = false;
    for (char bells[64]; moved(recv(socket_, bells, sizeof bells, MSG_DONTWAIT)) == sizeof bells;) {
    }
  }

  // A ring may still hold bytes that were written before its end.
  bool ended() const { return ended_; }
  void hang_up() const { shutdown(socket_, SHUT_RDWR); }

 private:
  size_t moved(ssize_t result) {
    ended_ |= result == 0 || (result < 0 && errno != EAGAIN && errno != EWOULDBLOCK && errno != EINTR);
    return std::max<ssize_t>(result, 0);
  }

  size_t advance(std::atomic<uint64_t>& position, uint64_t at, size_t size) {
    if (size) position = at + size;
    if (size && in_->writer_sleeps && in_->writer_sleeps.exchange(false)) send(socket_, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    return size;
  }

  const int socket_;
  Ring *const rings_, *const out_, *const in_;
  bool ended_ = false;
};

}  // namespace jaxllm

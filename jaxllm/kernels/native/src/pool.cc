#include "pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace jaxllm {
namespace {

using namespace std::chrono_literals;

// A decode step's kernels come microseconds apart, and waking a thread takes tens of them.
constexpr auto kSpin = 20us;
constexpr auto kWorkerPatience = 4000us;  // outlasts the pause between steps that cannot run ahead
constexpr auto kCallerPatience = 200us;

// A place to wait for a condition: spin, then offer the core to others, then sleep.
class Signal {
 public:
  template <class Ready>
  void wait(std::chrono::microseconds patience, Ready ready) {
    if (ready()) return;
    const auto start = std::chrono::steady_clock::now();
    for (auto now = start; now - start < patience; now = std::chrono::steady_clock::now()) {
      for (int i = 0; i < 16; ++i) {
        if (ready()) return;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
      }
      if (now - start > kSpin) std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }  // a sleeper has now either seen the condition or begun to wait
    wake_.notify_all();
  }

 private:
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// One thread's run of tasks. It works from the front, which keeps its reads in order, and others steal from the back.
class alignas(64) Share {
 public:
  void assign(uint64_t begin, uint64_t end) { range_.store(begin << 32 | end, std::memory_order_relaxed); }

  int claim(bool front) {
    for (uint64_t range = range_.load(std::memory_order_relaxed);;) {
      const uint32_t begin = range >> 32, end = range;
      if (begin == end) return -1;
      if (range_.compare_exchange_weak(range, front ? range + (1ull << 32) : range - 1, std::memory_order_relaxed))
        return front ? begin : end - 1;
    }
  }

 private:
  std::atomic<uint64_t> range_{0};
};

// The workers of one caller. It never waits for a worker that has not begun, so a busy machine only costs it their help.
class Team {
 public:
  explicit Team(int size) : size(size), shares_(size) {
    try {
      for (int i = 1; i < size; ++i) std::thread(&Team::serve, this, i).detach();
    } catch (const std::system_error&) {  // out of threads: the others steal those shares
    }
  }

  void run(int count, void (*task)(const void*, int), const void* context) {
    task_ = task;
    context_ = context;
    for (int64_t i = 0; i < size; ++i) shares_[i].assign((count * i + size - 1) / size, (count * (i + 1) + size - 1) / size);
    ++epoch_;
    opened_.notify();
    work(0);
    ++epoch_;
    left_.wait(kCallerPatience, [&] { return inside_ == 0; });
  }

  const int size;

 private:
  void serve(int self) {
    for (uint64_t seen = 0;;) {
      opened_.wait(kWorkerPatience, [&] { return epoch_ > seen; });
      ++inside_;
      const uint64_t epoch = epoch_;
      if (epoch % 2) work(self);
      seen = epoch + epoch % 2;
      if (--inside_ == 0) left_.notify();
    }
  }

  void work(int self) {
    for (int i = 0; i < size; ++i) {
      Share& share = shares_[(self + i) % size];
      for (int index; (index = share.claim(i == 0)) >= 0;) task_(context_, index);
    }
  }

  std::vector<Share> shares_;
  alignas(64) std::atomic<uint64_t> epoch_{0};  // odd while workers may join
  void (*task_)(const void*, int) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<int> inside_{0};
  Signal opened_, left_;
};

// Teams are never destroyed, as their threads may outlive static destructors. There is one for each concurrent caller.
std::mutex idle_mutex;
auto& idle_teams = *new std::vector<Team*>;

Team* borrow_team(int size) {
  std::lock_guard lock(idle_mutex);
  for (size_t i = idle_teams.size(); i-- > 0;) {
    Team* team = idle_teams[i];
    if (team->size != size) continue;
    idle_teams.erase(idle_teams.begin() + i);
    return team;
  }
  return new Team(size);
}

}  // namespace

void parallel(int threads, int count, void (*task)(const void*, int), const void* context) {
  if (threads <= 1 || count <= 1) {
    for (int i = 0; i < count; ++i) task(context, i);
    return;
  }
  Team* team = borrow_team(threads);
  team->run(count, task, context);
  std::lock_guard lock(idle_mutex);
  idle_teams.push_back(team);
}

void* scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> buffer;
  if (buffer.size() * sizeof(Line) < bytes) buffer.resize(bytes / sizeof(Line) + 1);
  return buffer.data();
}

}  // namespace jaxllm

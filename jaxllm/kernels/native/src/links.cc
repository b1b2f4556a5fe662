// Moves rows of arrays between the devices of a mesh. jaxllm/mesh/native_links.py makes the collectives out of this.
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "cipher.h"
#include "pipe.h"

#include "xla/ffi/api/ffi.h"

namespace jaxllm {
namespace {

namespace ffi = xla::ffi;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Devices of a stage reach an exchange within microseconds of each other, and waking a thread takes tens of them.
// After kSpin the core is offered to others at each try, since the peer itself may be waiting for it.
constexpr auto kSpin = 5us;
constexpr auto kPatience = 2000us;
constexpr int kNapMilliseconds = 100;  // between looks at the alarm
constexpr size_t kRecordBytes = 1 << 16;  // so that the first rows are opened while the last are on their way

// It goes from each exchange of a program to the next, which keeps them in order. It mirrors LEDGER in links.py.
struct Ledger {
  uint32_t device, calls, sent, received, microseconds_inside, microseconds_between;
};

struct Header {
  uint32_t number, rows, row_bytes;
};

// A header and its rows. The receiver knows what is due, and so never takes a length from the other side.
// It is laid out in records, each followed by its tag if the pipe is encrypted: the header, then runs of whole rows.
struct Message {
  Header header;
  size_t tag_bytes;
  std::unique_ptr<char[]> bytes;
  size_t done = 0, checked = 0;  // bytes that have moved, and those that are known to be right

  size_t record_rows() const { return std::max<size_t>(1, tag_bytes ? kRecordBytes / header.row_bytes : header.rows); }
  size_t row_at(size_t row) const { return sizeof header + row * header.row_bytes + (tag_bytes ? tag_bytes * (1 + row / record_rows()) : 0); }
  size_t size() const { return row_at(header.rows - 1) + header.row_bytes + tag_bytes; }

  // Of the record that starts at this byte, without its tag.
  size_t record_bytes(size_t at) const { return at ? std::min(record_rows() * header.row_bytes, size() - at - tag_bytes) : sizeof header; }
};

struct Peer {
  std::unique_ptr<Pipe> pipe;  // none for the device itself, or for one that it never talks to
  std::unique_ptr<Cipher> sealer, opener;  // if the pipe is encrypted
  std::deque<Message> out, in;
  uint32_t sent = 0, received = 0;  // messages

  bool reading() const { return !in.empty() && in.back().done < in.back().size(); }
};

struct Failure {
  int device;
  const char* what;
};

// One device's side. `sources` has, for each device of the mesh, the `slots` devices whose rows it gets, or -1.
class Endpoint {
 public:
  Endpoint(int device, int devices, const volatile int* alarm) : device_(device), peers_(devices), alarm_(alarm) {}

  void attach(int other, std::unique_ptr<Pipe> pipe) { peers_[other].pipe = std::move(pipe); }

  bool encrypt(int other, const Libcrypto& library, const char* sending_key, const char* receiving_key) {
    Peer& peer = peers_[other];
    peer.sealer = std::make_unique<Cipher>(library, sending_key, true);
    peer.opener = std::make_unique<Cipher>(library, receiving_key, false);
    return peer.sealer->sound() && peer.opener->sound();
  }

  void hang_up() const {
    for (const Peer& peer : peers_)
      if (peer.pipe) peer.pipe->hang_up();
  }

  // Start to send `sending` rows, and to receive `arriving` rows from each source.
  void post(const char* x, uint32_t row_bytes, uint32_t sending, uint32_t arriving, const int32_t* sources, int slots,
            Ledger& ledger) {
    for (size_t other = 0; sending && other < peers_.size(); ++other) {
      if (!std::count(sources + other * slots, sources + (other + 1) * slots, device_)) continue;
      Peer& peer = peers_[other];
      Message message = make(peer, peer.sent, sending, row_bytes);
      fill(peer, message, x);
      if (other == device_) message.done = message.size();
      else ledger.sent += message.size();
      (other == device_ ? peer.in : peer.out).push_back(std::move(message));
      if (other != device_) pump(other);
    }
    for (int slot = 0; arriving && slot < slots; ++slot) {
      const int source = sources[device_ * slots + slot];
      if (source < 0 || source == device_) continue;
      Peer& peer = peers_[source];
      peer.in.push_back(make(peer, peer.received, arriving, row_bytes));
      ledger.received += peer.in.back().size();
      pump(source);
    }
  }

  // Wait for all that was posted for these sources, and lay it out as [rows, slots, row_bytes]. The rest is zeros.
  void complete(char* out, size_t rows, size_t row_bytes, const int32_t* own_sources, int slots) {
    wait([&] {
      const auto missing = [&](int source) { return source >= 0 && peers_[source].reading(); };
      const auto unsent = [](const Peer& peer) { return !peer.out.empty(); };  // or its reader would wait for our next call
      return std::none_of(own_sources, own_sources + slots, missing) && std::none_of(peers_.begin(), peers_.end(), unsent);
    });
    for (int slot = 0; slot < slots; ++slot) {
      size_t row = 0;
      if (const int source = own_sources[slot]; source >= 0) {
        for (const Message& message : peers_[source].in) {
          if (message.header.row_bytes != row_bytes || message.header.rows > rows - row) throw Failure{device_, "mixed up"};
          for (size_t i = 0; i < message.header.rows; ++i, ++row)
            std::memcpy(out + (row * slots + slot) * row_bytes, message.bytes.get() + message.row_at(i), row_bytes);
        }
        peers_[source].in.clear();
      }
      for (; row < rows; ++row) std::memset(out + (row * slots + slot) * row_bytes, 0, row_bytes);
    }
  }

  int devices() const { return peers_.size(); }

  std::mutex in_use;
  std::string failure;  // the first, after which the streams are out of step for good
  Clock::time_point left;

 private:
  static Message make(const Peer& peer, uint32_t& count, uint32_t rows, uint32_t row_bytes) {
    Message message = {{count++, rows, row_bytes}, size_t(peer.sealer ? Cipher::kTagBytes : 0)};
    message.bytes.reset(new char[message.size()]);
    return message;
  }

  // Sealing takes the place of the copy.
  void fill(Peer& peer, Message& message, const char* rows) const {
    for (size_t at = 0, size; at < message.size(); at += size + message.tag_bytes) {
      size = message.record_bytes(at);
      const char* from = at ? std::exchange(rows, rows + size) : reinterpret_cast<const char*>(&message.header);
      if (!peer.sealer) std::memcpy(message.bytes.get() + at, from, size);
      else if (!peer.sealer->seal(from, size, message.bytes.get() + at)) throw Failure{device_, "cannot encrypt"};
    }
  }

  // Open the records that have come in full, and see that the header is the one that was due.
  void check(int other, Message& message) {
    Cipher* const opener = peers_[other].opener.get();
    for (size_t& at = message.checked; at < message.done;) {
      const size_t size = message.record_bytes(at), end = at + size + message.tag_bytes;
      if (end > message.done) break;
      if (opener && !opener->open(message.bytes.get() + at, size)) throw Failure{other, "not authentic"};
      if (!at && std::memcmp(message.bytes.get(), &message.header, size)) throw Failure{other, "out of step"};
      at = end;
    }
  }

  // Move what can be moved now, and say whether anything was.
  bool pump(int other) {
    Peer& peer = peers_[other];
    if (peer.out.empty() && !peer.reading()) return false;
    if (!peer.pipe) throw Failure{other, "not connected"};
    size_t moved = 0;
    while (!peer.out.empty()) {
      Message& message = peer.out.front();
      const size_t count = peer.pipe->write(message.bytes.get() + message.done, message.size() - message.done);
      moved += count;
      if ((message.done += count) < message.size()) break;
      peer.out.pop_front();
    }
    for (Message& message : peer.in) {
      if (message.done == message.size()) continue;
      const size_t count = peer.pipe->read(message.bytes.get() + message.done, message.size() - message.done);
      moved += count;
      message.done += count;
      check(other, message);
      if (message.done < message.size()) break;
    }
    if (!moved && peer.pipe->ended()) throw Failure{other, "closed"};
    return moved;
  }

  bool pump_all() {
    bool moved = false;
    for (size_t other = 0; other < peers_.size(); ++other) moved |= pump(other);
    return moved;
  }

  template <class Done>
  void wait(Done done) {
    for (auto since = Clock::now(); !done();) {
      const bool moved = pump_all();
      const auto now = Clock::now();
      if (moved) since = now;
      else if (now - since > kPatience) nap();
      else if (now - since > kSpin) std::this_thread::yield();
    }
  }

  void nap() {
    std::vector<pollfd> events;
    std::vector<Pipe*> pipes;
    for (const Peer& peer : peers_) {
      if (peer.out.empty() && !peer.reading()) continue;
      events.push_back(peer.pipe->prepare_to_sleep(!peer.out.empty(), peer.reading()));
      pipes.push_back(peer.pipe.get());
    }
    if (!pump_all() && !poll(events.data(), events.size(), kNapMilliseconds) && *alarm_) throw Failure{device_, "alarm"};
    for (Pipe* pipe : pipes) pipe->wake_up();
  }

  const int device_;
  std::vector<Peer> peers_;
  const volatile int* alarm_;
};

// By mesh and device. Never destroyed, as a call may outlive static destructors.
std::mutex registry_mutex;
auto& registry = *new std::map<std::pair<int, int>, std::shared_ptr<Endpoint>>;

std::shared_ptr<Endpoint> find(int mesh, int device) {
  std::lock_guard lock(registry_mutex);
  const auto found = registry.find({mesh, device});
  return found == registry.end() ? nullptr : found->second;
}

ffi::Error failed(const Failure& failure) {
  return {ffi::ErrorCode::kUnavailable, "jaxllm links: device " + std::to_string(failure.device) + ": " + failure.what + "."};
}

uint32_t microseconds(Clock::duration time) { return std::chrono::round<std::chrono::microseconds>(time).count(); }

using Words = ffi::BufferR1<ffi::U32>;
using Int = ffi::BufferR0<ffi::S32>;

// Posts x unless that is empty, then completes into `out` unless that is.
ffi::Error exchange(Words before, ffi::AnyBuffer x, Int sending, Int arriving, ffi::Result<Words> after,
                    ffi::Result<ffi::AnyBuffer> out, int32_t mesh, ffi::Span<const int32_t> sources) {
  const auto began = Clock::now();
  if (before.size_bytes() != sizeof(Ledger)) return ffi::Error::InvalidArgument("jaxllm links: the ledger has another size");
  Ledger ledger = *reinterpret_cast<const Ledger*>(before.typed_data());
  const auto endpoint = find(mesh, ledger.device);
  if (!endpoint) return failed({int(ledger.device), "closed"});
  std::lock_guard lock(endpoint->in_use);
  if (!endpoint->failure.empty()) return {ffi::ErrorCode::kUnavailable, endpoint->failure};
  const int slots = sources.size() / endpoint->devices();
  try {
    if (x.element_count()) {
      const int rows = x.dimensions()[0];
      endpoint->post(static_cast<const char*>(x.untyped_data()), x.size_bytes() / rows, std::clamp(*sending.typed_data(), 0, rows),
                     std::clamp(*arriving.typed_data(), 0, rows), sources.begin(), slots, ledger);
    }
    if (out->element_count()) {
      const size_t rows = out->dimensions()[0];
      endpoint->complete(static_cast<char*>(out->untyped_data()), rows, out->size_bytes() / rows / slots,
                         sources.begin() + ledger.device * slots, slots);
    }
  } catch (const Failure& failure) {
    endpoint->hang_up();  // so that no other device waits for this one
    endpoint->failure = failed(failure).message();
    return failed(failure);
  }
  if (ledger.calls++) ledger.microseconds_between += microseconds(began - endpoint->left);
  ledger.microseconds_inside += microseconds((endpoint->left = Clock::now()) - began);
  *reinterpret_cast<Ledger*>(after->typed_data()) = ledger;
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" size_t jaxllm_shared_bytes() { return 2 * sizeof(Ring); }

// While `*alarm` is set, an exchange that has to sleep fails.
extern "C" void jaxllm_links_open(int mesh, int device, int devices, const int* alarm) {
  std::lock_guard lock(registry_mutex);
  registry[{mesh, device}] = std::make_shared<Endpoint>(device, devices, alarm);
}

// Takes over `socket`. `memory` is a file of jaxllm_shared_bytes() that the other side maps too, or -1. Returns an errno.
extern "C" int jaxllm_links_attach(int mesh, int device, int other, int socket, int memory) {
  void* rings = memory < 0 ? nullptr : mmap(nullptr, jaxllm_shared_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  const int error = rings == MAP_FAILED ? errno : 0;
  auto pipe = std::make_unique<Pipe>(socket, error ? nullptr : static_cast<Ring*>(rings), device < other);
  if (!error) find(mesh, device)->attach(other, std::move(pipe));
  return error;
}

// For an attached pipe, before its first exchange. Returns whether the library can.
extern "C" int jaxllm_links_encrypt(int mesh, int device, int other, const Libcrypto* library, const char* sending_key,
                                    const char* receiving_key) {
  return find(mesh, device)->encrypt(other, *library, sending_key, receiving_key);
}

extern "C" void jaxllm_links_close(int mesh, int device) {
  if (const auto endpoint = find(mesh, device)) endpoint->hang_up();
  std::lock_guard lock(registry_mutex);
  registry.erase({mesh, device});
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxllm_exchange, exchange,
                              ffi::Ffi::Bind().Arg<Words>().Arg<ffi::AnyBuffer>().Arg<Int>().Arg<Int>().Ret<Words>()
                                  .Ret<ffi::AnyBuffer>().Attr<int32_t>("mesh").Attr<ffi::Span<const int32_t>>("sources"));

#pragma GCC visibility pop

}  // namespace jaxllm

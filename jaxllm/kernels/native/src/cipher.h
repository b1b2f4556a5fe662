// Seals or opens the records of one direction of a pipe, with OpenSSL's AES-256-GCM. Its twin is jaxllm/mesh/net/cipher.py.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>

namespace jaxllm {

// Functions of a libcrypto that is found at run time, so building needs none. In the order of libcrypto.py.
struct Libcrypto {
  void* (*context_new)();
  void (*context_free)(void* context);
  int (*control)(void* context, int command, int size, void* value);
  const void* (*aes_256_gcm)();
  int (*init)(void* context, const void* cipher, void* engine, const void* key, const void* nonce, int sealing);
  int (*update)(void* context, void* to, int* written, const void* from, int size);
  int (*finish)(void* context, void* to, int* written);
};

class Cipher {
 public:
  static constexpr int kKeyBytes = 32, kTagBytes = 16;

  Cipher(const Libcrypto& library, const char* key, bool sealing)
      : library_(library), context_(library.context_new()), sealing_(sealing) {
    sound_ = context_ && library_.init(context_, library_.aes_256_gcm(), nullptr, key, nullptr, sealing_) > 0;
  }
  Cipher(const Cipher&) = delete;
  ~Cipher() { library_.context_free(context_); }

  // After one failure, every call fails.
  bool sound() const { return sound_; }

  // A record is `size` bytes and then their tag.
  bool seal(const char* from, size_t size, char* record) {
    return next(from, size, record) && (sound_ = finish() && library_.control(context_, kGetTag, kTagBytes, record + size) > 0);
  }

  // In place. It fails unless this is the record that was due.
  bool open(char* record, size_t size) {
    return next(record, size, record) && (sound_ = library_.control(context_, kSetTag, kTagBytes, record + size) > 0 && finish());
  }

 private:
  static constexpr int kGetTag = 0x10, kSetTag = 0x11;  // EVP_CTRL_AEAD_GET_TAG and EVP_CTRL_AEAD_SET_TAG
  static constexpr uint64_t kRecordsPerKey = 4096;

  bool next(const char* from, size_t size, char* to) {
    const uint64_t number = count_++;
    return sound_ = sound_ && (!number || number % kRecordsPerKey || change_key()) && apply(number, from, size, to);
  }

  // GCM makes the same bytes of zeros whether it seals or opens.
  bool change_key() {
    char key[kKeyBytes] = {};
    const bool changed = apply(UINT64_MAX, key, sizeof key, key) && library_.init(context_, nullptr, nullptr, key, nullptr, sealing_) > 0;
    for (volatile char& byte : key) byte = 0;
    return changed;
  }

  bool apply(uint64_t number, const char* from, size_t size, char* to) {
    uint8_t nonce[12] = {};
    for (int i = 0; i < 8; ++i) nonce[11 - i] = number >> 8 * i;
    int written = 0;
    return size <= INT_MAX && library_.init(context_, nullptr, nullptr, nullptr, nonce, sealing_) > 0 &&
           library_.update(context_, to, &written, from, size) > 0 && size_t(written) == size;
  }

  bool finish() {
    char none[kTagBytes];
    int written;
    return library_.finish(context_, none, &written) > 0;
  }

  const Libcrypto library_;
  void* const context_;
  const int sealing_;
  uint64_t count_ = 0;
  bool sound_;
};

}  // namespace jaxllm

//go:build linux && cgo

#include "kvcache.h"

#include <algorithm>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

namespace {

// Memory is freed in stream order, so dropping it does not wait for the copies that read it.
using Memory = std::unique_ptr<void, void (*)(void *)>;

struct Sequence {
  Memory memory{nullptr, nullptr};
  size_t size = 0, capacity = 0;

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(memory.get()); }
};

} // namespace

struct kv_cache {
  const gpumem_api *api;
  gpumem_stream stream;
  int64_t limit;
  kv_copy copy_async;
  gpumem_pool pool = 0;
  std::map<int, Sequence> sequences{};
  std::string error{};

  ~kv_cache() {
    sequences.clear();
    if (pool != 0) api->pool_close(pool);
  }

  void check(gpumem_status status) const {
    if (status != GPUMEM_OK) throw std::runtime_error(api->last_error());
  }

  void copy(uintptr_t dst, uintptr_t src, size_t size) const {
    if (size > 0 && copy_async(dst, src, size, stream.handle) != 0) throw std::runtime_error("a copy failed");
  }

  Memory allocate(size_t size) {
    if (pool == 0) {
      check(api->pool_open(stream.device, "kv cache", GPUMEM_POOL_EAGER, &pool));
      check(api->pool_set_limit(pool, limit));
    }
    void *address = nullptr;
    check(api->alloc(stream, size, pool, 0, &address));
    return {address, api->free_quickly};
  }

  void append(Sequence &sequence, kv_span rows) {
    if (rows.size > sequence.capacity - sequence.size) {
      const size_t capacity = std::max(2 * sequence.capacity, sequence.size + rows.size);
      Sequence grown{allocate(capacity), sequence.size, capacity};
      copy(grown.address(), sequence.address(), sequence.size);
      sequence = std::move(grown);
    }
    copy(sequence.address() + sequence.size, rows.address, rows.size);
    sequence.size += rows.size;
  }
};

kv_cache *kv_new(const gpumem_api *api, gpumem_stream stream, int64_t limit, kv_copy copy) {
  return new kv_cache{api, stream, limit, copy};
}

void kv_delete(kv_cache *cache) { delete cache; }

const char *kv_append(kv_cache *cache, int sequence, kv_span rows) {
  try { // no exception may reach Go
    cache->append(cache->sequences[sequence], rows);
    return nullptr;
  } catch (const std::exception &failure) {
    cache->error = failure.what();
    return cache->error.c_str();
  }
}

kv_span kv_contents(const kv_cache *cache, int sequence) {
  const auto found = cache->sequences.find(sequence);
  return found == cache->sequences.end() ? kv_span{} : kv_span{found->second.address(), found->second.size};
}

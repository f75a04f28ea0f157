// Wraps the original allocator: the one that PyTorch chose when it was loaded, and that gpumem replaces. It
// still serves each MemPool that has a custom allocator, and every tensor while caching is off.
#pragma once

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <thread>

#include "library.h"

namespace gpumem {

class Original {
 public:
  explicit Original(caching::CUDAAllocator* allocator) : allocator_(allocator), native_(allocator->name() == "native") {}

  caching::CUDAAllocator* operator->() const { return allocator_; }

  // Whether this is PyTorch's native caching allocator. The alternative, cudaMallocAsync, has no custom pools
  // and cannot turn caching off. It therefore never holds memory under gpumem, and it refuses most settings.
  bool native() const { return native_; }

  // Whether the original allocator has been used, and so may hold memory.
  bool used() const { return used_; }

  // Whether the original allocator serves every tensor, as it does while caching is off.
  bool serves_all() const { return serves_all_.load(std::memory_order_relaxed); }

  void init(int device_count) {
    allocator_->init(device_count);
    enable_caching(allocator_->isEnabled());
  }

  void enable_caching(bool on) {
    allocator_->enable(on);
    serves_all_ = native_ && (!on || c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true);
  }

  bool has_pool(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    return pools_.count(id);
  }

  // Whether the original allocator may hold memory of a pool. The id 0 stands for all pools.
  bool has_part_in(MempoolId_t id) { return id == MempoolId_t{} ? used() : has_pool(id); }

  template <class Source>
  void open_pool(DeviceIndex device, MempoolId_t id, Source source) {
    allocator_->createOrIncrefPool(device, id, source);
    used_ = true;
    std::lock_guard lock(mutex_);
    pools_.insert(id);
  }

  c10::DataPtr allocate(gpumem_stream stream, size_t size) {
    used_ = true;
    void* buffer = allocator_->raw_alloc_with_stream(size, raw(stream));
    return {buffer, buffer, allocator_->raw_deleter(), c10::Device(c10::kCUDA, stream.device)};
  }

  // Allocates from one of the original allocator's pools if a free block there fits, as use_on_oom asks. The
  // pool does not grow.
  c10::DataPtr allocate_cached(gpumem_stream stream, size_t size, MempoolId_t id) {
    auto fits = [&](const auto& block) { return !block.active && block.size >= size; };
    auto serves = [&](const caching::SegmentInfo& segment) {
      return segment.stream == raw(stream) && segment.is_large == (size > c10::CachingAllocator::kSmallSize) && std::ranges::any_of(segment.blocks, fits);
    };
    if (!std::ranges::any_of(allocator_->snapshot(id).segments, serves)) return {};
    allocator_->beginAllocateToPool(stream.device, id, [thread = std::this_thread::get_id()](cudaStream_t) { return std::this_thread::get_id() == thread; });
    auto end = c10::make_scope_exit([&] { end_route(stream.device, id); });
    return allocate(stream, size);
  }

  // Tells the original allocator that a capture is open, until the result is destroyed. It then puts off
  // recording events, since it could never query an event that a capture has recorded. Before PyTorch 2.13 it
  // learns of a capture only through beginAllocateToPool, so we call that with a filter that accepts no stream.
  std::shared_ptr<void> note_capture(DeviceIndex device) {
    if (SINCE(13) || !used()) return nullptr;
    MempoolId_t id{++captures_, UINT64_MAX};
    allocator_->beginAllocateToPool(device, id, [](cudaStream_t) { return false; });
    return {nullptr, [this, device, id](void*) { end_route(device, id); }};
  }

 private:
  void end_route(DeviceIndex device, MempoolId_t id) {
    allocator_->endAllocateToPool(device, id);
    allocator_->releasePool(device, id);
  }

  caching::CUDAAllocator* allocator_;
  bool native_;
  std::atomic<bool> used_ = false, serves_all_ = false;
  std::atomic<uint64_t> captures_ = 0;

  std::mutex mutex_;  // guards pools_
  std::set<MempoolId_t> pools_;
};

}  // namespace gpumem

// Allocates and frees tensors' memory. This file chooses between gpumem and the original allocator, tries the
// remedies for a shortage, and informs PyTorch's profiler, history and observers.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include <unordered_set>

#include "fractions.h"
#include "history.h"
#include "routes.h"
#include "statistics.h"

namespace gpumem {

// Tensors are freed while the process exits, so these are never destroyed.
inline Routes& routes = *new Routes;
inline History& history = *new History;

inline void report_to_profiler(void* buffer, gpumem_buffer found, int sign) {
  gpumem_stats stats;
  if (found.size == 0 || api().stats(found.device, &stats) != GPUMEM_OK) return;
  c10::reportMemoryUsageToProfiler(buffer, sign * found.size, stats.all.bytes.current, stats.reserved, c10::Device(c10::kCUDA, found.device));
}

[[gnu::noinline]] inline gpumem_status free_observed(void* buffer) {
  if (auto* tracer = c10::impl::GPUTrace::get_trace()) (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(buffer));
  gpumem_buffer profiled = c10::memoryProfilingEnabled() ? lookup(buffer) : gpumem_buffer{};
  history.forget(buffer);
  gpumem_status status = api().free(buffer, history.tag_if_on());
  report_to_profiler(buffer, profiled, -1);
  return status;
}

inline bool observed() { return history.on() || c10::impl::GPUTrace::get_trace() || c10::memoryProfilingEnabled(); }

// Remembers the addresses that the original allocator has served. Allocator::raw_deallocate passes every buffer
// to our deleter, including the original allocator's. The set spares most frees a lookup: only an address that
// the original allocator has served at some time can be one of its buffers.
inline class Strays {
 public:
  c10::DataPtr note(c10::DataPtr buffer) {
    std::lock_guard lock(mutex_);
    addresses_.insert(buffer.get());
    deleter_ = buffer.get_deleter();
    return buffer;
  }

  bool try_delete(void* buffer) { return deleter_.load(std::memory_order_relaxed) && delete_if_noted(buffer); }

 private:
  [[gnu::noinline]] bool delete_if_noted(void* buffer) {
    if (std::lock_guard lock(mutex_); !addresses_.count(buffer)) return false;
    if (lookup(buffer).size > 0) return false;
    deleter_.load()(buffer);
    return true;
  }

  std::atomic<c10::DeleterFnPtr> deleter_ = nullptr;
  std::mutex mutex_;
  std::unordered_set<void*> addresses_;
}& strays = *new Strays;

inline void deleter(void* buffer) {
  if (!buffer || strays.try_delete(buffer)) return;
  if (observed()) return warn(free_observed(buffer));
  history.forget(buffer);
  api().free_quickly(buffer);
}

// Writes where in the Python program the current thread is. It points to the function in _site.c, which takes
// the GIL.
inline void (*write_site)(char* text, size_t room) = nullptr;

inline c10::DataPtr own(void* buffer, DeviceIndex device) { return {buffer, buffer, deleter, c10::Device(c10::kCUDA, device)}; }

class Buffers {
 public:
  Buffers(Original& original, Fractions& fractions, Statistics& statistics) : original_(original), fractions_(fractions), statistics_(statistics) {}

  // Allocates a buffer, at the address `at` if that is set. A training step calls this with cold CPU caches, so
  // the rare paths are in separate functions.
  c10::DataPtr serve(gpumem_stream stream, size_t size, void* at = nullptr) {
    auto [pool, custom] = routes.find(stream);
    if (custom || original_.serves_all()) return serve_from_original(stream, size);
    if (size == 0) return own(nullptr, stream.device);
    return observed() ? serve_observed(stream, size, pool, at) : allocate(stream, size, pool, 0, at);
  }

  void note_sharing() { any_shared_ = true; }

  void add_observer(caching::OutOfMemoryObserver observer) {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  void use_on_oom(DeviceIndex device, MempoolId_t id, bool use) {
    std::lock_guard lock(mutex_);
    last_resorts_.erase({device, id});
    if (use) last_resorts_.insert({device, id});
  }

 private:
  template <class Field>
  Field copy_of(const Field& field) {
    std::lock_guard lock(mutex_);
    return field;
  }

  [[gnu::always_inline]] c10::DataPtr allocate(gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag, void* buffer) {
    stream.flags |= GPUMEM_STREAM_ASK_BEFORE_SPILL;  // recover tries other remedies before it spills
    if (buffer) {
      check(api().alloc_at(stream, size, pool, tag, buffer));
    } else if (any_shared_.load(std::memory_order_relaxed)) {
      if (!pool) check(api().alloc_cached(stream, size, tag, &buffer));
      if (!buffer) collect_shared_tensors();
    }
    gpumem_status status = buffer ? GPUMEM_OK : api().alloc(stream, size, pool, tag, &buffer);
    return status == GPUMEM_OK ? own(buffer, stream.device) : recover(status, stream, size, pool, tag);
  }

  [[gnu::cold]] c10::DataPtr recover(gpumem_status status, gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag) {
    void* buffer = nullptr;
    auto is_short = [&] { return status == GPUMEM_ERROR_OUT_OF_MEMORY || status == GPUMEM_ERROR_WOULD_SPILL; };
    if (is_short() && collect_shared_tensors()) status = api().alloc(stream, size, pool, tag, &buffer);
    std::string explanation = api().last_error();
    if (c10::DataPtr spare = is_short() && !pool ? from_last_resorts(stream, size, tag) : c10::DataPtr()) return spare;
    if (status == GPUMEM_ERROR_WOULD_SPILL) {
      char site[512] = "";
      if (write_site) write_site(site, sizeof site);
      status = api().alloc_spilling(stream, size, pool, tag, site, &buffer);
      explanation = api().last_error();
    }
    if (is_short()) throw_out_of_memory(stream.device, size, explanation);
    check(status);
    return own(buffer, stream.device);
  }

  [[gnu::noinline]] c10::DataPtr serve_observed(gpumem_stream stream, size_t size, gpumem_pool pool, void* at) {
    Stack stack = history.gather(caching::RecordContext::STATE);
    c10::DataPtr made = allocate(stream, size, pool, history.on() ? history.tag(stack) : 0, at);
    if (made.get_deleter() != deleter) return made;
    void* buffer = made.get();
    if (stack) history.set_stack(buffer, stack);
    if (auto* tracer = c10::impl::GPUTrace::get_trace()) (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(buffer));
    if (c10::memoryProfilingEnabled()) report_to_profiler(buffer, lookup(buffer), 1);
    return made;
  }

  [[gnu::noinline]] c10::DataPtr serve_from_original(gpumem_stream stream, size_t size) {
    auto attempt = [&] {
      fractions_.limit_original(stream.device);
      c10::DataPtr buffer = original_.allocate(stream, size);
      fractions_.limit_gpumem(stream.device);
      return original_.serves_all() ? std::move(buffer) : strays.note(std::move(buffer));
    };
    try {
      return attempt();
    } catch (const c10::OutOfMemoryError&) {  // it cannot reach gpumem's idle memory
      check(api().trim(stream.device, nullptr, history.tag_if_on()));
    }
    try {
      return attempt();
    } catch (const c10::OutOfMemoryError&) {
      statistics_.count_error(stream.device);
      tell_observers(stream.device, size);
      throw;
    }
  }

  // Frees the tensors that were sent to other processes and are no longer used there. PyTorch frees them only
  // when asked.
  static bool collect_shared_tensors() {
    bool freed = false;
    auto* callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (const auto& key : callbacks->Keys()) freed |= callbacks->Create(key)->Execute();
    return freed;
  }

  c10::DataPtr from_last_resorts(gpumem_stream stream, size_t size, gpumem_tag tag) {
    for (auto [device, id] : copy_of(last_resorts_)) {
      gpumem_pool pool = device == stream.device ? find_pool(device, id).pool : 0;
      if (!pool) continue;
      if (original_.has_pool(id)) {
        if (c10::DataPtr buffer = original_.allocate_cached(stream, size, id)) return strays.note(std::move(buffer));
      } else if (void* buffer; api().alloc(stream, size, pool, tag, &buffer) == GPUMEM_OK) {
        return own(buffer, device);
      }
    }
    return {};
  }

  void tell_observers(DeviceIndex device, size_t size) {
    auto [free, total] = caching::get()->getMemoryInfo(device);
    for (const auto& observer : copy_of(observers_)) observer(device, size, fractions_.get(device) * total, free);
  }

  // The message starts with the same words as PyTorch's own, because programs search for them.
  [[noreturn]] void throw_out_of_memory(DeviceIndex device, size_t size, std::string explanation) {
    using c10::CachingAllocator::format_size;
    TORCH_CHECK_WITH(OutOfMemoryError, size < (1ULL << 60), "CUDA out of memory. Tried to allocate more than 1EB memory.");
    statistics_.count_error(device);
    auto [free, total] = caching::get()->getMemoryInfo(device);
    auto stats = caching::getDeviceStats(device);
    c10::reportOutOfMemoryToProfiler(size, stats.allocated_bytes[0].current, stats.reserved_bytes[0].current, c10::Device(c10::kCUDA, device));
    tell_observers(device, size);
    C10_THROW_ERROR(OutOfMemoryError, c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ", int{device},
                                               " has a total capacity of ", format_size(total), " of which ", format_size(free), " is free. ", explanation));
  }

  Original& original_;
  Fractions& fractions_;
  Statistics& statistics_;
  std::atomic<bool> any_shared_ = false;  // a tensor has been sent to another process

  std::mutex mutex_;  // guards the fields below
  std::set<std::pair<DeviceIndex, MempoolId_t>> last_resorts_;  // the pools made with use_on_oom
  std::vector<caching::OutOfMemoryObserver> observers_;
};

}  // namespace gpumem

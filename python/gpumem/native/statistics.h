// gpumem's counters, under the keys of torch.cuda.memory_stats.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>

#include "library.h"

namespace gpumem {

class Statistics {
 public:
  // Adds gpumem's figures for a device to those of the original allocator.
  void add_to(caching::DeviceStats& to, DeviceIndex device) {
    gpumem_stats stats;
    gpumem_layout layout;
    check(api().stats(device, &stats));
    check(api().layout(device, &layout));
    for (auto [kind, tally] : {std::pair{all, stats.all}, {small, stats.small}, {large, stats.large}}) {
      add(to.allocation[kind], tally.buffers);
      add(to.active[kind], tally.buffers);
      add(to.allocated_bytes[kind], tally.bytes);
      add(to.active_bytes[kind], tally.bytes);
      add(to.requested_bytes[kind], tally.requested_bytes);
    }
    // One page can serve both small and large tensors, so all figures about pages are reported as large.
    for (size_t kind : {all, large}) {
      add(to.segment[kind], layout.segments);
      add(to.reserved_bytes[kind], layout.reserved);
      add(to.inactive_split[kind], layout.free_blocks);
      add(to.inactive_split_bytes[kind], layout.stranded);
      auto& active = to.active_bytes[kind];
      active.current += stats.pending + stats.held;
      active.peak = std::max(active.peak, active.current);
    }
    to.num_device_alloc += layout.segments.added;
    to.num_device_free += layout.segments.removed;
    to.num_sync_all_streams += layout.device_waits;
    to.num_alloc_retries += stats.retries;
    to.max_split_size = -1;
    std::lock_guard lock(mutex_);
    to.num_ooms = errors_[device];
#if SINCE(13)
    for (auto& [id, reserved] : pools_[device]) {
      measure(device, id, reserved);
      to.reserved_bytes_by_private_pools[id][all] = to.reserved_bytes_by_private_pools[id][large] = reserved;
    }
#endif
  }

  // Samples a pool's reserved bytes, since gpumem keeps no peak for each pool. Call this when a route to the
  // pool ends: a pool grows only while allocations go to it.
  void measure_pool(DeviceIndex device, MempoolId_t id) {
    if (!SINCE(13)) return;
    std::lock_guard lock(mutex_);
    measure(device, id, pools_[device][id]);
  }

  // Counts an out-of-memory error that is raised to the script. The allocators' own counts will not do, since
  // they include failures that a later remedy cured.
  void count_error(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    errors_[device]++;
  }

  void reset_peaks(DeviceIndex device) {
    check(api().reset_peaks(device));
    reset_pools(device, &Stat::reset_peak);
  }

  void reset_totals(DeviceIndex device) {
    check(api().reset_totals(device));
    reset_pools(device, &Stat::reset_accumulated);
    std::lock_guard lock(mutex_);
    errors_[device] = 0;
  }

 private:
  using Stat = c10::CachingAllocator::Stat;
  using Kind = c10::CachingAllocator::StatType;
  static constexpr size_t all = size_t(Kind::AGGREGATE), small = size_t(Kind::SMALL_POOL), large = size_t(Kind::LARGE_POOL);

  static void add(Stat& to, gpumem_counter from) {
    to.current += from.current;
    to.peak += from.peak;
    to.allocated += from.added;
    to.freed += from.removed;
  }

  static void measure(DeviceIndex device, MempoolId_t id, Stat& reserved) {
    gpumem_pool_usage usage{};
    if (gpumem_pool pool = find_pool(device, id).pool) warn(api().pool_usage(pool, &usage));
    int64_t growth = usage.reserved - reserved.current;
    growth > 0 ? reserved.increase(growth) : reserved.decrease(-growth);
  }

  void reset_pools(DeviceIndex device, void (Stat::*reset)()) {
    std::lock_guard lock(mutex_);
    for (auto& [id, reserved] : pools_[device]) {
      measure(device, id, reserved);
      (reserved.*reset)();
    }
  }

  std::mutex mutex_;                                          // guards the fields below
  std::map<DeviceIndex, std::map<MempoolId_t, Stat>> pools_;  // the bytes that each pool has reserved
  std::map<DeviceIndex, int64_t> errors_;                     // the out-of-memory errors that were raised
};

}  // namespace gpumem

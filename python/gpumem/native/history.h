// PyTorch's memory history. gpumem records the events, each with a numeric tag. This file keeps PyTorch's stack
// for each tag, and joins events and stacks for a snapshot.
#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "library.h"

namespace gpumem {

using Stack = std::shared_ptr<c10::GatheredContext>;
using Trace = decltype(caching::SnapshotInfo::device_traces)::value_type;
using Annotation = decltype(caching::SnapshotInfo::external_annotations)::value_type;

class History {
 public:
  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;

  bool on() const { return on_.load(std::memory_order_relaxed); }

  void configure(bool on, caching::CreateContextFn gather, size_t length, caching::RecordContext when, bool clear, std::vector<std::string> skipped) {
    std::lock_guard lock(mutex_);
    length = std::clamp<size_t>(length, 1, SIZE_MAX / 4);
    if (on != on_ || length != length_ || clear) {
      // Ask for more events than PyTorch wants, since some of gpumem's events have no counterpart in PyTorch.
      check(api().set_history(on ? 2 * length + 64 : 0));
      first_ += calls_.size();
      calls_.clear();
      annotations_.clear();
      notes_.clear();
    }
    gather_ = on ? gather : nullptr;
    when_ = when;
    length_ = length;
    skipped_ = std::move(skipped);
    on_ = on;
  }

  // Gathers the current stack. This may take the GIL, so the caller must hold none of our locks.
  Stack gather(caching::RecordContext level) const {
    auto function = gather_.load();
    return function && when_.load() >= level ? function() : nullptr;
  }

  gpumem_tag tag(Stack stack) {
    std::lock_guard lock(mutex_);
    if (when_.load() < caching::RecordContext::ALLOC) stack = nullptr;
    calls_.push_back({std::move(stack), compile_contexts.empty() ? "N/A" : compile_contexts.back(), user_metadata});
    for (; calls_.size() > length_; first_++) calls_.pop_front();
    return first_ + calls_.size() - 1;
  }

  gpumem_tag tag_if_on() { return on() ? tag(gather(caching::RecordContext::ALL)) : 0; }

  void set_stack(const void* buffer, Stack stack) {
    std::lock_guard lock(mutex_);
    live_.erase(buffer);
    if (stack) live_[buffer] = std::move(stack);
    any_live_ = !live_.empty();
  }

  // Drops a freed buffer's stack. This is needed even while the history is off, since a buffer keeps its stack
  // until it is freed.
  void forget(const void* buffer) {
    if (any_live_.load(std::memory_order_relaxed)) set_stack(buffer, nullptr);
  }

  Stack stack_of(const void* buffer) {
    std::lock_guard lock(mutex_);
    auto found = live_.find(buffer);
    return found == live_.end() ? nullptr : found->second;
  }

  void annotate(const std::vector<std::pair<std::string, std::string>>& metadata) {
    Annotation entry(c10::cuda::current_device(), 0);
    entry.time_.t_ = now();
    entry.metadata_.insert(metadata.begin(), metadata.end());
    std::lock_guard lock(mutex_);
    annotations_.push_back(std::move(entry));
    if (annotations_.size() > length_) annotations_.pop_front();
  }

#if SINCE(14)
  // Adds a note about a live buffer to its device's trace.
  void note(const void* buffer, gpumem_buffer found, const std::string& text) {
    using Entry = caching::TraceEntry;
    Entry entry(Entry::ANNOTATE, found.device, reinterpret_cast<size_t>(buffer), found.size, nullptr, {}, 0, gather(caching::RecordContext::ALLOC), "N/A", text);
    entry.time_.t_ = now();
    std::lock_guard lock(mutex_);
    if (std::count(skipped_.begin(), skipped_.end(), "annotate")) return;
    notes_.push_back(std::move(entry));
    if (notes_.size() > length_) notes_.pop_front();
  }
#endif

  std::vector<Annotation> annotations() {
    std::lock_guard lock(mutex_);
    return {annotations_.begin(), annotations_.end()};
  }

  caching::SegmentInfo translate(DeviceIndex device, const gpumem_segment& from) {
    caching::SegmentInfo to;
    to.device = device;
    to.address = from.address;
    to.total_size = from.size;
    to.stream = reinterpret_cast<cudaStream_t>(from.stream);
    to.is_large = !from.small;
    to.is_expandable = !from.plain;
    to.owner_private_pool_id = pool_id(from.pool);
    for (const gpumem_block* b = from.blocks; b < from.blocks + from.block_count; b++) {
      auto& block = to.blocks.emplace_back();
      block.size = b->size;
      block.requested_size = b->requested_bytes;
      block.allocated = b->state == GPUMEM_LIVE;
      block.active = b->state != GPUMEM_IDLE;
      if (block.allocated && any_live_) block.context_when_allocated = stack_of(reinterpret_cast<void*>(b->buffer));
      to.allocated_size += block.allocated ? block.size : 0;
      to.active_size += block.active ? block.size : 0;
      to.requested_size += block.requested_size;
    }
    return to;
  }

  // Returns a device's latest trace entries. It merges gpumem's events, the notes, and the original allocator's
  // trace, `others`.
  Trace translate(DeviceIndex device, const gpumem_event* events, size_t count, Trace others) {
    using Entry = caching::TraceEntry;
    static const std::map<std::string_view, Entry::Action> actions = {
        {"alloc", Entry::ALLOC}, {"free_requested", Entry::FREE_REQUESTED}, {"free_completed", Entry::FREE_COMPLETED},
        {"segment_alloc", Entry::SEGMENT_ALLOC}, {"segment_free", Entry::SEGMENT_FREE}, {"segment_map", Entry::SEGMENT_MAP},
        {"oom", Entry::OOM}};
    std::lock_guard lock(mutex_);
    Trace trace;
    for (const gpumem_event* e = events + count; e != events && trace.size() < length_;) {
      e--;
      if (std::count(skipped_.begin(), skipped_.end(), e->action)) continue;
      Call call = e->tag - first_ < calls_.size() ? calls_[e->tag - first_] : Call{nullptr, "N/A", ""};
      trace.emplace_back(actions.at(e->action), device, e->address, e->size, reinterpret_cast<cudaStream_t>(e->stream), pool_id(e->pool), 0,
                         call.stack, call.compile_context, call.user_metadata);
      trace.back().time_.t_ = e->microseconds;
    }
    std::reverse(trace.begin(), trace.end());
    std::copy_if(notes_.begin(), notes_.end(), std::back_inserter(others), [&](const Entry& note) { return note.device_ == device; });
    if (others.empty()) return trace;
    trace.insert(trace.end(), others.begin(), others.end());
    std::stable_sort(trace.begin(), trace.end(), [](const Entry& a, const Entry& b) { return a.time_.t_ < b.time_.t_; });
    trace.erase(trace.begin(), trace.end() - std::min(trace.size(), length_));
    return trace;
  }

 private:
  struct Call {
    Stack stack;
    std::string compile_context, user_metadata;
  };

  static time_t now() { return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1); }

  std::atomic<bool> on_ = false, any_live_ = false;
  std::atomic<caching::CreateContextFn> gather_ = nullptr;
  std::atomic<caching::RecordContext> when_ = caching::RecordContext::NEVER;

  std::mutex mutex_;  // guards the fields below
  size_t length_ = 1;
  std::vector<std::string> skipped_;
  std::deque<Call> calls_;  // the latest calls, in the order of their tags
  gpumem_tag first_ = 1;    // the tag of calls_[0]
  std::deque<Annotation> annotations_;
  std::deque<caching::TraceEntry> notes_;
  std::unordered_map<const void*, Stack> live_;
};

}  // namespace gpumem

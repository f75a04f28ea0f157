// Stands in for PyTorch's own allocator, to which the backend passes some requests. Each block is a
// whole cudaMalloc. Calls that only have to arrive are noted in `calls`.
#pragma once

#include <list>

#include "c10_cuda.h"

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;
using Filter = std::function<bool(cudaStream_t)>;

class Native : public caching::CUDAAllocator {
 public:
  // Under any other name it refuses what cudaMallocAsync refuses.
  std::string backend = "native";
  std::string calls;
  std::string take_calls() { return std::exchange(calls, ""); }
  // PyTorch's allocator queries no event while this is true.
  bool knows_of_capture() const { return SINCE(13) ? captures_ > 0 : !routes_.empty(); }

  std::string name() override { return backend; }
  void init(int) override { initialized_ = true; }
  bool initialized() override { return initialized_; }
  void enable(bool on) override { enabled_ = on; }
  bool isEnabled() const override { return enabled_; }

  DataPtr allocate(size_t) override { FAIL("unexpected"); }
  void* raw_alloc(size_t) override { FAIL("unexpected"); }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    auto route = std::ranges::find_if(routes_, [&](auto& r) { return r.second(stream); });
    MempoolId_t pool = route == routes_.end() ? MempoolId_t{} : route->first;
    auto block = std::ranges::find_if(blocks_, [&](Block& b) { return !b.live && b.pool == pool && b.stream == stream && b.size >= size; });
    if (block == blocks_.end()) block = blocks_.insert(block, {grow(size), size, stream, pool});
    block->live = true;
    if (recording_) {
      trace_.emplace_back(caching::TraceEntry::ALLOC, 0, size_t(block->address), size, stream, pool, 0, nullptr, compile_context_, metadata_);
      trace_.back().time_.t_ = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
    }
    return block->address;
  }

  void raw_delete(void* address) override {
    if (!address) return;
    find(address).live = false;
    release([](Block& b) { return b.pool == MempoolId_t{}; });  // it serves those only while caching is off
  }

  c10::DeleterFnPtr raw_deleter() const override;

  void* getBaseAllocation(void* address, size_t* size) override {
    *size = find(address).size;
    return address;
  }

  void emptyCache(MempoolId_t pool) override {
    release([&](Block& b) { return uses_[b.pool] == 0 && (pool == MempoolId_t{} || b.pool == pool); });
  }

  double getMemoryFraction(DeviceIndex) override { return fraction_; }
  void setMemoryFraction(double fraction, DeviceIndex) override { native_only(), fraction_ = fraction; }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override { native_only(), observers_.push_back(observer); }

#if SINCE(11)
  void createOrIncrefPool(DeviceIndex, MempoolId_t pool, std::shared_ptr<CUDAAllocator>) override { native_only(), uses_[pool]++; }
#else
  void createOrIncrefPool(DeviceIndex, MempoolId_t pool, CUDAAllocator*) override { native_only(), uses_[pool]++; }
#endif
  void beginAllocateToPool(DeviceIndex, MempoolId_t pool, Filter filter) override { uses_[pool]++, routes_.emplace_front(pool, filter); }
  void endAllocateToPool(DeviceIndex, MempoolId_t pool) override { EXPECT(routes_.remove_if([&](auto& r) { return r.first == pool; }) == 1); }
  void releasePool(DeviceIndex, MempoolId_t pool) override { EXPECT(--uses_[pool] >= 0); }

  bool checkPoolLiveAllocations(DeviceIndex, MempoolId_t pool, const std::unordered_set<void*>& expected) override {
    return std::ranges::all_of(blocks_, [&](Block& b) { return b.pool != pool || b.live == expected.contains(b.address); });
  }

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    caching::DeviceStats stats;
    stats.num_ooms = failures_;
    for (Block& b : device == 0 ? blocks_ : std::list<Block>{}) {
      stats.reserved_bytes[0].increase(b.size);
      if (b.live) stats.allocated_bytes[0].increase(b.size);
    }
    return stats;
  }

#if SINCE(11)
  caching::SnapshotInfo snapshot(MempoolId_t pool, bool) override {
#else
  caching::SnapshotInfo snapshot(MempoolId_t pool) override {
#endif
    caching::SnapshotInfo info{};
    for (Block& b : blocks_) {
      if (pool != MempoolId_t{} && pool != b.pool) continue;
      auto& segment = info.segments.emplace_back();
      segment.address = size_t(b.address), segment.total_size = b.size, segment.stream = b.stream;
      segment.is_large = b.size > MiB, segment.owner_private_pool_id = b.pool;
      auto& block = segment.blocks.emplace_back();
      block.size = b.size, block.active = block.allocated = b.live;
    }
    info.device_traces = {trace_, {}};
    return info;
  }

#if SINCE(11)
  void recordHistory(bool on, caching::CreateContextFn, size_t, caching::RecordContext, bool, const std::vector<std::string>&) override {
#else
  void recordHistory(bool on, caching::CreateContextFn, size_t, caching::RecordContext, bool) override {
#endif
    native_only(), recording_ = on;
  }
  void pushCompileContext(std::string& context) override { compile_context_ = context; }
  void popCompileContext() override { compile_context_ = "N/A"; }
  void setUserMetadata(const std::string& metadata) override { native_only(), metadata_ = metadata; }

  using CUDAAllocator::recordStream;
  void recordStream(const DataPtr& buffer, CUDAStream) override {
    if (buffer.get_deleter() == raw_deleter()) calls += "recordStream;";
  }
  void copy_data(void*, const void*, size_t) const override { const_cast<Native*>(this)->calls += "copy_data;"; }
  void resetAccumulatedStats(DeviceIndex) override { calls += "resetAccumulatedStats;"; }
  void resetPeakStats(DeviceIndex) override { calls += "resetPeakStats;"; }
  void setNoSplit(DeviceIndex, MempoolId_t) override { calls += "setNoSplit;"; }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override { calls += "attachAllocatorTraceTracker;"; }
  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override { calls += c10::str("enablePeerAccess ", +device, " ", +owner, ";"); }
  caching::ShareableHandle shareIpcHandle(void* address) override { return {0, c10::str("native ", size_t(find(address).address))}; }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return {reinterpret_cast<void*>(std::stoull(handle.substr(7))), [](void*) {}}; }
#if SINCE(12)
  void attachOomRejectionObserver(caching::OomRejectionObserver) override { FAIL("unexpected"); }
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void*) override { return calls += "getContextForPointer;", nullptr; }
#endif
#if SINCE(13)
  void markCaptureBegin(DeviceIndex) override { captures_++; }
  void markCaptureEnd(DeviceIndex) override { EXPECT(--captures_ >= 0); }
  DataPtr allocateWithAddress(size_t, void*) override { return calls += "allocateWithAddress;", DataPtr(); }
#endif
#if SINCE(14)
  void annotateMemory(const void*, const std::string&) override { calls += "annotateMemory;"; }
#endif

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { FAIL("unexpected"); }
  void cacheInfo(DeviceIndex, size_t*) override { FAIL("unexpected"); }
  cudaError_t memcpyAsync(void*, int, const void*, int, size_t, cudaStream_t, bool) override { FAIL("unexpected"); }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex, MempoolId_t) override { FAIL("unexpected"); }
  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex, std::shared_ptr<caching::AllocatorState>) override { FAIL("unexpected"); }

 private:
  struct Block {
    void* address;
    size_t size;
    cudaStream_t stream;
    MempoolId_t pool;
    bool live = false;
  };

  void native_only() { TORCH_CHECK(backend == "native", backend, " does not support this"); }

  Block& find(void* address) {
    auto block = std::ranges::find(blocks_, address, &Block::address);
    TORCH_CHECK(block != blocks_.end() && block->live, "invalid device pointer");
    return *block;
  }

  void* grow(size_t size) {
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    void* address = nullptr;
    if (getDeviceStats(0).reserved_bytes[0].current + size <= fraction_ * device_bytes && cudaMalloc(&address, size) == cudaSuccess) return address;
    cudaGetLastError();
    failures_++;
    for (auto& observer : observers_) observer(0, size, fraction_ * device_bytes, 0);
    C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory, says PyTorch's own allocator");
  }

  void release(auto may_go) {
    blocks_.remove_if([&](Block& b) { return !b.live && may_go(b) && cudaFree(b.address) == cudaSuccess; });
  }

  bool initialized_ = false, enabled_ = true, recording_ = false;
  int captures_ = 0;
  double fraction_ = 1;
  std::string compile_context_ = "N/A", metadata_;
  std::list<Block> blocks_;
  int failures_ = 0;
  std::list<std::pair<MempoolId_t, Filter>> routes_;
  std::map<MempoolId_t, int> uses_;
  std::vector<caching::OutOfMemoryObserver> observers_;
  std::vector<caching::TraceEntry> trace_;
};

inline Native native;

inline c10::DeleterFnPtr Native::raw_deleter() const {
  return [](void* address) { native.raw_delete(address); };
}

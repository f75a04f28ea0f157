// Implements PyTorch's CUDA allocator interface by calls of gpumem.h. That interface changes between PyTorch's
// releases, so this file is compiled against the PyTorch that is in use.
//
// "The original allocator" is PyTorch's own, which this backend replaces but still uses for some requests: see
// original.h.
#include "buffers.h"

namespace gpumem {
namespace {

// Set while NCCL asks which segments of a pool to register.
thread_local bool registering = false;

struct Checkpoint : caching::AllocatorState {
  gpumem_pool pool = 0;
  gpumem_checkpoint id = 0;
  ~Checkpoint() override {
    if (id) warn(api().checkpoint_drop(id));
  }
};

class Backend final : public caching::CUDAAllocator {
 public:
  explicit Backend(CUDAAllocator* original) : original_(original) {}

  std::string name() override { return "gpumem"; }
  bool initialized() override { return device_count() > 0; }

  void init(int device_count) override {
    api();
    if (initialized()) return;
    original_.init(device_count);
    fractions_.init(device_count);
  }

  // Buffers.

  c10::DataPtr allocate(size_t size) override {
    DeviceIndex device = device_count() == 1 ? 0 : c10::cuda::current_device();  // asking for the device costs as much as a cache hit
    // cudaMalloc would have made a CUDA context current on a new thread, and cuBLAS warns if there is none. So
    // make one current here.
    static thread_local bool has_context = false;
    if (!has_context && size > 0) {
      C10_CUDA_CHECK(c10::cuda::SetDevice(device, /*force=*/true));
      has_context = true;
    }
    return buffers_.serve(describe(c10::cuda::getCurrentCUDAStream(device)), size);
  }

#if SINCE(13)
  c10::DataPtr allocateWithAddress(size_t size, void* address) override {
    gpumem_stream stream = describe(c10::cuda::getCurrentCUDAStream());
    if (routes.find(stream).custom || original_.serves_all()) return original_->allocateWithAddress(size, address);
    TORCH_CHECK(address || size == 0, "gpumem: a tensor cannot be placed at address 0");
    return buffers_.serve(stream, size, address);
  }
#endif

  void* raw_alloc(size_t size) override { return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream()); }

  void* raw_alloc_with_stream(size_t size, cudaStream_t on) override {
    gpumem_stream stream = describe(c10::cuda::getCurrentCUDAStream());
    if (on != raw(stream)) stream = {reinterpret_cast<uintptr_t>(on), stream.device, fleeting};
    return buffers_.serve(stream, size).release_context();
  }

  void raw_delete(void* buffer) override {
    if (is_ours(buffer)) return check(free_observed(buffer));
    original_->raw_delete(buffer);
  }

  c10::DeleterFnPtr raw_deleter() const override { return original_.serves_all() ? original_->raw_deleter() : deleter; }

  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& buffer, CUDAStream stream) override {
    if (buffer.get() && buffer.get_deleter() == deleter) {
      gpumem_stream user = describe(stream);
      routes.find(user);
      check(api().use(buffer.get(), user));
    } else if (original_.used()) {
      original_->recordStream(buffer, stream);
    }
  }

  void* getBaseAllocation(void* buffer, size_t* size) override {
    if (!is_ours(buffer)) return original_->getBaseAllocation(buffer, size);
    gpumem_buffer found;
    check(api().lookup(buffer, &found));
    if (size) *size = found.size;
    return buffer;
  }

  void copy_data(void* to, const void* from, size_t size) const override { original_->copy_data(to, from, size); }

  // With caching off, the original allocator calls cudaMalloc and cudaFree.
  void enable(bool value) override { original_.enable_caching(value); }
  bool isEnabled() const override { return original_->isEnabled(); }

  // Limits.

  double getMemoryFraction(DeviceIndex device) override { return fractions_.get(device); }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    fractions_.set(device, fraction);
    if (original_.native()) original_->setMemoryFraction(fraction, device);
  }

  void emptyCache(MempoolId_t id) override {
    if (!initialized()) return;
    routes.catch_up();
    bool all = id == MempoolId_t{};
    gpumem_tag tag = history.tag_if_on();
    for (DeviceIndex device = 0; device < device_count(); device++) {
      warn(api().trim(device, all ? nullptr : pool_name(id).c_str(), tag));
      if (all) warn_of_held(device);
    }
    if (!original_.has_part_in(id)) return;
    original_->emptyCache(id);
    for (DeviceIndex device = 0; device < device_count(); device++) fractions_.limit_gpumem(device);
  }

  // cuDNN's autotuner leaves out the algorithms whose workspace is larger than this.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    int64_t bytes = 0;
    check(api().available(device, &bytes));
    *largest = std::max<size_t>(*largest, bytes);
  }

  // Observers are not passed on to the original allocator, which would report failures that a trim of gpumem
  // then cures.
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override { buffers_.add_observer(std::move(observer)); }
#if SINCE(12)
  void attachOomRejectionObserver(caching::OomRejectionObserver) override {}  // PyTorch rejects requests only under one of its tuning keys
#endif

  // Pools and graphs.

#if SINCE(11)
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, std::shared_ptr<CUDAAllocator> custom) override {
#else
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, CUDAAllocator* custom) override {
#endif
    if (custom || original_.has_pool(id)) original_.open_pool(device, id, custom);
    open_pool(device, id);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> filter) override {
    if (original_.has_pool(id)) original_->beginAllocateToPool(device, id, filter);
    routes.begin(device, id, std::move(filter), original_);
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    routes.end(device, id);
    if (original_.has_pool(id)) return original_->endAllocateToPool(device, id);
    statistics_.measure_pool(device, id);
  }

#if SINCE(13)
  void markCaptureBegin(DeviceIndex device) override {
    if (original_.native()) original_->markCaptureBegin(device);
    routes.observe(c10::cuda::getCurrentCUDAStream(device));
  }

  void markCaptureEnd(DeviceIndex device) override {
    if (original_.native()) original_->markCaptureEnd(device);
    routes.expect_graph(c10::cuda::getCurrentCUDAStream(device));
  }
#endif

  void releasePool(DeviceIndex device, MempoolId_t id) override {
    if (gpumem_pool pool = find_pool(device, id).pool) warn(api().pool_close(pool));
    if (original_.has_pool(id)) original_->releasePool(device, id);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override { return find_pool(device, id).opens; }

#if SINCE(11)
  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use) override { buffers_.use_on_oom(device, id, use); }
#else
  void setUseOnOOM(DeviceIndex device, MempoolId_t id) override { buffers_.use_on_oom(device, id, true); }
#endif

  // Only the original allocator needs this setting. In gpumem's own pools, splitting a block strands no memory.
  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    if (original_.has_pool(id)) original_->setNoSplit(device, id);
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id, const std::unordered_set<void*>& expected) override {
    if (original_.has_pool(id)) return original_->checkPoolLiveAllocations(device, id, expected);
    std::vector<void*> live = live_buffers(find_pool(device, id).pool);
    return std::unordered_set<void*>(live.begin(), live.end()) == expected;
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    TORCH_CHECK(!original_.has_pool(id), "gpumem does not support checkpoints of a MemPool with an allocator of its own");
    auto saved = std::make_shared<Checkpoint>();
    saved->pool = find_pool(device, id).pool;
    check(api().checkpoint_save(saved->pool, &saved->id));
    return saved;
  }

  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    auto& saved = dynamic_cast<Checkpoint&>(*state);
    caching::CheckpointDelta delta;
    delta.ptrs_freed = live_buffers(saved.pool);
    check(api().checkpoint_restore(saved.id));
    for (void* buffer : delta.ptrs_freed) history.forget(buffer);
    for (void* buffer : live_buffers(saved.pool)) delta.dataptrs_allocd.push_back(own(buffer, device));
    return delta;
  }

  // Other devices and processes.

  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
    original_->enablePeerAccess(device, owner);
    check(api().add_peer(owner, device));
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size, cudaStream_t stream, bool peers) override {
    if (peers || to_device == from_device) return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  caching::ShareableHandle shareIpcHandle(void* buffer) override {
    if (!is_ours(buffer)) return original_->shareIpcHandle(buffer);
    gpumem_share share;
    check(api().share(buffer, &share));
    buffers_.note_sharing();
    return {0, share.text};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (handle.rfind("@gpumem", 0) != 0) return original_->getIpcDevPtr(handle);
    gpumem_share share{};
    handle.copy(share.text, sizeof share.text);
    void* buffer = nullptr;
    check(api().import_open(c10::cuda::current_device(), &share, &buffer));
    return {buffer, [](void* imported) { warn(api().import_close(imported)); }};
  }

  // NCCL tracks segments in order to register them. Only the segments of pools with a custom allocator can be
  // registered, and the original allocator has those.
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override { original_->attachAllocatorTraceTracker(std::move(tracker)); }

  // Statistics and history.

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    caching::DeviceStats stats = original_.used() ? original_->getDeviceStats(device) : caching::DeviceStats{};
    statistics_.add_to(stats, device);
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    statistics_.reset_totals(device);
    if (original_.used()) original_->resetAccumulatedStats(device);
  }

  void resetPeakStats(DeviceIndex device) override {
    statistics_.reset_peaks(device);
    if (original_.used()) original_->resetPeakStats(device);
  }

#if SINCE(11)
  caching::SnapshotInfo snapshot(MempoolId_t id, bool with_traces) override {
#else
  caching::SnapshotInfo snapshot(MempoolId_t id) override {
    bool with_traces = true;
#endif
    bool all = id == MempoolId_t{};
    caching::SnapshotInfo info = original_.has_part_in(id) ? original_->snapshot(id) : caching::SnapshotInfo{};
    // Hide gpumem's segments from NCCL. NCCL would keep its own mapping of each segment, but gpumem's segments
    // merge and give their pages away.
    if (registering) {
      if (!original_.has_pool(id)) {
        TORCH_WARN_ONCE("gpumem: NCCL leaves a plain MemPool unregistered, and copies its tensors through its own buffers. ",
                        "To avoid those copies, give the MemPool an allocator, such as backend.mem_allocator");
      }
      return info;
    }
    if (!with_traces) info.device_traces.clear();
    info.device_traces.resize(device_count());
    for (DeviceIndex device = 0; device < device_count(); device++) {
      auto taken = fetch<gpumem_snapshot>(api().snapshot, device, all ? nullptr : pool_name(id).c_str());
      for (size_t i = 0; i < taken->segment_count; i++) info.segments.push_back(history.translate(device, taken->segments[i]));
      if (auto& trace = info.device_traces[device]; with_traces) trace = history.translate(device, taken->events, taken->event_count, std::move(trace));
    }
    if (with_traces) info.external_annotations = history.annotations();
    return info;
  }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { return {}; }

#if SINCE(11)
  void recordHistory(bool on, caching::CreateContextFn gather, size_t length, caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    if (original_.native()) original_->recordHistory(on, gather, length, when, clear, skipped);
#else
  void recordHistory(bool on, caching::CreateContextFn gather, size_t length, caching::RecordContext when, bool clear) override {
    if (original_.native()) original_->recordHistory(on, gather, length, when, clear);
    std::vector<std::string> skipped;
#endif
    history.configure(on, gather, length, when, clear, skipped);
  }
#if SINCE(12)
  Stack getContextForPointer(const void* buffer) override { return is_ours(buffer) ? history.stack_of(buffer) : original_->getContextForPointer(buffer); }
#endif
  bool isHistoryEnabled() override { return history.on(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    if (history.on()) history.annotate(metadata);
  }
  void pushCompileContext(std::string& context) override {
    History::compile_contexts.push_back(context);
    if (original_.used()) original_->pushCompileContext(context);
  }
  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
    if (original_.used()) original_->popCompileContext();
  }
  void setUserMetadata(const std::string& metadata) override {
    History::user_metadata = metadata;
    if (original_.used()) original_->setUserMetadata(metadata);
  }
  std::string getUserMetadata() override { return History::user_metadata; }
#if SINCE(14)
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* buffer, const std::string& text) override {
    if (!is_ours(buffer)) return original_->annotateMemory(buffer, text);
    gpumem_buffer found;
    check(api().lookup(buffer, &found));
    if (history.on()) history.note(buffer, found, text);
  }
#endif

  // Returns the bytes that the original allocator has reserved, which a sleep cannot release.
  int64_t original_bytes() {
    int64_t bytes = 0;
    for (DeviceIndex device = 0; device < device_count() && original_.used(); device++) bytes += original_->getDeviceStats(device).reserved_bytes[0].current;
    return bytes;
  }

 private:
  DeviceIndex device_count() const { return fractions_.device_count(); }

  bool is_ours(const void* buffer) { return !original_.used() || lookup(buffer).size > 0; }

  // Warns once if CUDA graphs hold freed tensors that empty_cache cannot release. Less than a page is not worth
  // a warning, since the driver takes back only whole pages.
  static void warn_of_held(DeviceIndex device) {
    gpumem_stats stats;
    if (api().stats(device, &stats) != GPUMEM_OK || stats.held < GPUMEM_ELASTIC_UNIT) return;
    TORCH_WARN_ONCE("gpumem: empty_cache cannot give back ", c10::CachingAllocator::format_size(stats.held), " on GPU ", int{device},
                    ", since CUDA graphs still use tensors that have been freed. Delete those graphs to release that memory");
  }

  Original original_;
  Fractions fractions_{original_};
  Statistics statistics_;
  Buffers buffers_{original_, fractions_, statistics_};
};

Backend* backend = nullptr;

// Runs function, and returns the message of its exception or null. Python calls the functions below through
// ctypes, which an exception must not reach.
template <class Function>
const char* error_of(Function function) {
  static thread_local std::string message;
  try {
    function();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace
}  // namespace gpumem

using namespace gpumem;

// Makes gpumem PyTorch's CUDA allocator. Returns false if PyTorch has already begun to use its own.
extern "C" C10_EXPORT bool gpumem_torch_install(const char* library) {
  if (caching::get()->initialized()) return false;
  library_path = library;
  backend = new Backend(caching::get());
  caching::allocator.store(backend);
  c10::SetAllocator(c10::kCUDA, backend);
  return true;
}

extern "C" C10_EXPORT const char* gpumem_torch_observe_capture() {
  return error_of([] { routes.observe(c10::cuda::getCurrentCUDAStream()); });
}

extern "C" C10_EXPORT const char* gpumem_torch_abandon_capture() {
  return error_of([] { routes.abandon(c10::cuda::getCurrentCUDAStream()); });
}

// Waits for a device, or for the current device if given -1. Errors are ignored, since PyTorch's own wait
// follows and reports them.
extern "C" C10_EXPORT void gpumem_torch_synchronize(int device) {
  if (!backend->initialized()) return;
  error_of([&] {
    routes.catch_up();
    api().synchronize(device < 0 ? c10::cuda::current_device() : device);
  });
}

extern "C" C10_EXPORT gpumem_graph gpumem_torch_capturing_graph() {
  gpumem_graph graph = 0;
  error_of([&] { graph = routes.graph_on(c10::cuda::getCurrentCUDAStream()); });
  return graph;
}

extern "C" C10_EXPORT void gpumem_torch_enter_pool(int device, gpumem_pool pool) { routes.enter(device, pool); }

extern "C" C10_EXPORT void gpumem_torch_leave_pool(int device, gpumem_pool pool) {
  error_of([&] { routes.leave(device, pool); });  // this fails only if the pool was never entered
}

// Tells gpumem of the captures that have ended, and returns the bytes of PyTorch's own allocator.
extern "C" C10_EXPORT int64_t gpumem_torch_prepare_sleep() {
  int64_t bytes = 0;
  error_of([&] { routes.catch_up(), bytes = backend->original_bytes(); });  // if a device has failed, the sleep reports it
  return bytes;
}

extern "C" C10_EXPORT void gpumem_torch_set_registering(bool value) { registering = value; }

extern "C" C10_EXPORT void gpumem_torch_set_site_writer(decltype(write_site) writer) { write_site = writer; }

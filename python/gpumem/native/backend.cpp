// PyTorch's CUDA allocator interface, translated to gpumem.h. The interface changes between
// releases, so _torch.py compiles this against the PyTorch that is in use.
#include <c10/core/impl/GPUTrace.h>
#include <torch/headeronly/version.h>

#include <set>

#include "history.h"
#include "routes.h"

#define SINCE(minor) (TORCH_VERSION_MINOR >= (minor))

namespace gpumem {
namespace {

// Tensors are freed while the process exits, so these are never destroyed.
Routes& routes = *new Routes;
History& history = *new History;

void report_to_profiler(void* buffer, gpumem_buffer found, int sign) {
  gpumem_stats stats;
  if (api().stats(found.device, &stats) != GPUMEM_OK) return;
  c10::reportMemoryUsageToProfiler(buffer, sign * found.size, stats.all.bytes.current, stats.reserved, c10::Device(c10::kCUDA, found.device));
}

gpumem_status free_observed(void* buffer) {
  if (auto* tracer = c10::impl::GPUTrace::get_trace()) (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(buffer));
  gpumem_buffer found;
  bool profiled = c10::memoryProfilingEnabled() && api().lookup(buffer, &found) == GPUMEM_OK;
  history.forget(buffer);
  gpumem_status status = api().free(buffer, history.tag_if_on());
  if (profiled) report_to_profiler(buffer, found, -1);
  return status;
}

bool observed() { return history.on() || c10::impl::GPUTrace::get_trace() || c10::memoryProfilingEnabled(); }

void deleter(void* buffer) {
  if (!buffer) return;
  if (observed()) {
    warn(free_observed(buffer));
  } else {
    history.forget(buffer);
    api().free_quickly(buffer);
  }
}

void add(c10::CachingAllocator::Stat& to, gpumem_counter from) {
  to.current += from.current;
  to.peak += from.peak;
  to.allocated += from.added;
  to.freed += from.removed;
}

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
  bool initialized() override { return !fractions_.empty(); }

  void init(int device_count) override {
    api();
    if (initialized()) return;
    fractions_.assign(device_count, 1.0);
    if (double fraction = caching::CUDAAllocatorConfig::per_process_memory_fraction(); fraction < 1) {
      for (DeviceIndex device = 0; device < device_count; device++) setMemoryFraction(fraction, device);
    }
  }

  // Buffers.

  c10::DataPtr allocate(size_t size) override {
    DeviceIndex device = c10::cuda::current_device();
    // cudaMalloc would have given a new thread its context, and cuBLAS warns if it has none.
    static thread_local bool has_context = false;
    if (!has_context && size > 0) {
      C10_CUDA_CHECK(c10::cuda::SetDevice(device, /*force=*/true));
      has_context = true;
    }
    gpumem_stream stream = describe(c10::cuda::getCurrentCUDAStream(device));
    Routes::Target target = routes.find(stream);
    if (target.custom || !isEnabled()) return original().allocate(size);
    return own(serve(stream, size, target.pool), device);
  }

  void* raw_alloc(size_t size) override { return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream()); }

  void* raw_alloc_with_stream(size_t size, cudaStream_t raw) override {
    if (!isEnabled()) return original().raw_alloc_with_stream(size, raw);
    gpumem_stream stream = describe(c10::cuda::getCurrentCUDAStream());
    if (auto handle = reinterpret_cast<uintptr_t>(raw); handle != stream.handle) stream = {handle, stream.device, GPUMEM_STREAM_FLEETING};
    return serve(stream, size, routes.find(stream).pool);
  }

  void raw_delete(void* buffer) override {
    if (is_ours(buffer)) return check(free_observed(buffer));
    original().raw_delete(buffer);
  }

  c10::DeleterFnPtr raw_deleter() const override { return isEnabled() ? deleter : original_->raw_deleter(); }

  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& buffer, CUDAStream stream) override {
    if (buffer.get() && buffer.get_deleter() == deleter) {
      check(api().use(buffer.get(), describe(stream)));
    } else if (original_used_) {
      original_->recordStream(buffer, stream);
    }
  }

  void* getBaseAllocation(void* buffer, size_t* size) override {
    if (!is_ours(buffer)) return original().getBaseAllocation(buffer, size);
    gpumem_buffer found;
    check(api().lookup(buffer, &found));
    if (size) *size = found.size;
    return buffer;
  }

  void copy_data(void* to, const void* from, size_t size) const override { original_->copy_data(to, from, size); }

  // With caching off, the original allocator calls cudaMalloc and cudaFree.
  void enable(bool value) override {
    original_->enable(value);
    enabled_ = value;
  }
  bool isEnabled() const override { return enabled_.load(std::memory_order_relaxed); }

  // Limits.

  double getMemoryFraction(DeviceIndex device) override { return fractions_.at(device); }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "gpumem: the memory fraction ", fraction, " is not between 0 and 1");
    cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
    check(api().set_limit(device, fraction == 1 ? 0 : std::max<int64_t>(1, fraction * properties.totalGlobalMem)));
    fractions_.at(device) = fraction;
  }

  void emptyCache(MempoolId_t id) override {
    if (!initialized()) return;
    bool all = id == MempoolId_t{};
    gpumem_tag tag = history.tag_if_on();
    for (DeviceIndex device = 0; device < device_count(); device++) warn(api().trim(device, all ? nullptr : pool_name(id).c_str(), tag));
    if (all ? original_used_.load() : is_custom(id)) original_->emptyCache(id);
  }

  // cuDNN's autotuner leaves out the algorithms whose workspace is larger than this.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    int64_t bytes = 0;
    check(api().available(device, &bytes));
    *largest = std::max<size_t>(*largest, bytes);
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }
#if SINCE(12)
  void attachOomRejectionObserver(caching::OomRejectionObserver) override {}  // only a tuning key makes PyTorch reject
#endif

  // Pools and graphs.

#if SINCE(11)
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, std::shared_ptr<CUDAAllocator> custom) override {
#else
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, CUDAAllocator* custom) override {
#endif
    if (custom || is_custom(id)) {
      original().createOrIncrefPool(device, id, custom);
      std::lock_guard lock(mutex_);
      custom_pools_.insert(id);
    }
    open_pool(device, id);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> filter) override {
    if (is_custom(id)) original_->beginAllocateToPool(device, id, filter);
    routes.begin(device, id, std::move(filter), is_custom(id));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    routes.end(device, id);
    if (is_custom(id)) original_->endAllocateToPool(device, id);
  }

  void releasePool(DeviceIndex device, MempoolId_t id) override {
    if (gpumem_pool pool = find_pool(device, id).pool) warn(api().pool_close(pool));
    if (is_custom(id)) original_->releasePool(device, id);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override { return find_pool(device, id).opens; }

#if SINCE(11)
  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use) override {
#else
  void setUseOnOOM(DeviceIndex device, MempoolId_t id) override {
    bool use = true;
#endif
    TORCH_CHECK(!use || !is_custom(id), "gpumem does not support use_on_oom for a MemPool with an allocator of its own");
    std::lock_guard lock(mutex_);
    if (use) {
      last_resorts_.insert({device, id});
    } else {
      last_resorts_.erase({device, id});
    }
  }

  // In gpumem's own pools, splitting a block strands no memory.
  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    if (is_custom(id)) original_->setNoSplit(device, id);
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id, const std::unordered_set<void*>& expected) override {
    std::vector<void*> live = live_buffers(find_pool(device, id).pool);
    return std::unordered_set<void*>(live.begin(), live.end()) == expected;
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    TORCH_CHECK(!is_custom(id), "gpumem does not support checkpoints of a MemPool with an allocator of its own");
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
    original().enablePeerAccess(device, owner);
    check(api().add_peer(owner, device));
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size, cudaStream_t stream, bool peers) override {
    if (peers || to_device == from_device) return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  caching::ShareableHandle shareIpcHandle(void* buffer) override {
    if (!is_ours(buffer)) return original().shareIpcHandle(buffer);
    gpumem_share share;
    check(api().share(buffer, &share));
    return {0, share.text};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (handle.rfind("@gpumem", 0) != 0) return original().getIpcDevPtr(handle);
    gpumem_share share{};
    handle.copy(share.text, sizeof share.text);
    void* buffer = nullptr;
    check(api().import_open(c10::cuda::current_device(), &share, &buffer));
    return {buffer, [](void* imported) { warn(api().import_close(imported)); }};
  }

  // NCCL tracks segments to register them, which suits only those of custom pools.
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override { original().attachAllocatorTraceTracker(std::move(tracker)); }

  // Statistics and history.

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    gpumem_stats from;
    check(api().stats(device, &from));
    caching::DeviceStats to = original_used_ ? original_->getDeviceStats(device) : caching::DeviceStats{};
    size_t kind = 0;
    for (const gpumem_tally& tally : {from.all, from.small, from.large}) {
      add(to.allocation[kind], tally.buffers);
      add(to.active[kind], tally.buffers);
      add(to.allocated_bytes[kind], tally.bytes);
      add(to.active_bytes[kind], tally.bytes);
      add(to.requested_bytes[kind++], tally.requested_bytes);
    }
    auto& active = to.active_bytes[0];
    active.current += from.pending + from.held;
    active.peak = std::max(active.peak, active.current);
    add(to.reserved_bytes[0], {from.reserved, from.peak_reserved, 0, 0});
    to.num_ooms += from.failures;
    to.num_alloc_retries += from.retries;
    to.max_split_size = -1;
    return to;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    check(api().reset_totals(device));
    if (original_used_) original_->resetAccumulatedStats(device);
  }

  void resetPeakStats(DeviceIndex device) override {
    check(api().reset_peaks(device));
    if (original_used_) original_->resetPeakStats(device);
  }

#if SINCE(11)
  caching::SnapshotInfo snapshot(MempoolId_t id, bool with_traces) override {
#else
  caching::SnapshotInfo snapshot(MempoolId_t id) override {
    bool with_traces = true;
#endif
    bool all = id == MempoolId_t{};
    caching::SnapshotInfo info = (all ? original_used_.load() : is_custom(id)) ? original_->snapshot(id) : caching::SnapshotInfo{};
    info.device_traces.resize(device_count());
    for (DeviceIndex device = 0; device < device_count(); device++) {
      const gpumem_snapshot* taken = nullptr;
      check(api().snapshot(device, all ? nullptr : pool_name(id).c_str(), &taken));
      Owned<gpumem_snapshot> owner(taken, api().release);
      for (size_t i = 0; i < taken->segment_count; i++) info.segments.push_back(history.translate(device, taken->segments[i]));
      if (with_traces) info.device_traces[device] = history.translate(device, taken->events, taken->event_count);
    }
    if (with_traces) info.external_annotations = history.annotations();
    return info;
  }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { return {}; }

#if SINCE(11)
  void recordHistory(bool on, caching::CreateContextFn gather, size_t length, caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
#else
  void recordHistory(bool on, caching::CreateContextFn gather, size_t length, caching::RecordContext when, bool clear) override {
    std::vector<std::string> skipped;
#endif
    history.configure(on, gather, length, when, clear, skipped);
  }
#if SINCE(12)
  Stack getContextForPointer(const void* buffer) override { return history.stack_of(buffer); }
#endif
  bool isHistoryEnabled() override { return history.on(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    if (history.on()) history.annotate(metadata);
  }
  void pushCompileContext(std::string& context) override { History::compile_contexts.push_back(context); }
  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }
  void setUserMetadata(const std::string& metadata) override { History::user_metadata = metadata; }
  std::string getUserMetadata() override { return History::user_metadata; }

 private:
  static c10::DataPtr own(void* buffer, DeviceIndex device) { return {buffer, buffer, deleter, c10::Device(c10::kCUDA, device)}; }

  DeviceIndex device_count() const { return fractions_.size(); }

  // PyTorch's own allocator still serves the pools that bring their own source of memory.
  CUDAAllocator& original() {
    std::call_once(original_started_, [&] {
      original_->init(device_count());
      original_used_ = true;
    });
    return *original_;
  }

  bool is_ours(void* buffer) {
    gpumem_buffer found;
    return !original_used_ || api().lookup(buffer, &found) == GPUMEM_OK;
  }

  bool is_custom(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    return custom_pools_.count(id);
  }

  void* serve(gpumem_stream stream, size_t size, gpumem_pool pool) {
    if (size == 0) return nullptr;
    bool watched = observed();
    Stack stack = watched ? history.gather(caching::RecordContext::STATE) : nullptr;
    gpumem_tag tag = history.on() ? history.tag(stack) : 0;
    void* buffer = nullptr;
    gpumem_status status = api().alloc(stream, size, pool, tag, &buffer);
    if (status == GPUMEM_ERROR_OUT_OF_MEMORY && collect_shared_tensors()) status = api().alloc(stream, size, pool, tag, &buffer);
    if (status == GPUMEM_ERROR_OUT_OF_MEMORY) {
      std::string explanation = api().last_error();
      buffer = pool ? nullptr : from_last_resorts(stream, size, tag);
      if (!buffer) throw_out_of_memory(stream.device, size, explanation);
    } else {
      check(status);
    }
    if (watched) {
      if (stack) history.set_stack(buffer, stack);
      if (auto* tracer = c10::impl::GPUTrace::get_trace()) (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(buffer));
      if (gpumem_buffer found; c10::memoryProfilingEnabled() && api().lookup(buffer, &found) == GPUMEM_OK) report_to_profiler(buffer, found, 1);
    }
    return buffer;
  }

  // Tensors that were sent to other processes are freed only when someone asks.
  static bool collect_shared_tensors() {
    bool freed = false;
    auto* callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (const auto& key : callbacks->Keys()) freed |= callbacks->Create(key)->Execute();
    return freed;
  }

  void* from_last_resorts(gpumem_stream stream, size_t size, gpumem_tag tag) {
    std::unique_lock lock(mutex_);
    auto pools = last_resorts_;
    lock.unlock();
    void* buffer = nullptr;
    for (auto [device, id] : pools) {
      gpumem_pool pool = device == stream.device ? find_pool(device, id).pool : 0;
      if (pool && api().alloc(stream, size, pool, tag, &buffer) == GPUMEM_OK) break;
    }
    return buffer;
  }

  // Programs look for the opening words of PyTorch's message.
  [[noreturn]] void throw_out_of_memory(DeviceIndex device, size_t size, std::string explanation) {
    using c10::CachingAllocator::format_size;
    TORCH_CHECK_WITH(OutOfMemoryError, size < (1ULL << 60), "CUDA out of memory. Tried to allocate more than 1EB memory.");
    auto [free, total] = getMemoryInfo(device);
    auto stats = getDeviceStats(device);
    c10::reportOutOfMemoryToProfiler(size, stats.allocated_bytes[0].current, stats.reserved_bytes[0].current, c10::Device(c10::kCUDA, device));
    std::unique_lock lock(mutex_);
    auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) observer(device, size, fractions_.at(device) * total, free);
    C10_THROW_ERROR(OutOfMemoryError, c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ", int{device},
                                               " has a total capacity of ", format_size(total), " of which ", format_size(free), " is free. ", explanation));
  }

  CUDAAllocator* original_;
  std::once_flag original_started_;
  std::atomic<bool> original_used_ = false;
  std::atomic<bool> enabled_ = original_->isEnabled();
  std::vector<double> fractions_;  // by device

  std::mutex mutex_;  // guards the fields below
  std::set<MempoolId_t> custom_pools_;
  std::set<std::pair<DeviceIndex, MempoolId_t>> last_resorts_;  // the pools made with use_on_oom
  std::vector<caching::OutOfMemoryObserver> observers_;
};

// Python calls the functions below through ctypes, which an exception must not reach.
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

// Returns false if PyTorch has begun to use its own allocator.
extern "C" C10_EXPORT bool gpumem_torch_install(const char* library) {
  if (caching::get()->initialized()) return false;
  library_path = library;
  auto* backend = new Backend(caching::get());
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

// Makes the calls that PyTorch's tensors, streams, pools and graphs make of their allocator,
// and those that _torch_patches.py adds.
#pragma once

#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <thread>

#include "native.h"

extern "C" {
bool gpumem_torch_install(const char* library);
const char* gpumem_torch_observe_capture();
const char* gpumem_torch_abandon_capture();
void gpumem_torch_synchronize(int device);
void gpumem_torch_set_registering(bool value);
uint64_t gpumem_torch_capturing_graph();
void gpumem_torch_enter_pool(int device, uint64_t pool);
void gpumem_torch_leave_pool(int device, uint64_t pool);
int64_t gpumem_torch_prepare_sleep();
}

inline caching::CUDAAllocator& backend() { return *caching::get(); }

inline bool install() {
  Dl_info library;
  dladdr(dlsym(RTLD_DEFAULT, "simKernel"), &library);
  return gpumem_torch_install(library.dli_fname);
}

inline void start() {
  EXPECT(install());
  backend().init(device_count);
}

// Streams.

inline CUDAStream current() { return c10::cuda::getCurrentCUDAStream(); }

inline CUDAStream external_stream() {
  cudaStream_t handle = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking));
  EXPECT(size_t(handle) % 2 == 0);
  return CUDAStream(c10::Stream(c10::Stream::UNSAFE, current().device(), c10::StreamId(handle)));
}

inline CUDAStream new_stream() {
  pytorchs_streams.push_back(external_stream());
  return CUDAStream(c10::Stream(c10::Stream::UNSAFE, current().device(), 2 * pytorchs_streams.size() - 1));
}

// Runs work with a stream and its device current, and returns the result.
inline auto on(CUDAStream stream, auto work) {
  c10::DeviceGuard device(stream.device());
  c10::StreamId& id = current_streams[stream.device_index()];
  auto restore = c10::make_scope_exit([&id, before = std::exchange(id, stream.id())] { id = before; });
  return work();
}

inline auto on_device(DeviceIndex device, auto work) { return on(c10::cuda::getCurrentCUDAStream(device), work); }

inline void wait_for(CUDAStream other) { C10_CUDA_CHECK(simWait(current(), other)); }

inline void synchronize() {
  gpumem_torch_synchronize(-1);
  C10_CUDA_CHECK(cudaDeviceSynchronize());
}

// Tensors.

struct Tensor {
  DataPtr data;
  size_t size = 0;

  void* address() const { return data.get(); }
  void read() const { C10_CUDA_CHECK(simKernel(current(), address(), size, false)); }
  void write() const { C10_CUDA_CHECK(simKernel(current(), address(), size, true)); }
  // Returns the address that it had.
  void* free() { return std::exchange(data, {}).get(); }
};

inline Tensor empty(size_t size) { return {c10::GetAllocator(c10::kCUDA)->allocate(size), size}; }

inline Tensor filled(size_t size) {
  Tensor x = empty(size);
  x.write();
  return x;
}

inline Tensor filled_on(CUDAStream stream, size_t size) {
  return on(stream, [&] { return filled(size); });
}

inline caching::DeviceStats stats(DeviceIndex device = 0) { return backend().getDeviceStats(device); }
inline int64_t allocated(DeviceIndex device = 0) { return stats(device).allocated_bytes[0].current; }
inline int64_t reserved(DeviceIndex device = 0) { return stats(device).reserved_bytes[0].current; }
inline void set_limit(int64_t bytes) { backend().setMemoryFraction(double(bytes) / device_bytes, 0); }

// Pools.

inline MempoolId_t new_pool_id() {
  static c10::CaptureId_t last = 0;
  return {0, ++last};
}

inline bool lies_in(const void* address, MempoolId_t pool) {
  return std::ranges::any_of(backend().snapshot(pool).segments, [&](auto& s) { return size_t(address) - s.address < s.total_size; });
}

inline void route_this_thread(MempoolId_t pool) {
  backend().beginAllocateToPool(0, pool, [thread = std::this_thread::get_id()](cudaStream_t) { return std::this_thread::get_id() == thread; });
}

enum Source { plain, own_allocator };

struct MemPool {
  MempoolId_t id = new_pool_id();

  // The backend only passes the user's allocator on, so any will do.
  explicit MemPool(Source source = plain) {
#if SINCE(11)
    backend().createOrIncrefPool(0, id, source == plain ? nullptr : std::make_shared<Native>());
#else
    backend().createOrIncrefPool(0, id, source == plain ? nullptr : &native);
#endif
  }

  ~MemPool() {
    EXPECT_EQ(backend().getPoolUseCount(0, id), 1);
    backend().releasePool(0, id);
    backend().emptyCache(id);
  }

  void use_on_oom() {
#if SINCE(11)
    backend().setUseOnOOM(0, id, true);
#else
    backend().setUseOnOOM(0, id);
#endif
  }

  auto use(auto work) {
    route_this_thread(id);
    auto end = c10::make_scope_exit([&] {
      backend().endAllocateToPool(0, id);
      backend().releasePool(0, id);
    });
    return work();
  }

  Tensor filled(size_t size) {
    return use([&] { return ::filled(size); });
  }
};

// Graphs.

// Returns 0 unless the stream is in a capture that has not been broken.
inline unsigned long long capture_id(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, &id, &graph));
  return id;
}

// A graph that is captured by CUDA's own calls, of which PyTorch knows nothing.
class DriverGraph {
 public:
  DriverGraph() = default;
  DriverGraph(const DriverGraph&) = delete;
  ~DriverGraph() { destroy(); }

  void capture(CUDAStream stream, auto work) {
    C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    on(stream, work);
    C10_CUDA_CHECK(cudaStreamEndCapture(stream, &graph_));
    instantiate();
  }

  void replay() { C10_CUDA_CHECK(cudaGraphLaunch(executable_, current())); }

  void destroy() {
    if (executable_) C10_CUDA_CHECK(cudaGraphExecDestroy(std::exchange(executable_, nullptr)));
  }

 protected:
  void instantiate() {
    C10_CUDA_CHECK(cudaGraphInstantiateWithFlags(&executable_, graph_, 0));
    C10_CUDA_CHECK(cudaGraphDestroy(graph_));
  }

  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

// torch.cuda.CUDAGraph. Releases differ in what they tell the allocator, most of all about a capture that fails.
class Graph : public DriverGraph {
 public:
  const MempoolId_t pool;

  explicit Graph(MempoolId_t pool = new_pool_id()) : pool(pool) {}
  ~Graph() { reset(); }

  void capture(CUDAStream stream, auto work) {
    synchronize();
    on(stream, [&] { begin(), work(), end(); });
  }

  void route() {
    backend().beginAllocateToPool(current().device_index(), pool, [this](cudaStream_t stream) { return id_ && capture_id(stream) == id_; });
  }

  void begin() {
    device_ = current().device_index();
    route();
    routing_ = has_pool_ = SINCE(14);
    C10_CUDA_CHECK(cudaStreamBeginCapture(current(), cudaStreamCaptureModeGlobal));
#if SINCE(13)
    backend().markCaptureBegin(device_);
#endif
    id_ = capture_id(current());
  }

  void end() {
    gpumem_torch_observe_capture();
    try {
      end_unpatched();
    } catch (const c10::Error&) {
      EXPECT(!gpumem_torch_abandon_capture());
      throw;
    }
  }

  // As C++ calls it.
  void end_unpatched() {
    cudaError_t error = cudaStreamEndCapture(current(), &graph_);
    if (!SINCE(14)) C10_CUDA_CHECK(error);
#if SINCE(13)
    backend().markCaptureEnd(device_);
#endif
    routing_ = false;
    backend().endAllocateToPool(device_, pool);
    C10_CUDA_CHECK(error);
    has_pool_ = true;
    instantiate();
  }

  void reset() {
    if (std::exchange(routing_, false)) backend().endAllocateToPool(device_, pool);
    if (std::exchange(has_pool_, false)) backend().releasePool(device_, pool);
    destroy();
  }

 private:
  DeviceIndex device_ = 0;
  unsigned long long id_ = 0;
  bool routing_ = false, has_pool_ = false;  // what reset must undo
};

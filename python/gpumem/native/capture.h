// Announces one capture of a CUDA graph to gpumem, and later reports its end.
#pragma once

#include "library.h"

namespace gpumem {

// A quick test that rules out a capture. The default stream cannot be captured, so it needs no call. For other
// streams this asks the driver, which answers four times as fast as the CUDA runtime. Any answer but a plain
// no, including an error, gives true, and the caller then uses CaptureInfo.
inline bool may_be_capturing(cudaStream_t stream) {
  if (!stream || stream == cudaStreamLegacy) return false;
  static const auto ask = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return reinterpret_cast<int (*)(cudaStream_t, int*)>(driver ? dlsym(driver, "cuStreamIsCapturing") : nullptr);
  }();
  int capturing = 0;
  return !ask || ask(stream, &capturing) || capturing;
}

// A stream's capture status, as the CUDA runtime reports it.
struct CaptureInfo {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;  // the same for every stream of one capture
  cudaGraph_t graph = nullptr;

  // Destructors use this, so it must not throw. The stream's next launch reports any failure.
  explicit CaptureInfo(cudaStream_t stream) {
    if (stream && stream != cudaStreamLegacy) (void)cudaStreamGetCaptureInfo(stream, &status, &id, &graph);
  }

  bool open() const { return status != cudaStreamCaptureStatusNone; }  // also true for an invalidated capture
  bool active() const { return status == cudaStreamCaptureStatusActive; }
};

class Capture {
 public:
  Capture(gpumem_stream stream, gpumem_pool pool) : origin_(raw(stream)) { check(api().capture_begin(stream, pool, &id_)); }

  gpumem_graph id() const { return id_; }
  cudaStream_t origin() const { return origin_; }
  bool open() const { return CaptureInfo(origin_).open(); }

  // Reports whether a stream's active capture is this one. PyTorch never shows the graph to its allocator, so
  // the first match also records the graph, and arranges to hear of its destruction.
  bool recognize(const CaptureInfo& info) {
    if (graph_) return info.id == cuda_id_;
    if (CaptureInfo own(origin_); !own.active() || own.id != info.id) return false;
    // CUDA destroys a user object once its graph is gone and the last launch has finished.
    cudaUserObject_t object = nullptr;
    auto report = [](void* id) { api().graph_finished(reinterpret_cast<gpumem_graph>(id)); };
    C10_CUDA_CHECK(cudaUserObjectCreate(&object, reinterpret_cast<void*>(id_), report, 1, cudaUserObjectNoDestructorSync));
    C10_CUDA_CHECK(cudaGraphRetainUserObject(info.graph, object, 1, cudaGraphUserObjectMove));
    graph_ = info.graph;
    cuda_id_ = info.id;
    return true;
  }

  // Records that PyTorch's CUDAGraph ends this capture, so the graph will still exist when finish is called.
  // Other code that captures may have destroyed its graph by then.
  void expect_graph() { graph_expected_ = true; }

  void finish(bool succeeded) {
    if (succeeded && graph_expected_) return check(api().capture_end(id_, reinterpret_cast<uintptr_t>(graph_)));
    warn(api().capture_end(id_, 0));
  }

 private:
  cudaStream_t origin_;
  gpumem_graph id_ = 0;
  cudaGraph_t graph_ = nullptr;  // recognize sets this and cuda_id_
  unsigned long long cuda_id_ = 0;
  bool graph_expected_ = false;
};

}  // namespace gpumem

// Times the calls of gpumem.h from C++, each beside the nearest that CUDA's own pools and virtual memory have,
// and prints a Markdown table. `make bench-c` builds and runs it. bench/models times the imports and snapshot_save.
#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

#include "gpumem.h"

using Call = std::function<void()>;
static const gpumem_api& g = *gpumem_get_api(GPUMEM_VERSION);

static void stop(const char* why) { std::fprintf(stderr, "%s\n", why), std::exit(1); }
static void check(gpumem_status status) { status == GPUMEM_OK ? void() : stop(g.last_error()); }
static void check(CUresult result) {
  if (const char* name; result && !cuGetErrorName(result, &name)) stop(name);
}
// Checks each result. Braces evaluate from left to right, where a function's arguments have no order.
struct all {
  all(auto... results) { (check(results), ...); }
};

// Repeats a call until that takes long enough to time, and returns the microseconds of one.
static double microseconds(const Call& call) {
  call();
  for (int count = 1;; count *= 3) {
    auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < count; i++) call();
    double took = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
    check(g.synchronize(0));
    if (took > 5000) return took / count;
  }
}

static void row(const char* label, const char* peers_label, Call ours, Call peer) {
  double mine = 1e9, theirs = 1e9;
  for (int round = 0; round < 3; round++) mine = std::min(mine, microseconds(ours)), theirs = std::min(theirs, microseconds(peer));
  std::printf("| %s | %s | %.2f | %.2f | %.2fx |\n", label, peers_label, mine, theirs, theirs / mine);
  std::fflush(stdout);
}
#define ROW(label, peers_label, ours, peer) row(label, peers_label, [&] { all ours; }, [&] { all peer; })
#define CALLS(...) {__VA_ARGS__}

constexpr size_t small = 7'000, large = 23'000'000, range = 46 << 20, weights = 700'000'000;
static gpumem_stream s, other;
static CUstream raw, raw_other;
static CUmemoryPool cuda_pool;
static const CUmemPoolProps pool_properties = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
static void* p;
static CUdeviceptr d;
static int64_t number;

static gpumem_pool open_pool(const char* name, gpumem_pool_kind kind) {
  gpumem_pool pool;
  check(g.pool_open(0, name, kind, &pool));
  return pool;
}

static CUresult cuda_pair(size_t size) { return check(cuMemAllocAsync(&d, size, raw)), cuMemFreeAsync(d, raw); }
static CUresult cuda_counter() { return cuMemPoolGetAttribute(cuda_pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &number); }
static CUresult cuda_setting(CUmemPool_attribute which = CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, uint64_t value = UINT64_MAX) {
  return cuMemPoolSetAttribute(cuda_pool, which, &value);
}

static void buffers_and_pools() {
  gpumem_pool pool = open_pool("eager", GPUMEM_POOL_EAGER), id;
  void* live;
  CUdeviceptr cuda_live;
  all{g.alloc(s, large, pool, 0, &live), cuMemAlloc(&cuda_live, large)};
  gpumem_buffer buffer;
  gpumem_stream made;
  gpumem_stats stats;
  gpumem_layout layout;
  gpumem_pool_usage usage;
  gpumem_share share;
  const gpumem_addresses* list;
  const gpumem_snapshot* snapshot;
  CUipcMemHandle handle;
  CUmemoryPool new_pool;
  CUstream new_stream;
  CUevent event;
  size_t size, total;
  int32_t opens;
  check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  auto released = [](const void* result) { return g.release(result), GPUMEM_OK; };
  ROW("`alloc`, `free` of 7 kB", "cuMemAllocAsync", CALLS(g.alloc(s, small, 0, 0, &p), g.free(p, 0)), CALLS(cuda_pair(small)));
  ROW("the same of 23 MB", "the same", CALLS(g.alloc(s, large, 0, 0, &p), g.free(p, 0)), CALLS(cuda_pair(large)));
  ROW("`alloc_cached`, `free_quickly`", "the same", CALLS(g.alloc_cached(s, small, 0, &p), (g.free_quickly(p), GPUMEM_OK)), CALLS(cuda_pair(small)));
  ROW("`alloc`, `use`, `free`", "the same, with an event", CALLS(g.alloc(s, small, 0, 0, &p), g.use(p, other), g.free(p, 0)),
      CALLS(cuMemAllocAsync(&d, small, raw), cuEventRecord(event, raw), cuStreamWaitEvent(raw_other, event, 0), cuMemFreeAsync(d, raw_other)));
  ROW("`lookup`", "cuMemGetAddressRange", CALLS(g.lookup(live, &buffer)), CALLS(cuMemGetAddressRange(&d, &size, cuda_live)));
  ROW("`share`", "cuIpcGetMemHandle", CALLS(g.share(live, &share)), CALLS(cuIpcGetMemHandle(&handle, cuda_live)));
  ROW("`stream_create`, `stream_retire`", "cuStreamCreate", CALLS(g.stream_create(0, &made), g.stream_retire(made)),
      CALLS(cuStreamCreate(&new_stream, CU_STREAM_NON_BLOCKING), cuStreamDestroy(new_stream)));
  ROW("`pool_open`, `pool_close`", "cuMemPoolCreate", CALLS(g.pool_open(0, "new", GPUMEM_POOL_EAGER, &id), g.pool_close(id)),
      CALLS(cuMemPoolCreate(&new_pool, &pool_properties), cuMemPoolDestroy(new_pool)));
  ROW("`pool_find`", "cuDeviceGetMemPool", CALLS(g.pool_find(0, "eager", &id, &opens)), CALLS(cuDeviceGetMemPool(&new_pool, 0)));
  ROW("`stats`", "cuMemPoolGetAttribute", CALLS(g.stats(0, &stats)), CALLS(cuda_counter()));
  ROW("`layout`", "the same", CALLS(g.layout(0, &layout)), CALLS(cuda_counter()));
  ROW("`pool_usage`", "the same", CALLS(g.pool_usage(pool, &usage)), CALLS(cuda_counter()));
  ROW("`pool_free_blocks`", "the same", CALLS(g.pool_free_blocks(pool, &number)), CALLS(cuda_counter()));
  ROW("`pool_buffers`", "the same", CALLS(g.pool_buffers(pool, &list), released(list)), CALLS(cuda_counter()));
  ROW("`snapshot`", "cuMemGetInfo", CALLS(g.snapshot(0, nullptr, &snapshot), released(snapshot)), CALLS(cuMemGetInfo(&size, &total)));
  ROW("`available`", "the same", CALLS(g.available(0, &number)), CALLS(cuMemGetInfo(&size, &total)));
  ROW("`set_limit`, `set_default_limit`", "cuMemPoolSetAttribute, twice", CALLS(g.set_limit(0, 0), g.set_default_limit(0, 0)), CALLS(cuda_setting(), cuda_setting()));
  ROW("`pool_set_limit`, `pool_set_live_limit`", "the same", CALLS(g.pool_set_limit(pool, 0), g.pool_set_live_limit(pool, 0)), CALLS(cuda_setting(), cuda_setting()));
  ROW("`reset_peaks`, `reset_totals`", "the same", CALLS(g.reset_peaks(0), g.reset_totals(0)),
      CALLS(cuda_setting(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0), cuda_setting(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)));
  ROW("`set_history` on and off", "the same", CALLS(g.set_history(1000), g.set_history(0)), CALLS(cuda_setting(), cuda_setting()));
  ROW("`synchronize`", "cuCtxSynchronize", CALLS(g.synchronize(0)), CALLS(cuCtxSynchronize()));
  ROW("`trim` of nothing", "cuStreamSynchronize, cuMemPoolTrimTo", CALLS(g.trim(0, nullptr, 0)), CALLS(cuStreamSynchronize(raw), cuMemPoolTrimTo(cuda_pool, 0)));
  ROW("`alloc` of 700 MB, `free`, `trim_for`", "the same", CALLS(g.alloc(s, weights, pool, 0, &p), g.free(p, 0), g.trim_for(pool, 0)),
      CALLS(cuda_pair(weights), cuStreamSynchronize(raw), cuMemPoolTrimTo(cuda_pool, 0)));
  all{g.free(live, 0), g.pool_close(pool)};
}

static void elastic_and_sleep() {
  const CUmemAllocationProp on_device = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE, pool_properties.location};
  const CUmemAccessDesc access = {on_device.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle page;
  ROW("`elastic_alloc`, `free`, `available`", "cuMemAddressReserve", CALLS(g.elastic_alloc(s, 1000 * range, 0, &p), g.free(p, 0), g.available(0, &number)),
      CALLS(cuMemAddressReserve(&d, 1000 * range, 0, 0, 0), cuMemAddressFree(d, 1000 * range)));
  all{g.elastic_alloc(s, range, 0, &p), cuMemAddressReserve(&d, range, 0, 0, 0)};
  ROW("`elastic_back`, `elastic_give_back` of 46 MiB, `trim`", "cuMemCreate and cuMemMap of one page",
      CALLS(g.elastic_back(p, s, 0, range), g.elastic_give_back(p, 0, range), g.trim(0, nullptr, 0)),
      CALLS(cuMemCreate(&page, range, &on_device, 0), cuMemMap(d, range, 0, page, 0), cuMemSetAccess(d, range, &access, 1), cuMemUnmap(d, range), cuMemRelease(page)));
  gpumem_pool pool = open_pool("weights", GPUMEM_POOL_READ_ONLY);
  void* host;
  all{g.free(p, 0), g.alloc(s, weights, pool, 0, &p), cuMemAlloc(&d, weights), cuMemHostAlloc(&host, weights, 0)};
  auto by_hand = [&] { return all{cuMemcpyDtoH(host, d, weights), cuMemFree(d), cuMemAlloc(&d, weights), cuMemcpyHtoD(d, host, weights)}, CUDA_SUCCESS; };
  ROW("`pool_mark_changed`, `pool_sleep`, `pool_wake` of 700 MB", "copies to pinned memory and back",
      CALLS(g.pool_mark_changed(pool, p), g.pool_sleep(pool, 1), g.pool_wake(pool)), CALLS(by_hand()));
  gpumem_slept slept;
  all{g.free(p, 0), g.pool_close(pool), g.alloc(s, weights, 0, 0, &p), g.set_host_cache(INT64_MAX)};
  ROW("`sleep`, `wake` of 700 MB", "the same", CALLS(g.sleep(nullptr, 0, &slept), g.wake(nullptr, 0)), CALLS(by_hand()));
  check(g.free(p, 0));
  ROW("`budget_begin`, `budget_end`", "cuCtxSynchronize", CALLS(g.budget_begin(0), g.budget_end(0, &number)), CALLS(cuCtxSynchronize()));
  ROW("`set_headroom`, `graph_check`", "cuMemPoolSetAttribute", CALLS(g.set_headroom(0, 0), g.graph_check(0)), CALLS(cuda_setting()));
}

static gpumem_status fill_scratch(void*) { return all{g.alloc(s, large, 0, 0, &p), cuMemsetD8Async(CUdeviceptr(p), 0, small, raw), g.free(p, 0)}, GPUMEM_OK; }
static CUresult cuda_fill_scratch() { return all{cuMemAllocAsync(&d, large, raw), cuMemsetD8Async(d, 0, small, raw), cuMemFreeAsync(d, raw)}, CUDA_SUCCESS; }

static void graphs() {
  gpumem_pool scratch = open_pool("scratch", GPUMEM_POOL_SCRATCH), ordered = open_pool("graphs", GPUMEM_POOL_GRAPH);
  gpumem_graph id;
  gpumem_checkpoint checkpoint;
  CUgraph graph;
  CUgraphExec exec;
  auto begin = [] { return cuStreamBeginCapture(raw, CU_STREAM_CAPTURE_MODE_RELAXED); };
  auto cuda_record = [&] { return all{begin(), cuda_fill_scratch(), cuStreamEndCapture(raw, &graph), cuGraphInstantiate(&exec, graph, 0)}, cuGraphDestroy(graph); };
  ROW("`capture_begin`, `capture_end`, `graph_finished`", "capturing cuMemAllocAsync",
      CALLS(g.capture_begin(s, ordered, &id), begin(), fill_scratch(nullptr), cuStreamEndCapture(raw, &graph), g.capture_end(id, uintptr_t(graph)), (g.graph_finished(id), cuGraphDestroy(graph))),
      CALLS(begin(), cuda_fill_scratch(), cuStreamEndCapture(raw, &graph), cuGraphDestroy(graph)));
  ROW("`graph_record`, `graph_close`", "the same, and instantiating", CALLS(g.graph_record(s, scratch, fill_scratch, nullptr, &id), g.graph_close(id)),
      CALLS(cuda_record(), cuGraphExecDestroy(exec)));
  all{g.graph_record(s, scratch, fill_scratch, nullptr, &id), cuda_record()};
  ROW("`graph_launch`", "cuGraphLaunch", CALLS(g.graph_launch(id, s)), CALLS(cuGraphLaunch(exec, raw)));
  auto leave_output = [](void*) { return all{g.alloc(s, large, 0, 0, &p), cuMemsetD8Async(CUdeviceptr(p), 0, small, raw)}, g.transient(p); };
  ROW("`lend`, `transient`", "cuMemAllocAsync", CALLS(g.lend(s, scratch, leave_output, nullptr), g.free(p, 0)), CALLS(cuda_fill_scratch()));
  check(g.alloc(s, large, ordered, 0, &p));
  ROW("`free`, `alloc_at`", "the same", CALLS(g.free(p, 0), g.alloc_at(s, large, ordered, 0, p)), CALLS(cuda_pair(large)));
  ROW("`checkpoint_save`, `free`, `checkpoint_restore`, `checkpoint_drop`", "the same",
      CALLS(g.checkpoint_save(ordered, &checkpoint), g.free(p, 0), g.checkpoint_restore(checkpoint), g.checkpoint_drop(checkpoint)), CALLS(cuda_pair(large)));
  check(g.free(p, 0));
}

int main() {
  CUcontext context;
  all{g.open(nullptr), g.stream_create(0, &s), g.stream_create(0, &other), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context),
      cuDeviceGetMemPool(&cuda_pool, 0), cuda_setting()};
  raw = CUstream(s.handle), raw_other = CUstream(other.handle);
  std::puts("| Microseconds from C | Beside | gpumem | CUDA | CUDA / gpumem |\n|---|---|---|---|---|");
  buffers_and_pools(), elastic_and_sleep(), graphs();
  check(g.close());
}

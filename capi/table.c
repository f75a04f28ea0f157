//go:build linux

// The functions of the gpumem_api table. Each checks that Go can be entered, and then calls its counterpart in
// exports.go or serving.go. Device addresses are passed as integers, since Go would mistake them for its own
// pointers.
#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#include "_cgo_export.h"

shelf_room gpumem_shelves;
int32_t gpumem_listening = -1;

// Holds each thread's latest error message. It is not a thread-local variable, because Go puts a library's
// thread-local variables in static TLS, and a process that loads the library by dlopen has too little of that.
static pthread_key_t message;

void gpumem_set_error(const char *text, size_t length) {
  free(pthread_getspecific(message));
  pthread_setspecific(message, strndup(text, length));
}

static const char *last_error(void) {
  const char *text = pthread_getspecific(message);
  return text ? text : "";
}

static gpumem_status fail(gpumem_status status, const char *text) {
  gpumem_set_error(text, strlen(text));
  return status;
}

// Set in a forked child, which must not enter Go: Go's runtime does not survive a fork.
static bool forked;
static void after_fork(void) {
  if (!forked && gpumem_listening >= 0) close(gpumem_listening);
  forked = true;
}

__attribute__((constructor)) static void start(void) {
  pthread_key_create(&message, free);
  pthread_atfork(NULL, NULL, after_fork);
}

#define GO(call) \
  (forked ? fail(GPUMEM_ERROR_FORKED, "gpumem: a forked child cannot use its parent's allocator; start it by spawn") : (call))
// GO_WITH is GO for a call with required pointers. It fails unless the condition pointers is true.
#define GO_WITH(pointers, call) ((pointers) ? GO(call) : fail(GPUMEM_ERROR_INVALID, "gpumem: a required pointer is NULL"))

// GO_FOR is GO_WITH for a call that returns an address. The address is NULL if the call fails.
#define GO_FOR(address, pointers, call) ((address) ? *(address) = NULL : NULL, GO_WITH((address) && (pointers), call))

static void release(const void *result) { free((void *)result); }

static gpumem_status open_interface(const gpumem_config *config) {
  return GO(gpumemOpen(config ? *config : (gpumem_config){0}));
}
static gpumem_status close_interface(void) { return GO(gpumemClose()); }

// The real driver's cuStreamIsCapturing and cuStreamGetId, or NULL.
static int (*stream_is_capturing)(uintptr_t, int *), (*stream_get_id)(uintptr_t, uint64_t *);

void gpumem_set_stream_questions(uintptr_t is_capturing, uintptr_t get_id) {
  stream_is_capturing = (int (*)(uintptr_t, int *))is_capturing, stream_get_id = (int (*)(uintptr_t, uint64_t *))get_id;
}

// If the key's stream is fleeting, puts the driver's id of the stream in the key. Returns false if the driver
// fails or the stream is capturing, since asking for the id would break the capture.
static bool identify(shelf_key *key) {
  enum { LEGACY = 1, PER_THREAD = 2 };
  uintptr_t handle = key->stream.handle;
  if (handle != PER_THREAD && (handle <= LEGACY || !(key->stream.flags & GPUMEM_STREAM_FLEETING))) return true;
  if (!stream_get_id) return gpumemIdentify(key->stream, &key->stream_id);
  int capturing;
  return !stream_is_capturing(handle, &capturing) && !capturing && !stream_get_id(handle, &key->stream_id);
}

static void *try_alloc(gpumem_stream stream, size_t size, gpumem_pool pool) {
  if (forked || size - 1 >= UINT32_MAX || (uint32_t)stream.device >= SHELF_DEVICES) return NULL;
  shelf_table *table = &gpumem_shelves.tables[stream.device];
  stream.flags &= ~GPUMEM_STREAM_ASK_BEFORE_SPILL;
  shelf_key key = {stream, 0, pool};
  bool any = size <= SHELF_LARGEST ? table->bytes : table->returns; // read with no lock, so only a hint
  return any && identify(&key) ? shelf_pop(table, &key, size) : NULL;
}

static int32_t try_free(void *address) { return forked || !address || shelf_push(&gpumem_shelves, (uintptr_t)address); }

static gpumem_status alloc(gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag, void **address) {
  if (address && (*address = try_alloc(stream, size, pool))) return GPUMEM_OK;
  return GO_FOR(address, true, gpumemAlloc(stream, size, pool, tag, (uintptr_t *)address));
}

static gpumem_status free_now(void *address, gpumem_tag tag) { return try_free(address) ? GPUMEM_OK : gpumemFree((uintptr_t)address, tag); }

static void free_quickly(void *address) {
  if (!try_free(address)) gpumemFreeOrLog((uintptr_t)address);
}

static gpumem_status use(const void *address, gpumem_stream stream) { return GO(gpumemUse((uintptr_t)address, stream)); }
static gpumem_status lookup(const void *address, gpumem_buffer *buffer) {
  return GO_WITH(buffer, gpumemLookup((uintptr_t)address, buffer));
}

static gpumem_status stream_create(int32_t device, gpumem_stream *stream) {
  return GO_WITH(stream, gpumemStreamCreate(device, stream));
}
static gpumem_status stream_retire(gpumem_stream stream) { return GO(gpumemStreamRetire(stream)); }
static gpumem_status add_peer(int32_t device, int32_t peer) { return GO(gpumemAddPeer(device, peer)); }

static gpumem_status pool_open(int32_t device, const char *name, gpumem_pool_kind kind, gpumem_pool *pool) {
  return GO_WITH(name && pool, gpumemPoolOpen(device, (char *)name, kind, pool));
}
static gpumem_status pool_close(gpumem_pool pool) { return GO(gpumemPoolClose(pool)); }
static gpumem_status pool_find(int32_t device, const char *name, gpumem_pool *pool, int32_t *opens) {
  return GO_WITH(name && pool && opens, gpumemPoolFind(device, (char *)name, pool, opens));
}
static gpumem_status pool_set_limit(gpumem_pool pool, int64_t bytes) { return GO(gpumemPoolSetLimit(pool, bytes)); }
static gpumem_status pool_buffers(gpumem_pool pool, const gpumem_addresses **buffers) {
  return GO_WITH(buffers, gpumemPoolBuffers(pool, (gpumem_addresses **)buffers));
}

static gpumem_status capture_begin(gpumem_stream stream, gpumem_pool pool, gpumem_graph *graph) {
  return GO_WITH(graph, gpumemCaptureBegin(stream, pool, graph));
}
static gpumem_status capture_end(gpumem_graph graph, uintptr_t cu_graph) { return GO(gpumemCaptureEnd(graph, cu_graph)); }
static void graph_finished(gpumem_graph graph) {
  if (!forked) gpumemGraphFinished(graph);
}

static gpumem_status checkpoint_save(gpumem_pool pool, gpumem_checkpoint *checkpoint) {
  return GO_WITH(checkpoint, gpumemCheckpointSave(pool, checkpoint));
}
static gpumem_status checkpoint_restore(gpumem_checkpoint checkpoint) { return GO(gpumemCheckpointRestore(checkpoint)); }
static gpumem_status checkpoint_drop(gpumem_checkpoint checkpoint) { return GO(gpumemCheckpointDrop(checkpoint)); }

static gpumem_status share(const void *address, gpumem_share *result) {
  return GO_WITH(result, gpumemShare((uintptr_t)address, result));
}
static gpumem_status import_open(int32_t device, const gpumem_share *shared, void **address) {
  return GO_FOR(address, shared, gpumemImportOpen(device, (gpumem_share *)shared, (uintptr_t *)address));
}
static gpumem_status import_close(void *address) { return GO(gpumemImportClose((uintptr_t)address)); }

static gpumem_status set_limit(int32_t device, int64_t bytes) { return GO(gpumemSetLimit(device, bytes)); }
static gpumem_status available(int32_t device, int64_t *bytes) { return GO_WITH(bytes, gpumemAvailable(device, bytes)); }
static gpumem_status trim(int32_t device, const char *pool, gpumem_tag tag) { return GO(gpumemTrim(device, (char *)pool, tag)); }

static gpumem_status stats(int32_t device, gpumem_stats *result) { return GO_WITH(result, gpumemStats(device, result)); }
static gpumem_status reset_peaks(int32_t device) { return GO(gpumemResetPeaks(device)); }
static gpumem_status reset_totals(int32_t device) { return GO(gpumemResetTotals(device)); }
static gpumem_status set_history(size_t events) { return GO(gpumemSetHistory(events)); }
static gpumem_status snapshot(int32_t device, const char *pool, const gpumem_snapshot **result) {
  return GO_WITH(result, gpumemSnapshot(device, (char *)pool, (gpumem_snapshot **)result));
}
static gpumem_status snapshot_save(const char *path, gpumem_format format) {
  return GO_WITH(path, gpumemSnapshotSave((char *)path, format));
}

static gpumem_status elastic_alloc(gpumem_stream stream, int64_t size, gpumem_pool pool, void **address) {
  return GO_FOR(address, true, gpumemElasticAlloc(stream, size, pool, (uintptr_t *)address));
}
static gpumem_status elastic_back(void *address, gpumem_stream stream, int64_t offset, int64_t size) {
  return GO(gpumemElasticBack((uintptr_t)address, stream, offset, size));
}
static gpumem_status elastic_give_back(void *address, int64_t offset, int64_t size) {
  return GO(gpumemElasticGiveBack((uintptr_t)address, offset, size));
}

static gpumem_status pool_sleep(gpumem_pool pool, int32_t keep_contents) { return GO(gpumemPoolSleep(pool, keep_contents)); }
static gpumem_status pool_wake(gpumem_pool pool) { return GO(gpumemPoolWake(pool)); }
static gpumem_status pool_mark_changed(gpumem_pool pool, const void *address) {
  return GO(gpumemPoolMarkChanged(pool, (uintptr_t)address));
}

static gpumem_status graph_record(gpumem_stream stream, gpumem_pool pool, gpumem_work work, void *context, gpumem_graph *graph) {
  return GO_WITH(work && graph, gpumemGraphRecord(stream, pool, work, (uintptr_t)context, graph));
}
static gpumem_status graph_launch(gpumem_graph graph, gpumem_stream stream) { return GO(gpumemGraphLaunch(graph, stream)); }
static gpumem_status graph_close(gpumem_graph graph) { return GO(gpumemGraphClose(graph)); }
static gpumem_status lend(gpumem_stream stream, gpumem_pool pool, gpumem_work work, void *context) {
  return GO_WITH(work, gpumemLend(stream, pool, work, (uintptr_t)context));
}
static gpumem_status transient(const void *address) { return GO(gpumemTransient((uintptr_t)address)); }

static gpumem_status synchronize(int32_t device) { return GO(gpumemSynchronize(device)); }
static gpumem_status alloc_cached(gpumem_stream stream, size_t size, gpumem_tag tag, void **address) {
  if (address && (*address = try_alloc(stream, size, 0))) return GPUMEM_OK;
  return GO_FOR(address, true, gpumemAllocCached(stream, size, tag, (uintptr_t *)address));
}
static gpumem_status layout(int32_t device, gpumem_layout *result) { return GO_WITH(result, gpumemLayout(device, result)); }
static gpumem_status pool_usage(gpumem_pool pool, gpumem_pool_usage *usage) { return GO_WITH(usage, gpumemPoolUsage(pool, usage)); }
static gpumem_status pool_free_blocks(gpumem_pool pool, int64_t *count) { return GO_WITH(count, gpumemPoolFreeBlocks(pool, count)); }
static gpumem_status pool_set_live_limit(gpumem_pool pool, int64_t bytes) { return GO(gpumemPoolSetLiveLimit(pool, bytes)); }

static gpumem_status alloc_at(gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag, void *address) {
  return GO_WITH(address, gpumemAllocAt(stream, size, pool, tag, (uintptr_t)address));
}

static gpumem_status trim_for(gpumem_pool pool, gpumem_tag tag) { return GO(gpumemTrimFor(pool, tag)); }
static gpumem_status set_default_limit(int32_t device, int64_t bytes) { return GO(gpumemSetDefaultLimit(device, bytes)); }

static gpumem_status sleep_all(const gpumem_pool *discard, size_t count, gpumem_slept *slept) {
  return GO_WITH((discard || !count) && slept, gpumemSleep((gpumem_pool *)discard, count, slept));
}
static gpumem_status wake_all(const gpumem_pool *leave, size_t count) { return GO_WITH(leave || !count, gpumemWake((gpumem_pool *)leave, count)); }
static gpumem_status graph_check(gpumem_graph graph) { return GO(gpumemGraphCheck(graph)); }
static gpumem_status set_host_cache(int64_t bytes) { return GO(gpumemSetHostCache(bytes)); }
static gpumem_status set_headroom(int32_t device, int64_t bytes) { return GO(gpumemSetHeadroom(device, bytes)); }
static gpumem_status budget_begin(int32_t device) { return GO(gpumemBudgetBegin(device)); }
static gpumem_status budget_end(int32_t device, int64_t *bytes) { return GO(gpumemBudgetEnd(device, bytes)); }

static gpumem_status set_spill(int64_t bytes) { return GO(gpumemSetSpill(bytes)); }
static gpumem_status pause_spill(int32_t delta) { return GO(gpumemPauseSpill(delta)); }
static gpumem_status alloc_spilling(gpumem_stream stream, size_t size, gpumem_pool pool, gpumem_tag tag, const char *site, void **address) {
  return GO_FOR(address, true, gpumemAllocSpilling(stream, size, pool, tag, (char *)site, (uintptr_t *)address));
}
static gpumem_status spill_stats(int32_t device, gpumem_spill_stats *result) { return GO_WITH(result, gpumemSpillStats(device, result)); }

const gpumem_api *gpumem_get_api(uint32_t version) {
  // The initializers are positional, so that the compiler reports a missing function.
  static const gpumem_api table = {
      GPUMEM_VERSION, last_error, release,
      open_interface, close_interface,
      alloc, free_now, free_quickly, use, lookup,
      stream_create, stream_retire, add_peer,
      pool_open, pool_close, pool_find, pool_set_limit, pool_buffers,
      capture_begin, capture_end, graph_finished,
      checkpoint_save, checkpoint_restore, checkpoint_drop,
      share, import_open, import_close,
      set_limit, available, trim,
      stats, reset_peaks, reset_totals, set_history, snapshot, snapshot_save,
      elastic_alloc, elastic_back, elastic_give_back,
      pool_sleep, pool_wake, pool_mark_changed,
      graph_record, graph_launch, graph_close, lend, transient,
      synchronize, alloc_cached, layout, pool_usage, pool_set_live_limit, alloc_at, trim_for, set_default_limit,
      try_alloc, try_free, pool_free_blocks,
      sleep_all, wake_all, graph_check, set_host_cache, set_headroom, budget_begin, budget_end,
      set_spill, pause_spill, alloc_spilling, spill_stats,
  };
  return version <= GPUMEM_VERSION ? &table : NULL;
}

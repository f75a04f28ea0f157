/* Go cannot call a C function pointer, so each entry of the table gets a wrapper function. Addresses are passed
 * as integers, since Go would mistake them for its own pointers. */
#include <stdlib.h>

#include "gpumem.h"

#define CALL(name, arguments, ...) \
  static inline gpumem_status call_##name(const gpumem_api *api, ##__VA_ARGS__) { return api->name arguments; }

gpumem_status ctableWork(void *context);

static inline const char *call_last_error(const gpumem_api *api) { return api->last_error(); }
static inline void call_release(const gpumem_api *api, const void *result) { api->release(result); }
static inline void call_free_quickly(const gpumem_api *api, uintptr_t p) { api->free_quickly((void *)p); }
static inline uintptr_t call_try_alloc(const gpumem_api *api, gpumem_stream s, size_t n, uint64_t pool) { return (uintptr_t)api->try_alloc(s, n, pool); }
static inline int32_t call_try_free(const gpumem_api *api, uintptr_t p) { return api->try_free((void *)p); }
static inline void call_graph_finished(const gpumem_api *api, uint64_t id) { api->graph_finished(id); }
CALL(open, (NULL))
CALL(close, ())
CALL(alloc, (s, n, pool, tag, (void **)p), gpumem_stream s, size_t n, uint64_t pool, uint64_t tag, uintptr_t *p)
CALL(alloc_cached, (s, n, tag, (void **)p), gpumem_stream s, size_t n, uint64_t tag, uintptr_t *p)
CALL(alloc_at, (s, n, pool, tag, (void *)p), gpumem_stream s, size_t n, uint64_t pool, uint64_t tag, uintptr_t p)
CALL(free, ((void *)p, tag), uintptr_t p, uint64_t tag)
CALL(use, ((void *)p, s), uintptr_t p, gpumem_stream s)
CALL(lookup, ((void *)p, b), uintptr_t p, gpumem_buffer *b)
CALL(stream_create, (device, s), int32_t device, gpumem_stream *s)
CALL(stream_retire, (s), gpumem_stream s)
CALL(add_peer, (device, peer), int32_t device, int32_t peer)
CALL(synchronize, (device), int32_t device)
CALL(pool_open, (device, name, kind, id), int32_t device, const char *name, int kind, uint64_t *id)
CALL(pool_close, (id), uint64_t id)
CALL(pool_find, (device, name, id, opens), int32_t device, const char *name, uint64_t *id, int32_t *opens)
CALL(pool_set_limit, (id, n), uint64_t id, int64_t n)
CALL(pool_set_live_limit, (id, n), uint64_t id, int64_t n)
CALL(pool_usage, (id, usage), uint64_t id, gpumem_pool_usage *usage)
CALL(pool_free_blocks, (id, n), uint64_t id, int64_t *n)
CALL(pool_buffers, (id, list), uint64_t id, const gpumem_addresses **list)
CALL(pool_sleep, (id, keep), uint64_t id, _Bool keep)
CALL(pool_wake, (id), uint64_t id)
CALL(sleep, (pools, n, slept), uint64_t *pools, size_t n, gpumem_slept *slept)
CALL(wake, (pools, n), uint64_t *pools, size_t n)
CALL(graph_check, (id), uint64_t id)
CALL(set_host_cache, (n), int64_t n)
CALL(set_headroom, (device, n), int32_t device, int64_t n)
CALL(set_spill, (n), int64_t n)
CALL(pause_spill, (delta), int32_t delta)
CALL(alloc_spilling, (s, n, pool, tag, site, (void **)p), gpumem_stream s, size_t n, uint64_t pool, uint64_t tag, const char *site, uintptr_t *p)
CALL(spill_stats, (device, stats), int32_t device, gpumem_spill_stats *stats)
CALL(budget_begin, (device), int32_t device)
CALL(budget_end, (device, n), int32_t device, int64_t *n)
CALL(pool_mark_changed, (id, (void *)p), uint64_t id, uintptr_t p)
CALL(capture_begin, (s, pool, id), gpumem_stream s, uint64_t pool, uint64_t *id)
CALL(capture_end, (id, graph), uint64_t id, uintptr_t graph)
CALL(checkpoint_save, (pool, id), uint64_t pool, uint64_t *id)
CALL(checkpoint_restore, (id), uint64_t id)
CALL(checkpoint_drop, (id), uint64_t id)
CALL(share, ((void *)p, share), uintptr_t p, gpumem_share *share)
CALL(import_open, (device, share, (void **)p), int32_t device, const gpumem_share *share, uintptr_t *p)
CALL(import_close, ((void *)p), uintptr_t p)
CALL(set_limit, (device, n), int32_t device, int64_t n)
CALL(set_default_limit, (device, n), int32_t device, int64_t n)
CALL(available, (device, n), int32_t device, int64_t *n)
CALL(trim, (device, pool, 0), int32_t device, const char *pool)
CALL(trim_for, (pool, 0), uint64_t pool)
CALL(stats, (device, stats), int32_t device, gpumem_stats *stats)
CALL(reset_peaks, (device), int32_t device)
CALL(reset_totals, (device), int32_t device)
CALL(set_history, (n), size_t n)
CALL(snapshot, (device, NULL, snapshot), int32_t device, const gpumem_snapshot **snapshot)
CALL(elastic_alloc, (s, n, pool, (void **)p), gpumem_stream s, int64_t n, uint64_t pool, uintptr_t *p)
CALL(elastic_back, ((void *)p, s, offset, n), uintptr_t p, gpumem_stream s, int64_t offset, int64_t n)
CALL(elastic_give_back, ((void *)p, offset, n), uintptr_t p, int64_t offset, int64_t n)
CALL(graph_record, (s, pool, ctableWork, work, id), gpumem_stream s, uint64_t pool, void *work, uint64_t *id)
CALL(graph_launch, (id, s), uint64_t id, gpumem_stream s)
CALL(graph_close, (id), uint64_t id)
CALL(lend, (s, pool, ctableWork, work), gpumem_stream s, uint64_t pool, void *work)
CALL(transient, ((void *)p), uintptr_t p)

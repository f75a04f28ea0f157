/* A small C++ library that keeps a growing run of device memory for each sequence, as an
 * inference engine keeps its keys and values. It knows gpumem only by a table of functions. */
#ifndef KVCACHE_H
#define KVCACHE_H

#include "gpumem.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_cache kv_cache;

/* Queues a copy on the device and returns 0, as cuMemcpyAsync does. A real library would call
 * CUDA itself. This one is told how, so that it also runs on the simulated device. */
typedef int (*kv_copy)(uintptr_t dst, uintptr_t src, size_t size, uintptr_t stream);

typedef struct kv_span {
  uintptr_t address;
  size_t size;
} kv_span;

/* The cache works on stream, and allocates from a pool named "kv cache" of at most limit bytes. */
kv_cache *kv_new(const gpumem_api *api, gpumem_stream stream, int64_t limit, kv_copy copy);
void kv_delete(kv_cache *cache);

/* Copies device memory to the end of a sequence. Returns NULL or a message, which lasts
 * until the next call. After a failure the sequence is as it was. */
const char *kv_append(kv_cache *cache, int sequence, kv_span rows);

/* Returns where a sequence lies until its next append. */
kv_span kv_contents(const kv_cache *cache, int sequence);

#ifdef __cplusplus
}
#endif

#endif

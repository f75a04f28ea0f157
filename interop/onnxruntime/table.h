/* The little that we need of onnxruntime_c_api.h, so that building takes no headers of
 * ONNX Runtime's. A test compares the two. */
#include <stddef.h>
#include <stdint.h>

enum {
  /* The first version with AllocOnStream. */
  GPUMEM_ORT_VERSION = 23,
  /* Places in OrtApi, a table of functions that only ever grows at its end. */
  GPUMEM_ORT_CREATE_MEMORY_INFO = 68,
  GPUMEM_ORT_SYNC_STREAM_GET_HANDLE = 384,
  GPUMEM_ORT_MESSAGE_SIZE = 4096
};

/* An OrtAllocator, and then what its functions need. */
typedef struct gpumem_ort_table {
  uint32_t version;
  void *(*alloc)(struct gpumem_ort_table *, size_t);
  void (*free)(struct gpumem_ort_table *, void *);
  const void *(*info)(const struct gpumem_ort_table *);
  void *(*reserve)(struct gpumem_ort_table *, size_t);
  void *get_stats;
  void *(*alloc_on_stream)(struct gpumem_ort_table *, size_t, void *stream);

  void *memory_info;
  uintptr_t (*handle_of)(void *stream);
  void (*throw_error)(const char *);
} gpumem_ort_table;

/* Returns a table that is not yet tied to ONNX Runtime. */
gpumem_ort_table *gpumem_ort_new(void);

/* Ties a table to the ONNX Runtime that is loaded, as the allocator for a kind of memory,
 * such as "Cuda". Returns NULL, or why it cannot. */
const char *gpumem_ort_bind(gpumem_ort_table *table, const char *kind, int device);

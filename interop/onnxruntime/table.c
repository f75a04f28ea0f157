//go:build linux && cgo

#include "_cgo_export.h" /* which includes table.h */

#include <dlfcn.h>
#include <stdlib.h>

/* ONNX Runtime's own allocators throw, and it does not always check for NULL. Go has
 * returned by the time that we throw, so no exception passes through its frames. */
static void *allocate(gpumem_ort_table *table, size_t size, uintptr_t stream) {
  char message[GPUMEM_ORT_MESSAGE_SIZE];
  uintptr_t address = gpumemOrtAlloc(table, size, stream, message);
  if (address == 0 && size > 0) table->throw_error(message);
  return (void *)address;
}

static void *alloc(gpumem_ort_table *table, size_t size) { return allocate(table, size, 0); }

static void *alloc_on_stream(gpumem_ort_table *table, size_t size, void *stream) {
  return allocate(table, size, stream ? table->handle_of(stream) : 0);
}

static void release(gpumem_ort_table *table, void *address) {
  if (address) gpumemOrtFree(table, (uintptr_t)address);
}

static const void *info(const gpumem_ort_table *table) { return table->memory_info; }

gpumem_ort_table *gpumem_ort_new(void) {
  gpumem_ort_table *table = malloc(sizeof *table);
  if (!table) abort(); /* as cgo's own malloc does */
  *table = (gpumem_ort_table){.version = GPUMEM_ORT_VERSION, .alloc = alloc, .free = release, .info = info,
                              .reserve = alloc, .alloc_on_stream = alloc_on_stream};
  return table;
}

const char *gpumem_ort_bind(gpumem_ort_table *table, const char *kind, int device) {
  typedef struct {
    void *const *(*get_api)(uint32_t version);
  } api_base;
  enum { DEVICE_ALLOCATOR = 0, DEFAULT_MEMORY = 0 };

  /* This finds it by its soname, whatever its file is called. It then stays loaded. */
  void *library = dlopen("libonnxruntime.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const api_base *(*get_base)(void) = library ? dlsym(library, "OrtGetApiBase") : NULL;
  void *const *api = get_base ? get_base()->get_api(GPUMEM_ORT_VERSION) : NULL;
  if (!api) return "no library with the soname libonnxruntime.so.1 and a recent API is loaded";

  /* std::__throw_runtime_error, from the libstdc++ that it uses. Were we to link one,
   * that would be loaded first, and may be too old for it. */
  table->throw_error = dlsym(library, "_ZSt21__throw_runtime_errorPKc");
  if (!table->throw_error) return "this build of ONNX Runtime does not use a shared libstdc++";

  table->handle_of = api[GPUMEM_ORT_SYNC_STREAM_GET_HANDLE];
  void *(*create_info)(const char *, int, int, int, void **) = api[GPUMEM_ORT_CREATE_MEMORY_INFO];
  if (create_info(kind, DEVICE_ALLOCATOR, device, DEFAULT_MEMORY, &table->memory_info))
    return "ONNX Runtime does not know that kind of memory";
  return NULL;
}

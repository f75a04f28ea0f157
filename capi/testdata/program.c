// Uses libgpumem.so as a C program would, on two simulated devices. Its argument is
// where to save a snapshot.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { MiB = 1 << 20 };
static const gpumem_stream legacy;

static void *alloc(gpumem_stream stream, size_t size, gpumem_pool pool) {
  void *p;
  OK(alloc(stream, size, pool, 0, &p));
  return p;
}

static gpumem_stats stats(int device) {
  gpumem_stats s;
  OK(stats(device, &s));
  return s;
}

static void buffers(void) {
  void *a = alloc(legacy, 1, 0), *b = alloc(legacy, 3 * MiB, 0);
  CHECK(a && (uintptr_t)a % 512 == 0 && !alloc(legacy, 0, 0));
  gpumem_stats s = stats(0);
  CHECK(s.small.bytes.current == 512 && s.large.buffers.current == 1 && s.all.requested_bytes.current == 3 * MiB + 1);
  CHECK(s.reserved >= 3 * MiB && stats(1).reserved == 0);
  gpumem_buffer found;
  OK(lookup(b, &found));
  CHECK(found.size == 3 * MiB && found.device == 0);

  api->free_quickly(b);
  CHECK(alloc(legacy, 3 * MiB, 0) == b);
  OK(free(a, 0));
  api->free_quickly(b);
  s = stats(0);
  CHECK(s.all.bytes.current == 0 && s.all.bytes.peak == 3 * MiB + 512 && s.all.buffers.removed == 3);
  OK(reset_peaks(0));
  OK(reset_totals(0));
  OK(trim(0, NULL, 0));
  s = stats(0);
  CHECK(s.all.bytes.peak == 0 && s.all.buffers.added == 0 && s.reserved == 0);
}

static void mistakes(void) {
  char *p = alloc(legacy, 4096, 0);
  void *none = p;
  FAILS(free(p + 512, 0), UNKNOWN_ADDRESS, "no live buffer");
  FAILS(free(&none, 0), UNKNOWN_ADDRESS, "no live buffer");
  FAILS(use((void *)8, legacy), UNKNOWN_ADDRESS, "0x8");
  api->free_quickly(p + 512);
  FAILS(alloc((gpumem_stream){.device = 2}, 1, 0, 0, &none), INVALID, "no device 2");
  CHECK(none == NULL);
  FAILS(alloc((gpumem_stream){.flags = 64}, 1, 0, 0, &none), INVALID, "flags");
  FAILS(alloc((gpumem_stream){.handle = 2}, 1, 0, 0, &none), UNSUPPORTED, "per-thread");
  FAILS(alloc(legacy, 1, 999, 0, &none), CLOSED, "999");
  FAILS(alloc(legacy, 1, 0, 0, NULL), INVALID, "NULL");
  FAILS(alloc(legacy, (size_t)-1, 0, 0, &none), OUT_OF_MEMORY, "1 TiB");
  FAILS(set_limit(0, -1), INVALID, "negative");
  FAILS(capture_end(999, 0), INVALID, "999");
  FAILS(checkpoint_restore(999), INVALID, "999");
  FAILS(import_open(0, &(gpumem_share){"nonsense"}, &none), INVALID, "share");
  FAILS(import_close(p), UNKNOWN_ADDRESS, "import");
  api->graph_finished(999);
  CHECK(stats(0).all.buffers.current == 1);
  OK(free(p, 0));
  FAILS(free(p, 0), UNKNOWN_ADDRESS, "no live buffer");
}

static void limits(void) {
  void *none;
  int64_t bytes;
  OK(set_limit(0, 64 * MiB));
  void *p = alloc(legacy, 48 * MiB, 0);
  OK(available(0, &bytes));
  CHECK(bytes == 16 * MiB);
  FAILS(alloc(legacy, 48 * MiB, 0, 0, &none), OUT_OF_MEMORY, "limit 64MiB");
  api->free_quickly(p);
  OK(free(alloc(legacy, 60 * MiB, 0), 0));
  OK(set_limit(0, 0));
}

static void streams(void) {
  gpumem_stream own, far;
  OK(stream_create(0, &own));
  OK(stream_create(1, &far));
  void *p = alloc(own, MiB, 0), *q = alloc(far, MiB, 0);
  OK(use(p, legacy));
  OK(use(p, far));
  OK(stream_retire(own));
  OK(free(p, 0));
  CHECK(stats(0).all.buffers.current == 0 && stats(1).all.buffers.current == 1);
  OK(free(q, 0));
  OK(stream_retire(far));
}

static void pools(void) {
  gpumem_stream s;
  gpumem_pool pool, same;
  gpumem_graph graph;
  int32_t opens;
  OK(stream_create(0, &s));
  OK(pool_open(0, "steps", GPUMEM_POOL_GRAPH, &pool));
  FAILS(pool_open(0, "steps", GPUMEM_POOL_EAGER, &same), INVALID, "another kind");
  OK(pool_find(0, "steps", &same, &opens));
  CHECK(same == pool && opens == 1);
  OK(capture_begin(s, pool, &graph));
  FAILS(close(), BUSY, "capture");
  OK(capture_end(graph, 0));
  api->graph_finished(graph);
  OK(pool_close(pool));
  FAILS(pool_close(pool), CLOSED, "pool");

  OK(pool_open(0, "weights", GPUMEM_POOL_EAGER, &pool));
  OK(pool_set_limit(pool, 8 * MiB));
  void *p = alloc(s, 6 * MiB - 1, pool), *none;
  FAILS(alloc(s, 6 * MiB, pool, 0, &none), OUT_OF_MEMORY, "weights");
  const gpumem_addresses *live;
  OK(pool_buffers(pool, &live));
  CHECK(live->count == 1 && live->items[0] == (uintptr_t)p);
  api->release(live);
  const gpumem_snapshot *snap;
  OK(snapshot(0, "weights", &snap));
  int64_t requested = 0;
  for (const gpumem_segment *segment = snap->segments; segment < snap->segments + snap->segment_count; segment++) {
    CHECK(!strcmp(segment->pool, "weights") && segment->stream == s.handle);
    for (const gpumem_block *block = segment->blocks; block < segment->blocks + segment->block_count; block++) {
      CHECK(block->buffer == (block->state == GPUMEM_IDLE ? 0 : (uintptr_t)p));
      requested += block->requested_bytes;
    }
  }
  CHECK(requested == 6 * MiB - 1);
  api->release(snap);
  OK(pool_close(pool));
  OK(free(p, 0));
  OK(stream_retire(s));
}

static void history(const char *path) {
  void *p;
  OK(set_history(100));
  OK(alloc(legacy, 1000, 0, 7, &p));
  OK(snapshot_save(path, GPUMEM_FORMAT_TORCH));
  FAILS(snapshot_save("/no/such/folder/file", GPUMEM_FORMAT_JSON), OTHER, "/no/such/folder");
  OK(free(p, 8));
  const gpumem_snapshot *snap;
  OK(snapshot(0, NULL, &snap));
  int seen = 0;
  for (const gpumem_event *e = snap->events; e < snap->events + snap->event_count; e++) {
    seen += !strcmp(e->action, "alloc") && e->tag == 7 && e->size == 1000 && e->address == (uintptr_t)p;
    seen += !strcmp(e->action, "free_requested") && e->tag == 8;
  }
  CHECK(seen == 2);
  api->release(snap);
  OK(set_history(0));
}

static void *churn(void *unused) {
  gpumem_stream s;
  void *held[100] = {0};
  OK(stream_create(0, &s));
  for (int i = 0; i < 20000; i++) {
    api->free_quickly(held[i * 7 % 100]);
    held[i * 7 % 100] = alloc(s, 1 + i * 31 % 100000, 0);
  }
  for (int i = 0; i < 100; i++) api->free_quickly(held[i]);
  OK(stream_retire(s));
  return unused;
}

static void threads(void) {
  pthread_t each[4];
  OK(reset_totals(0));
  for (int i = 0; i < 4; i++) CHECK(!pthread_create(&each[i], NULL, churn, NULL));
  for (int i = 0; i < 4; i++) CHECK(!pthread_join(each[i], NULL));
  CHECK(stats(0).all.buffers.removed == 4 * 20000 && stats(0).all.bytes.current == 0);
}

static void forks(void) {
  void *p = alloc(legacy, 1, 0), *none;
  pid_t child = fork();
  if (child == 0) {
    OK(free(p, 0));
    for (int i = 0; i < 1000; i++) api->free_quickly(p);
    FAILS(alloc(legacy, 1, 0, 0, &none), FORKED, "spawn");
    exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  OK(free(p, 0));
}

#include "elastic.h"
#include "serving.h"

int main(int count, char **arguments) {
  CHECK(count == 2 && !gpumem_get_api(GPUMEM_VERSION + 1));
  api = gpumem_get_api(GPUMEM_VERSION);
  FAILS(reset_peaks(0), CLOSED, "not open");
  FAILS(open(&(gpumem_config){.simulated_devices = -1}), INVALID, "simulated");
  OK(open(&(gpumem_config){.simulated_devices = 2}));
  OK(open(NULL));
  OK(close());
  buffers();
  mistakes();
  limits();
  streams();
  pools();
  history(arguments[1]);
  elastic();
  sleeping();
  lending();
  threads();
  forks();
  alloc(legacy, 1, 0);
  FAILS(close(), LEAKED, "1 from the C interface");
  FAILS(close(), CLOSED, "not open");
  OK(open(&(gpumem_config){.simulated_devices = 1}));
  OK(free(alloc(legacy, 1, 0), 0));
  OK(close());
  return 0;
}

// The checks of sleep, recorded graphs and lent work, which program.c includes.
static void sleeping(void) {
  gpumem_pool weights, eager;
  void *none;
  OK(trim(0, NULL, 0));
  const int64_t before = stats(0).reserved;
  OK(pool_open(0, "weights", GPUMEM_POOL_READ_ONLY, &weights));
  void *w = alloc(legacy, 4 * MiB, weights);
  OK(use(w, (gpumem_stream){.device = 1}));
  for (int keep = 0; keep < 2; keep++) {
    OK(pool_sleep(weights, keep));
    CHECK(stats(0).reserved == before);
    FAILS(alloc(legacy, 1, weights, 0, &none), ASLEEP, "wake");
    FAILS(pool_mark_changed(weights, NULL), ASLEEP, "wake");
    OK(set_limit(0, before + 2 * MiB));
    FAILS(pool_wake(weights), OUT_OF_MEMORY, "limit");
    OK(set_limit(0, 0));
    OK(pool_wake(weights));
    CHECK(stats(0).reserved == before + 4 * MiB);
    OK(pool_mark_changed(weights, w));
  }
  FAILS(pool_mark_changed(weights, (char *)w + 1), UNKNOWN_ADDRESS, "no live buffer");
  OK(pool_open(0, "wakeful", GPUMEM_POOL_EAGER, &eager));
  FAILS(pool_sleep(eager, 1), UNSUPPORTED, "able to sleep");
  OK(free(w, 0));
  OK(pool_close(weights));
  OK(pool_close(eager));
  FAILS(pool_wake(weights), CLOSED, "no pool");
}

typedef struct {
  gpumem_stream stream;
  gpumem_pool pool;
  gpumem_graph graph;
  gpumem_status outcome;
  void *scratch, *output, *lasting;
} job;

static gpumem_status decode(void *context) {
  job *j = context;
  api->free_quickly(alloc(j->stream, 64 * MiB, 0));
  if (j->outcome != GPUMEM_OK) alloc(j->stream, MiB, 0);
  return j->outcome;
}

static gpumem_status prefill(void *context) {
  job *j = context;
  j->scratch = alloc(j->stream, 48 * MiB, 0);
  j->output = alloc(j->stream, 16 * MiB, 0);
  j->lasting = alloc(j->stream, 2 * MiB, j->pool);
  OK(transient(j->output));
  FAILS(transient(j->lasting), INVALID, "transient");
  FAILS(use(j->scratch, (gpumem_stream){.device = 1}), UNSUPPORTED, "another device");
  FAILS(graph_launch(j->graph, j->stream), BUSY, "launch");
  FAILS(close(), BUSY, "lent work");
  return j->outcome;
}

static void lending(void) {
  job j = {.outcome = GPUMEM_ERROR_OTHER};
  gpumem_pool ordered;
  gpumem_buffer found;
  void *none;
  OK(trim(0, NULL, 0));
  const gpumem_stats before = stats(0);
  OK(stream_create(0, &j.stream));
  OK(pool_open(0, "model", GPUMEM_POOL_SCRATCH, &j.pool));
  CHECK(api->graph_record(j.stream, j.pool, decode, &j, &j.graph) == GPUMEM_ERROR_OTHER && !j.graph);
  j.outcome = GPUMEM_OK;
  OK(graph_record(j.stream, j.pool, decode, &j, &j.graph));

  OK(lend(j.stream, j.pool, prefill, &j));
  CHECK(stats(0).all.bytes.current == before.all.bytes.current + 18 * MiB);
  OK(trim(0, NULL, 0));
  CHECK(stats(0).reserved == before.reserved + 66 * MiB);
  FAILS(lookup(j.scratch, &found), UNKNOWN_ADDRESS, "no live buffer");
  FAILS(transient(j.lasting), INVALID, "has not returned");
  OK(use(j.output, legacy));
  OK(graph_launch(j.graph, legacy));
  FAILS(use(j.output, legacy), TRANSIENT, "another launch");
  OK(free(j.output, 0));
  OK(free(j.lasting, 0));

  j.outcome = GPUMEM_ERROR_DRIVER;
  CHECK(api->lend(j.stream, j.pool, prefill, &j) == GPUMEM_ERROR_DRIVER);
  CHECK(stats(0).all.bytes.current == before.all.bytes.current);

  OK(pool_sleep(j.pool, 0));
  FAILS(graph_launch(j.graph, j.stream), ASLEEP, "model");
  OK(pool_wake(j.pool));
  OK(graph_launch(j.graph, j.stream));
  FAILS(alloc(j.stream, 1, j.pool, 0, &none), INVALID, "serves only");
  FAILS(lend(j.stream, j.pool, NULL, NULL), INVALID, "NULL");
  OK(pool_open(0, "ordered by its caller", GPUMEM_POOL_GRAPH, &ordered));
  FAILS(lend(j.stream, ordered, prefill, &j), UNSUPPORTED, "not a scratch pool");
  OK(pool_close(ordered));
  OK(graph_close(j.graph));
  j.outcome = GPUMEM_OK;
  OK(graph_record(j.stream, j.pool, decode, &j, &j.graph));
  OK(pool_close(j.pool));
  FAILS(graph_close(j.graph), CLOSED, "no recorded graph");
  OK(trim(0, NULL, 0));
  OK(stream_retire(j.stream));
  CHECK(stats(0).reserved == before.reserved);
}

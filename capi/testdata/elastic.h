// The checks of elastic buffers, which program.c includes.
static void elastic(void) {
  const int64_t unit = GPUMEM_ELASTIC_UNIT, size = INT64_C(1) << 38;
  const gpumem_stream foreign = {.device = 1};
  gpumem_pool pool, graphs;
  gpumem_stream other;
  gpumem_buffer found;
  void *kv, *none, *ordinary = alloc(legacy, 1, 0);
  FAILS(elastic_back(ordinary, legacy, 0, unit), INVALID, "not elastic");
  OK(free(ordinary, 0));
  OK(trim(0, NULL, 0));
  const gpumem_stats before = stats(0);

  OK(stream_create(0, &other));
  OK(pool_open(0, "kv", GPUMEM_POOL_EAGER, &pool));
  OK(pool_set_limit(pool, 4 * unit));
  OK(elastic_alloc(legacy, size - 1, pool, &kv));
  OK(lookup(kv, &found));
  CHECK(found.size == size && stats(0).reserved == before.reserved);
  OK(elastic_back(kv, other, size - 3 * unit, 3 * unit));
  FAILS(elastic_back(kv, legacy, 0, 2 * unit), OUT_OF_MEMORY, "pool is at its limit");
  CHECK(stats(0).reserved == before.reserved + 3 * unit);
  OK(elastic_give_back(kv, size - unit, unit));
  OK(elastic_back(kv, legacy, 0, 2 * unit));
  const gpumem_snapshot *snap;
  OK(snapshot(0, "kv", &snap));
  CHECK(snap->segment_count == 2 && snap->segments[0].address == (uintptr_t)kv && snap->segments[1].size == 2 * unit);
  CHECK(snap->segments[0].blocks[0].state == GPUMEM_LIVE && snap->segments[0].blocks[0].requested_bytes == unit);
  api->release(snap);

  FAILS(elastic_back(kv, legacy, -1, unit), INVALID, "bounds");
  FAILS(elastic_give_back(kv, size, unit), INVALID, "bounds");
  FAILS(elastic_give_back((char *)kv + unit, 0, unit), UNKNOWN_ADDRESS, "no live buffer");
  FAILS(elastic_back(kv, foreign, 0, unit), UNSUPPORTED, "another device");
  FAILS(elastic_alloc(legacy, 0, 0, &none), INVALID, "0 bytes");
  FAILS(elastic_alloc(legacy, 1, 0, NULL), INVALID, "NULL");
  FAILS(elastic_alloc((gpumem_stream){.handle = other.handle, .flags = GPUMEM_STREAM_FLEETING}, 1, 0, &none), UNSUPPORTED, "fleeting");
  OK(pool_open(0, "graphs over kv", GPUMEM_POOL_GRAPH, &graphs));
  FAILS(elastic_alloc(legacy, 1, graphs, &none), UNSUPPORTED, "graph pool");
  OK(use(kv, foreign));
  OK(elastic_give_back(kv, 0, unit));

  OK(free(kv, 0));
  FAILS(elastic_give_back(kv, 0, unit), UNKNOWN_ADDRESS, "no live buffer");
  OK(stream_retire(other));
  OK(pool_close(pool));
  OK(pool_close(graphs));
  OK(trim(0, NULL, 0));
  CHECK(stats(0).reserved == before.reserved && stats(0).all.bytes.current == before.all.bytes.current);
}

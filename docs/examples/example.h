// The opening and closing steps of first.c, which the other examples share.
#include <stdio.h>
#include <stdlib.h>

#include "gpumem.h"

static const gpumem_api *api;

// Ends the program at the first error.
static void check(gpumem_status status) {
  if (status == GPUMEM_OK) return;
  fprintf(stderr, "%s\n", api->last_error());
  exit(1);
}

// Opens gpumem on a simulated device, and creates a stream.
static gpumem_stream start(void) {
  api = gpumem_get_api(GPUMEM_VERSION);
  if (!api) exit(1);
  check(api->open(&(gpumem_config){.simulated_devices = 1}));
  gpumem_stream s;
  check(api->stream_create(0, &s));
  return s;
}

// Fails if the example has leaked a buffer.
static void finish(gpumem_stream s) {
  check(api->stream_retire(s));
  check(api->close());
}

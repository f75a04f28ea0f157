// What the test programs share. Each prints the first check that fails.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpumem.h"

static const gpumem_api *api;

static void check(int passed, const char *what, int line) {
  if (passed) return;
  printf("line %d: %s\nlatest error: %s\n", line, what, api ? api->last_error() : "");
  exit(1);
}
#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK(api->call == GPUMEM_OK)
#define FAILS(call, status, words) CHECK(api->call == GPUMEM_ERROR_##status && strstr(api->last_error(), words))

/* What table.c and the Go files share. It is no part of the interface. */
#pragma once
#include <stdlib.h>

#include "gpumem.h"

#define GPUMEM_PRIVATE __attribute__((visibility("hidden")))

/* service.Queue has the same layout, and explains it. */
enum { GPUMEM_QUEUE_LOCKED = 1, GPUMEM_QUEUE_OPEN = 2, GPUMEM_QUEUE_ONE = 4, GPUMEM_QUEUE_LENGTH = 64 };
typedef struct {
  uint64_t state;
  uint64_t addresses[GPUMEM_QUEUE_LENGTH];
} gpumem_free_queue;
extern gpumem_free_queue gpumem_queue;

/* service.Listening points here. */
extern int32_t gpumem_listening;

GPUMEM_PRIVATE void gpumem_set_error(const char *text, size_t length);

/* A shelf is a list of freed small buffers, kept for the next request of about their size so that neither the
 * free nor the allocation enters Go. Package capi/internal/shelf declares the same structs, explains them and
 * makes every decision. This file only pushes, pops and counts. It is not part of the public interface. */
#pragma once
#include <stdbool.h>

#include "gpumem.h"

enum {
  SHELF_STEP = 512, SHELF_LARGEST = 1 << 20, SHELF_RACKS = 64, SHELF_DEVICES = 32,
  SHELF_WAYS = 4, SHELF_BUCKET_BITS = 13, SHELF_SLOTS = SHELF_WAYS << SHELF_BUCKET_BITS,
  SHELF_ZONES = 1 << 16, SHELF_ZONE_BITS = 30,
  SHELF_NO_RACK = 255, SHELF_REACH_BITS = 2,
  SLOT_FREED = 1, SLOT_REUSED = 2, SLOT_LISTED = 4
};

typedef struct {
  uint64_t address;
  uint32_t requested;
  uint16_t link; /* if freed, the next slot's index plus 1, or 0; if live, the index of its shelf */
  uint8_t rack, flags;
} shelf_slot;

typedef struct {
  gpumem_stream stream;
  uint64_t stream_id;
  gpumem_pool pool;
} shelf_key;

typedef struct {
  uint32_t open, open_racks, last_rack;
  uint16_t returns, latest;
  int64_t bytes, touched_count;
  uint64_t lock;
  gpumem_tally all, by_size[2];
  uint64_t known, padding[6];
  shelf_slot slots[SHELF_SLOTS];
  shelf_key keys[SHELF_RACKS];
  uint16_t tops[SHELF_RACKS][SHELF_LARGEST / SHELF_STEP];
  uint16_t touched[SHELF_SLOTS];
} shelf_table;

typedef struct {
  shelf_table tables[SHELF_DEVICES];
  uint8_t device_of[SHELF_ZONES];
} __attribute__((aligned(64))) shelf_room;

/* Takes the table's lock, or gives up after a short spin, since the holder may not be running. The caller then
 * enters Go instead. */
static inline bool shelf_lock(shelf_table *t) {
  for (int tries = 0; tries < 1000; tries++)
    if (!__atomic_load_n(&t->lock, __ATOMIC_RELAXED) && !__atomic_exchange_n(&t->lock, 1, __ATOMIC_ACQUIRE)) return true;
  return false;
}

static inline void shelf_unlock(shelf_table *t) { __atomic_store_n(&t->lock, 0, __ATOMIC_RELEASE); }

static inline void shelf_change(gpumem_counter *c, int sign, int64_t amount) {
  c->current += sign * amount;
  *(sign > 0 ? &c->added : &c->removed) += amount;
  if (sign > 0) c->peak = c->current > c->peak ? c->current : c->peak;
}

static inline int64_t shelf_rounded(int64_t requested) { return (requested + SHELF_STEP - 1) & -SHELF_STEP; }

static inline void shelf_count(gpumem_tally *tally, int sign, int64_t requested) {
  shelf_change(&tally->buffers, sign, 1);
  shelf_change(&tally->bytes, sign, shelf_rounded(requested));
  shelf_change(&tally->requested_bytes, sign, requested);
}

static inline bool shelf_same(const shelf_key *a, const shelf_key *b) {
  return a->stream.handle == b->stream.handle && a->stream.flags == b->stream.flags && a->pool == b->pool && a->stream_id == b->stream_id;
}

/* Returns the head of the list whose first buffer can serve the request. If there is no such buffer, the result
 * is NULL or points to 0. */
static inline uint16_t *shelf_find(shelf_table *t, const shelf_key *key, size_t size) {
  uint32_t rack = t->last_rack;
  if (rack >= t->open_racks || !shelf_same(&t->keys[rack], key)) {
    for (rack = 0; rack < t->open_racks && !shelf_same(&t->keys[rack], key);) rack++;
    if (rack == t->open_racks) return NULL;
    t->last_rack = rack;
  }
  if (size <= SHELF_LARGEST) {
    size_t shelf = (size - 1) / SHELF_STEP, last = shelf + (shelf >> SHELF_REACH_BITS);
    if (last >= SHELF_LARGEST / SHELF_STEP) last = SHELF_LARGEST / SHELF_STEP - 1;
    while (shelf < last && !t->tops[rack][shelf]) shelf++;
    return &t->tops[rack][shelf];
  }
  /* A large buffer is reused only if Go allocated it last, and it is the only buffer in the list of returns. */
  if (!t->latest || t->returns != t->latest) return NULL;
  shelf_slot *slot = &t->slots[t->latest - 1];
  return !slot->link && slot->rack == rack && shelf_rounded(slot->requested) == shelf_rounded(size) ? &t->returns : NULL;
}

/* Takes a freed buffer for a request of 1 to UINT32_MAX bytes, or returns NULL. */
static inline void *shelf_pop(shelf_table *t, const shelf_key *key, size_t size) {
  if (!shelf_lock(t)) return NULL;
  void *address = NULL;
  uint16_t *link = shelf_find(t, key, size);
  if (link && *link) {
    shelf_slot *slot = &t->slots[*link - 1];
    *link = slot->link, address = (void *)slot->address;
    if (size <= SHELF_LARGEST) t->bytes -= slot->requested, slot->link = slot->requested / SHELF_STEP - 1;
    slot->requested = size, slot->flags = SLOT_REUSED | SLOT_LISTED;
    shelf_count(&t->all, 1, size);
    shelf_count(&t->by_size[size > SHELF_LARGEST], 1, size);
  }
  shelf_unlock(t);
  return address;
}

/* Frees the buffer at address if the table lists it as live, and reports whether it did. */
static inline bool shelf_push(shelf_room *room, uintptr_t address) {
  shelf_table *t = &room->tables[room->device_of[(address >> SHELF_ZONE_BITS) % SHELF_ZONES]];
  if (!shelf_lock(t)) return false;
  uint32_t i = (address * UINT64_C(0x9e3779b97f4a7c15) >> (64 - SHELF_BUCKET_BITS)) * SHELF_WAYS, last = i + SHELF_WAYS - 1;
  while (i < last && t->slots[i].address != address) i++;
  shelf_slot *slot = &t->slots[i];
  bool live = t->open && slot->address == address && !(slot->flags & SLOT_FREED);
  if (live) {
    slot->flags |= SLOT_FREED;
    shelf_count(&t->all, -1, slot->requested);
    shelf_count(&t->by_size[slot->requested > SHELF_LARGEST], -1, slot->requested);
    uint16_t *top = &t->returns;
    if (slot->rack != SHELF_NO_RACK && slot->requested <= SHELF_LARGEST) {
      top = &t->tops[slot->rack][slot->link];
      t->bytes += slot->requested = (slot->link + 1) * SHELF_STEP;
    }
    slot->link = *top, *top = i + 1;
    if (!(slot->flags & SLOT_LISTED)) t->touched[t->touched_count++] = i, slot->flags |= SLOT_LISTED;
  }
  shelf_unlock(t);
  return live;
}

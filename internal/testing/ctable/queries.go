//go:build linux

package ctable

// #include "calls.h"
import "C"

import (
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
)

// Lookup calls lookup.
func (t Table) Lookup(p cuda.DevicePtr) (size int64, device int, err error) {
	var b C.gpumem_buffer
	err = t.err(C.call_lookup(t.api, C.uintptr_t(p), &b))
	return int64(b.size), int(b.device), err
}

// PoolFind calls pool_find.
func (t Table) PoolFind(device int, name string) (pool uint64, opens int, err error) {
	id, count := C.uint64_t(0), C.int32_t(0)
	err = t.err(C.call_pool_find(t.api, C.int32_t(device), text(name), &id, &count))
	return uint64(id), int(count), err
}

// Usage is a gpumem_pool_usage.
type Usage struct{ Live, Reserved, LiveLimit int64 }

// PoolUsage calls pool_usage.
func (t Table) PoolUsage(pool uint64) (Usage, error) {
	var u C.gpumem_pool_usage
	err := t.err(C.call_pool_usage(t.api, C.uint64_t(pool), &u))
	return Usage{int64(u.live), int64(u.reserved), int64(u.live_limit)}, err
}

// PoolFreeBlocks calls pool_free_blocks.
func (t Table) PoolFreeBlocks(pool uint64) (int64, error) {
	var count C.int64_t
	err := t.err(C.call_pool_free_blocks(t.api, C.uint64_t(pool), &count))
	return int64(count), err
}

// PoolBuffers calls pool_buffers.
func (t Table) PoolBuffers(pool uint64) (live []cuda.DevicePtr, err error) {
	var list *C.gpumem_addresses
	if err := t.err(C.call_pool_buffers(t.api, C.uint64_t(pool), &list)); err != nil { //nolint:gocritic // it sees the code that cgo writes
		return nil, err
	}
	defer C.call_release(t.api, unsafe.Pointer(list))
	for _, p := range unsafe.Slice(list.items, list.count) {
		live = append(live, cuda.DevicePtr(p))
	}
	return live, nil
}

// Counter is a gpumem_counter.
type Counter struct{ Current, Peak, Added, Removed int64 }

// Tally is a gpumem_tally: buffers, bytes and requested bytes.
type Tally [3]Counter

// Stats is the part of a gpumem_stats that a caller can predict or bound.
type Stats struct {
	All, Small, Large         Tally
	Reserved, Limit, Failures int64
}

func tallyOf(from C.gpumem_tally) (tally Tally) {
	for i, c := range []C.gpumem_counter{from.buffers, from.bytes, from.requested_bytes} {
		tally[i] = Counter{int64(c.current), int64(c.peak), int64(c.added), int64(c.removed)}
	}
	return tally
}

// Stats calls stats.
func (t Table) Stats(device int) (Stats, error) {
	var s C.gpumem_stats
	err := t.err(C.call_stats(t.api, C.int32_t(device), &s))
	return Stats{tallyOf(s.all), tallyOf(s.small), tallyOf(s.large), int64(s.reserved), int64(s.limit), int64(s.failures)}, err
}

// Event is a gpumem_event that has a tag.
type Event struct {
	Action string
	Tag    uint64
}

// Snapshot is a digest of a gpumem_snapshot.
type Snapshot struct {
	// SegmentBytes and BlockBytes are sums of sizes.
	SegmentBytes, BlockBytes int64
	// Live has the address of each live block's buffer.
	Live   map[cuda.DevicePtr]bool
	Tagged []Event
}

// Snapshot calls snapshot.
func (t Table) Snapshot(device int) (digest Snapshot, err error) {
	var snap *C.gpumem_snapshot
	if err := t.err(C.call_snapshot(t.api, C.int32_t(device), &snap)); err != nil { //nolint:gocritic // it sees the code that cgo writes
		return digest, err
	}
	defer C.call_release(t.api, unsafe.Pointer(snap))
	digest.Live = map[cuda.DevicePtr]bool{}
	for _, segment := range unsafe.Slice(snap.segments, snap.segment_count) {
		digest.SegmentBytes += int64(segment.size)
		for _, b := range unsafe.Slice(segment.blocks, segment.block_count) {
			if digest.BlockBytes += int64(b.size); b.state == C.GPUMEM_LIVE {
				digest.Live[cuda.DevicePtr(b.buffer)] = true
			}
		}
	}
	for _, e := range unsafe.Slice(snap.events, snap.event_count) {
		if e.tag != 0 {
			digest.Tagged = append(digest.Tagged, Event{C.GoString(e.action), uint64(e.tag)})
		}
	}
	return digest, nil
}

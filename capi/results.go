//go:build linux

package capi

// #include "table.h"
import "C"

import (
	"cmp"
	"unsafe"

	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/snapshot"
)

// A result is one zeroed block of C's memory that holds all that a call returns, so C releases it with one
// free. Arrays and strings are cut from the front of the block in turn, with the strings last.
type result struct{ rest []byte }

func newResult(size int) *result {
	// The spare byte lets cut take the address of an empty array at the end of the block.
	rest := unsafe.Slice((*byte)(C.malloc(C.size_t(size+1))), size+1)
	clear(rest)
	return &result{rest}
}

func cut[T any](r *result, count int) []T {
	first := (*T)(unsafe.Pointer(&r.rest[0]))
	r.rest = r.rest[count*int(unsafe.Sizeof(*first)):]
	return unsafe.Slice(first, count)
}

func addressesForC(addresses []cuda.DevicePtr) *C.gpumem_addresses {
	r := newResult(C.sizeof_gpumem_addresses + len(addresses)*C.sizeof_uintptr_t)
	list, items := &cut[C.gpumem_addresses](r, 1)[0], cut[C.uintptr_t](r, len(addresses))
	for i, p := range addresses {
		items[i] = C.uintptr_t(p)
	}
	list.count, list.items = C.size_t(len(items)), unsafe.SliceData(items)
	return list
}

var states = map[snapshot.State]C.gpumem_state{snapshot.Live: C.GPUMEM_LIVE, snapshot.Pending: C.GPUMEM_PENDING, snapshot.Held: C.GPUMEM_PENDING}

func boolForC(set bool) C.int32_t {
	if set {
		return 1
	}
	return 0
}

func snapshotForC(view service.View) *C.gpumem_snapshot {
	texts := map[string]*C.char{"": nil}
	for _, name := range view.PoolNames {
		texts[name] = nil
	}
	for _, step := range view.Steps {
		texts[step.Name] = nil
	}
	blockCount := 0
	for _, segment := range view.Segments {
		blockCount += len(segment.Blocks)
	}
	size := C.sizeof_gpumem_snapshot + len(view.Segments)*C.sizeof_gpumem_segment + blockCount*C.sizeof_gpumem_block + len(view.Steps)*C.sizeof_gpumem_event
	for text := range texts {
		size += len(text) + 1
	}

	r := newResult(size)
	snap, segments := &cut[C.gpumem_snapshot](r, 1)[0], cut[C.gpumem_segment](r, len(view.Segments))
	blocks, events := cut[C.gpumem_block](r, blockCount), cut[C.gpumem_event](r, len(view.Steps))
	for text := range texts {
		bytes := cut[byte](r, len(text)+1)
		copy(bytes, text)
		texts[text] = (*C.char)(unsafe.Pointer(&bytes[0]))
	}
	for i, s := range view.Segments {
		segments[i] = C.gpumem_segment{
			address: C.uintptr_t(s.Addr), stream: C.uintptr_t(view.Handles[s.Stream]), size: C.int64_t(s.Size), pool: texts[view.PoolNames[s.Pool]],
			small: boolForC(s.Small), plain: boolForC(s.Kind == snapshot.Plain), block_count: C.size_t(len(s.Blocks)), blocks: &blocks[0],
		}
		for j, b := range s.Blocks {
			blocks[j] = C.gpumem_block{size: C.int64_t(b.Size), state: states[b.State]}
			if blocks[j].state != C.GPUMEM_IDLE {
				blocks[j].buffer, blocks[j].requested_bytes = C.uintptr_t(cmp.Or(b.Stitched, b.Addr)), C.int64_t(b.Requested)
			}
		}
		blocks = blocks[len(s.Blocks):]
	}
	for i, e := range view.Steps {
		events[i] = C.gpumem_event{
			action: texts[e.Name], pool: texts[view.PoolNames[e.Pool]], address: C.uintptr_t(e.Addr), stream: C.uintptr_t(view.Handles[e.Stream]),
			size: C.int64_t(e.Size), microseconds: C.int64_t(e.Time), tag: C.gpumem_tag(e.Tag),
		}
	}
	*snap = C.gpumem_snapshot{
		segment_count: C.size_t(len(segments)), segments: unsafe.SliceData(segments),
		event_count: C.size_t(len(events)), events: unsafe.SliceData(events),
	}
	return snap
}

//go:build linux

package capi

// #include "table.h"
import "C"

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/capi/internal/shelf"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/sleep"
	"github.com/gpumem/gpumem/snapshot/snapfile"
	"github.com/gpumem/gpumem/snapshot/snapjson"
	"github.com/gpumem/gpumem/snapshot/torch"
)

// These pairs of types are converted by pointer, so their sizes must be equal.
var (
	_ [C.sizeof_gpumem_stats]byte      = [unsafe.Sizeof(service.Stats{})]byte{}
	_ [C.sizeof_gpumem_layout]byte     = [unsafe.Sizeof(heap.Layout{})]byte{}
	_ [C.sizeof_gpumem_pool_usage]byte = [unsafe.Sizeof(service.Usage{})]byte{}
	_ [C.sizeof_gpumem_slept]byte      = [unsafe.Sizeof(sleep.Slept{})]byte{}
	_ [C.sizeof_shelf_room]byte        = [unsafe.Sizeof(shelf.Room{})]byte{}
)

func streamOf(s C.gpumem_stream) service.Stream {
	const asks = C.GPUMEM_STREAM_ASK_BEFORE_SPILL
	return service.Stream{Handle: cuda.Stream(s.handle), Device: cuda.Device(s.device), Flags: service.StreamFlags(s.flags &^ asks), AsksBeforeSpill: s.flags&asks != 0}
}

func optional(text *C.char) *string {
	if text == nil {
		return nil
	}
	return new(C.GoString(text))
}

// callFor is like call, for a function that returns a number. It stores the number in out.
func callFor[Out, In ~uint64 | ~int64](out *Out, f func(*service.Service) (In, error)) C.gpumem_status {
	return call(func(s *service.Service) error {
		result, err := f(s)
		*out = Out(result)
		return err
	})
}

//export gpumemOpen
func gpumemOpen(config C.gpumem_config) (status C.gpumem_status) {
	defer stopPanic(&status)
	return statusOf(addOpen(sim.Config{Devices: int(config.simulated_devices), Memory: int64(config.simulated_bytes)}))
}

//export gpumemClose
func gpumemClose() (status C.gpumem_status) {
	defer stopPanic(&status)
	_, err := dropOpen()
	return statusOf(err)
}

//export gpumemAlloc
func gpumemAlloc(stream C.gpumem_stream, size C.size_t, pool C.gpumem_pool, tag C.gpumem_tag, address *C.uintptr_t) C.gpumem_status {
	return call(func(s *service.Service) error {
		p, err := s.Alloc(streamOf(stream), uint64(size), service.ID(pool), uint64(tag))
		*address = C.uintptr_t(p)
		return err
	})
}

//export gpumemAllocCached
func gpumemAllocCached(stream C.gpumem_stream, size C.size_t, tag C.gpumem_tag, address *C.uintptr_t) C.gpumem_status {
	return callFor(address, func(s *service.Service) (cuda.DevicePtr, error) {
		return s.AllocCached(streamOf(stream), uint64(size), uint64(tag)), nil
	})
}

//export gpumemIdentify
func gpumemIdentify(stream C.gpumem_stream, id *C.uint64_t) (running C.bool) {
	if s := current.Load(); s != nil {
		found, ok := s.Identify(streamOf(stream))
		*id, running = C.uint64_t(found), C.bool(ok)
	}
	return running
}

//export gpumemAllocAt
func gpumemAllocAt(stream C.gpumem_stream, size C.size_t, pool C.gpumem_pool, tag C.gpumem_tag, address C.uintptr_t) C.gpumem_status {
	return call(func(s *service.Service) error {
		_, err := s.AllocAt(streamOf(stream), uint64(size), service.ID(pool), uint64(tag), cuda.DevicePtr(address))
		return err
	})
}

//export gpumemFree
func gpumemFree(address C.uintptr_t, tag C.gpumem_tag) C.gpumem_status {
	return call(func(s *service.Service) error { return s.Free(cuda.DevicePtr(address), uint64(tag)) })
}

//export gpumemFreeOrLog
func gpumemFreeOrLog(address C.uintptr_t) {
	call(func(s *service.Service) error {
		s.FreeOrLog(cuda.DevicePtr(address))
		return nil
	})
}

//export gpumemUse
func gpumemUse(address C.uintptr_t, stream C.gpumem_stream) C.gpumem_status {
	return call(func(s *service.Service) error { return s.Use(cuda.DevicePtr(address), streamOf(stream)) })
}

//export gpumemLookup
func gpumemLookup(address C.uintptr_t, buffer *C.gpumem_buffer) C.gpumem_status {
	return call(func(s *service.Service) error {
		size, device, err := s.Lookup(cuda.DevicePtr(address))
		*buffer = C.gpumem_buffer{size: C.int64_t(size), device: C.int32_t(device)}
		return err
	})
}

//export gpumemStreamCreate
func gpumemStreamCreate(device C.int32_t, stream *C.gpumem_stream) C.gpumem_status {
	return call(func(s *service.Service) error {
		made, err := s.CreateStream(cuda.Device(device))
		*stream = C.gpumem_stream{handle: C.uintptr_t(made.Handle), device: device, flags: C.uint32_t(made.Flags)}
		return err
	})
}

//export gpumemStreamRetire
func gpumemStreamRetire(stream C.gpumem_stream) C.gpumem_status {
	return call(func(s *service.Service) error { return s.RetireStream(streamOf(stream)) })
}

//export gpumemAddPeer
func gpumemAddPeer(device, peer C.int32_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.AddPeer(cuda.Device(device), cuda.Device(peer)) })
}

//export gpumemSynchronize
func gpumemSynchronize(device C.int32_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.Synchronize(cuda.Device(device)) })
}

//export gpumemPoolOpen
func gpumemPoolOpen(device C.int32_t, name *C.char, kind C.gpumem_pool_kind, pool *C.gpumem_pool) C.gpumem_status {
	return callFor(pool, func(s *service.Service) (service.ID, error) {
		return s.OpenPool(cuda.Device(device), C.GoString(name), service.PoolKind(kind))
	})
}

//export gpumemPoolClose
func gpumemPoolClose(pool C.gpumem_pool) C.gpumem_status {
	return call(func(s *service.Service) error { return s.ClosePool(service.ID(pool)) })
}

//export gpumemPoolFind
func gpumemPoolFind(device C.int32_t, name *C.char, pool *C.gpumem_pool, opens *C.int32_t) C.gpumem_status {
	return call(func(s *service.Service) error {
		id, count, err := s.FindPool(cuda.Device(device), C.GoString(name))
		*pool, *opens = C.gpumem_pool(id), C.int32_t(count)
		return err
	})
}

//export gpumemPoolSetLimit
func gpumemPoolSetLimit(pool C.gpumem_pool, bytes C.int64_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.SetPoolLimit(service.ID(pool), int64(bytes)) })
}

//export gpumemPoolSetLiveLimit
func gpumemPoolSetLiveLimit(pool C.gpumem_pool, bytes C.int64_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.SetLiveLimit(service.ID(pool), int64(bytes)) })
}

//export gpumemPoolUsage
func gpumemPoolUsage(pool C.gpumem_pool, usage *C.gpumem_pool_usage) C.gpumem_status {
	return call(func(s *service.Service) (err error) {
		*(*service.Usage)(unsafe.Pointer(usage)), err = s.PoolUsage(service.ID(pool))
		return err
	})
}

//export gpumemPoolFreeBlocks
func gpumemPoolFreeBlocks(pool C.gpumem_pool, count *C.int64_t) C.gpumem_status {
	return callFor(count, func(s *service.Service) (int64, error) { return s.FreeBlocks(service.ID(pool)) })
}

//export gpumemPoolBuffers
func gpumemPoolBuffers(pool C.gpumem_pool, buffers **C.gpumem_addresses) C.gpumem_status {
	return call(func(s *service.Service) error {
		*buffers = nil
		live, err := s.PoolBuffers(service.ID(pool))
		if err == nil {
			*buffers = addressesForC(live)
		}
		return err
	})
}

//export gpumemCaptureBegin
func gpumemCaptureBegin(stream C.gpumem_stream, pool C.gpumem_pool, graph *C.gpumem_graph) C.gpumem_status {
	return callFor(graph, func(s *service.Service) (service.ID, error) {
		return s.BeginCapture(streamOf(stream), service.ID(pool))
	})
}

//export gpumemCaptureEnd
func gpumemCaptureEnd(graph C.gpumem_graph, made C.uintptr_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.EndCapture(service.ID(graph), cuda.Graph(made)) })
}

//export gpumemGraphFinished
func gpumemGraphFinished(graph C.gpumem_graph) {
	if s := current.Load(); s != nil {
		s.GraphFinished(service.ID(graph))
	}
}

//export gpumemCheckpointSave
func gpumemCheckpointSave(pool C.gpumem_pool, checkpoint *C.gpumem_checkpoint) C.gpumem_status {
	return callFor(checkpoint, func(s *service.Service) (service.ID, error) { return s.SaveCheckpoint(service.ID(pool)) })
}

//export gpumemCheckpointRestore
func gpumemCheckpointRestore(checkpoint C.gpumem_checkpoint) C.gpumem_status {
	return call(func(s *service.Service) error { return s.RestoreCheckpoint(service.ID(checkpoint)) })
}

//export gpumemCheckpointDrop
func gpumemCheckpointDrop(checkpoint C.gpumem_checkpoint) C.gpumem_status {
	return call(func(s *service.Service) error { return s.DropCheckpoint(service.ID(checkpoint)) })
}

func textOf(share *C.gpumem_share) *[C.sizeof_gpumem_share]byte {
	return (*[C.sizeof_gpumem_share]byte)(unsafe.Pointer(share))
}

//export gpumemShare
func gpumemShare(address C.uintptr_t, share *C.gpumem_share) C.gpumem_status {
	return call(func(s *service.Service) error {
		text, err := s.Share(cuda.DevicePtr(address))
		*share = C.gpumem_share{}
		copy(textOf(share)[:], text)
		return err
	})
}

//export gpumemImportOpen
func gpumemImportOpen(device C.int32_t, share *C.gpumem_share, address *C.uintptr_t) C.gpumem_status {
	return callFor(address, func(s *service.Service) (cuda.DevicePtr, error) {
		return s.OpenImport(cuda.Device(device), unix.ByteSliceToString(textOf(share)[:]))
	})
}

//export gpumemImportClose
func gpumemImportClose(address C.uintptr_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.CloseImport(cuda.DevicePtr(address)) })
}

//export gpumemSetLimit
func gpumemSetLimit(device C.int32_t, bytes C.int64_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.SetLimit(cuda.Device(device), int64(bytes)) })
}

//export gpumemSetDefaultLimit
func gpumemSetDefaultLimit(device C.int32_t, bytes C.int64_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.SetDefaultLimit(cuda.Device(device), int64(bytes)) })
}

//export gpumemSetHeadroom
func gpumemSetHeadroom(device C.int32_t, bytes C.int64_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.SetHeadroom(cuda.Device(device), int64(bytes)) })
}

//export gpumemAvailable
func gpumemAvailable(device C.int32_t, bytes *C.int64_t) C.gpumem_status {
	return callFor(bytes, func(s *service.Service) (int64, error) { return s.Available(cuda.Device(device)) })
}

//export gpumemTrim
func gpumemTrim(device C.int32_t, pool *C.char, tag C.gpumem_tag) C.gpumem_status {
	return call(func(s *service.Service) error { return s.Trim(cuda.Device(device), optional(pool), uint64(tag)) })
}

//export gpumemTrimFor
func gpumemTrimFor(pool C.gpumem_pool, tag C.gpumem_tag) C.gpumem_status {
	return call(func(s *service.Service) error { return s.TrimFor(service.ID(pool), uint64(tag)) })
}

//export gpumemStats
func gpumemStats(device C.int32_t, stats *C.gpumem_stats) C.gpumem_status {
	return call(func(s *service.Service) (err error) {
		*(*service.Stats)(unsafe.Pointer(stats)), err = s.Stats(cuda.Device(device))
		return err
	})
}

//export gpumemLayout
func gpumemLayout(device C.int32_t, layout *C.gpumem_layout) C.gpumem_status {
	return call(func(s *service.Service) (err error) {
		*(*heap.Layout)(unsafe.Pointer(layout)), err = s.Layout(cuda.Device(device))
		return err
	})
}

//export gpumemResetPeaks
func gpumemResetPeaks(device C.int32_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.ResetPeaks(cuda.Device(device)) })
}

//export gpumemResetTotals
func gpumemResetTotals(device C.int32_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.ResetTotals(cuda.Device(device)) })
}

//export gpumemSetHistory
func gpumemSetHistory(events C.size_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.SetHistory(uint64(events)) })
}

//export gpumemSnapshot
func gpumemSnapshot(device C.int32_t, pool *C.char, snapshot **C.gpumem_snapshot) C.gpumem_status {
	return call(func(s *service.Service) error {
		*snapshot = nil
		view, err := s.View(cuda.Device(device), optional(pool))
		if err == nil {
			*snapshot = snapshotForC(view)
		}
		return err
	})
}

//export gpumemSnapshotSave
func gpumemSnapshotSave(path *C.char, format C.gpumem_format) C.gpumem_status {
	return call(func(s *service.Service) error {
		write := map[C.gpumem_format]snapfile.Format{C.GPUMEM_FORMAT_JSON: snapjson.Write, C.GPUMEM_FORMAT_TORCH: torch.Write}[format]
		if write == nil {
			return fmt.Errorf("%w: there is no format %d", alloc.ErrInvalid, format)
		}
		snaps := s.Snapshots()
		err := snapfile.Save(C.GoString(path), write, snaps...)
		if err != nil && len(snaps) == 0 {
			return fmt.Errorf("no GPU is in use yet: %w", err)
		}
		return err
	})
}

//export gpumemSetSpill
func gpumemSetSpill(bytes C.int64_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.SetSpill(int64(bytes)) })
}

//export gpumemPauseSpill
func gpumemPauseSpill(delta C.int32_t) C.gpumem_status {
	return call(func(s *service.Service) error { return s.PauseSpill(int32(delta)) })
}

//export gpumemAllocSpilling
func gpumemAllocSpilling(stream C.gpumem_stream, size C.size_t, pool C.gpumem_pool, tag C.gpumem_tag, site *C.char, address *C.uintptr_t) C.gpumem_status {
	return callFor(address, func(s *service.Service) (cuda.DevicePtr, error) {
		return s.AllocSpilling(streamOf(stream), uint64(size), service.ID(pool), uint64(tag), C.GoString(site))
	})
}

//export gpumemSpillStats
func gpumemSpillStats(device C.int32_t, stats *C.gpumem_spill_stats) C.gpumem_status {
	return call(func(s *service.Service) (err error) {
		*(*service.SpillStats)(unsafe.Pointer(stats)), err = s.SpillStats(cuda.Device(device))
		return err
	})
}

//go:build linux

package ctable

// #include "calls.h"
import "C"

import (
	"runtime/cgo"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
)

// Share is a gpumem_share.
type Share C.gpumem_share

// Open calls open.
func (t Table) Open() error { return t.err(C.call_open(t.api)) }

// Close calls close.
func (t Table) Close() error { return t.err(C.call_close(t.api)) }

// Alloc calls alloc.
func (t Table) Alloc(on Stream, size int64, pool, tag uint64) (cuda.DevicePtr, error) {
	var result C.uintptr_t
	err := t.err(C.call_alloc(t.api, on.c(), C.size_t(size), C.uint64_t(pool), C.uint64_t(tag), &result))
	return cuda.DevicePtr(result), err
}

// AllocCached calls alloc_cached.
func (t Table) AllocCached(on Stream, size int64, tag uint64) (cuda.DevicePtr, error) {
	var result C.uintptr_t
	err := t.err(C.call_alloc_cached(t.api, on.c(), C.size_t(size), C.uint64_t(tag), &result))
	return cuda.DevicePtr(result), err
}

// AllocAt calls alloc_at.
func (t Table) AllocAt(on Stream, size int64, pool, tag uint64, p cuda.DevicePtr) error {
	return t.err(C.call_alloc_at(t.api, on.c(), C.size_t(size), C.uint64_t(pool), C.uint64_t(tag), C.uintptr_t(p)))
}

// Free calls free.
func (t Table) Free(p cuda.DevicePtr, tag uint64) error {
	return t.err(C.call_free(t.api, C.uintptr_t(p), C.uint64_t(tag)))
}

// Use calls use.
func (t Table) Use(p cuda.DevicePtr, on Stream) error {
	return t.err(C.call_use(t.api, C.uintptr_t(p), on.c()))
}

// StreamRetire calls stream_retire.
func (t Table) StreamRetire(on Stream) error { return t.err(C.call_stream_retire(t.api, on.c())) }

// AddPeer calls add_peer.
func (t Table) AddPeer(device, peer int) error {
	return t.err(C.call_add_peer(t.api, C.int32_t(device), C.int32_t(peer)))
}

// Synchronize calls synchronize.
func (t Table) Synchronize(device int) error {
	return t.err(C.call_synchronize(t.api, C.int32_t(device)))
}

// PoolOpen calls pool_open.
func (t Table) PoolOpen(device int, name string, kind PoolKind) (uint64, error) {
	var result C.uint64_t
	err := t.err(C.call_pool_open(t.api, C.int32_t(device), text(name), C.int(kind), &result))
	return uint64(result), err
}

// PoolClose calls pool_close.
func (t Table) PoolClose(pool uint64) error { return t.err(C.call_pool_close(t.api, C.uint64_t(pool))) }

// PoolSetLimit calls pool_set_limit.
func (t Table) PoolSetLimit(pool uint64, bytes int64) error {
	return t.err(C.call_pool_set_limit(t.api, C.uint64_t(pool), C.int64_t(bytes)))
}

// PoolSetLiveLimit calls pool_set_live_limit.
func (t Table) PoolSetLiveLimit(pool uint64, bytes int64) error {
	return t.err(C.call_pool_set_live_limit(t.api, C.uint64_t(pool), C.int64_t(bytes)))
}

// PoolSleep calls pool_sleep.
func (t Table) PoolSleep(pool uint64, keep bool) error {
	return t.err(C.call_pool_sleep(t.api, C.uint64_t(pool), C._Bool(keep)))
}

// PoolWake calls pool_wake.
func (t Table) PoolWake(pool uint64) error { return t.err(C.call_pool_wake(t.api, C.uint64_t(pool))) }

// Slept is a gpumem_slept.
type Slept struct{ Released, Saved, Plain, Shared, Registered int64 }

// Sleep calls sleep.
func (t Table) Sleep(discard ...uint64) (slept Slept, err error) {
	err = t.err(C.call_sleep(t.api, (*C.uint64_t)(unsafe.SliceData(discard)), C.size_t(len(discard)), (*C.gpumem_slept)(unsafe.Pointer(&slept))))
	return slept, err
}

// Wake calls wake.
func (t Table) Wake(leave ...uint64) error {
	return t.err(C.call_wake(t.api, (*C.uint64_t)(unsafe.SliceData(leave)), C.size_t(len(leave))))
}

// GraphCheck calls graph_check.
func (t Table) GraphCheck(id uint64) error { return t.err(C.call_graph_check(t.api, C.uint64_t(id))) }

// SetHostCache calls set_host_cache.
func (t Table) SetHostCache(bytes int64) error {
	return t.err(C.call_set_host_cache(t.api, C.int64_t(bytes)))
}

// SetHeadroom calls set_headroom.
func (t Table) SetHeadroom(device int, bytes int64) error {
	return t.err(C.call_set_headroom(t.api, C.int32_t(device), C.int64_t(bytes)))
}

// SetSpill calls set_spill.
func (t Table) SetSpill(bytes int64) error { return t.err(C.call_set_spill(t.api, C.int64_t(bytes))) }

// PauseSpill calls pause_spill.
func (t Table) PauseSpill(delta int) error { return t.err(C.call_pause_spill(t.api, C.int32_t(delta))) }

// AllocSpilling calls alloc_spilling.
func (t Table) AllocSpilling(on Stream, size int64, pool, tag uint64, site string) (cuda.DevicePtr, error) {
	var result C.uintptr_t
	text := C.CString(site)
	defer C.free(unsafe.Pointer(text))
	err := t.err(C.call_alloc_spilling(t.api, on.c(), C.size_t(size), C.uint64_t(pool), C.uint64_t(tag), text, &result))
	return cuda.DevicePtr(result), err
}

// SpillStats is a gpumem_spill_stats.
type SpillStats struct{ Spilled, Reserved, PeakReserved, Limit, Spills int64 }

// SpillStats calls spill_stats.
func (t Table) SpillStats(device int) (SpillStats, error) {
	var s C.gpumem_spill_stats
	err := t.err(C.call_spill_stats(t.api, C.int32_t(device), &s))
	return SpillStats{int64(s.spilled), int64(s.reserved), int64(s.peak_reserved), int64(s.limit), int64(s.spills)}, err
}

// BudgetBegin calls budget_begin.
func (t Table) BudgetBegin(device int) error {
	return t.err(C.call_budget_begin(t.api, C.int32_t(device)))
}

// BudgetEnd calls budget_end.
func (t Table) BudgetEnd(device int, bytes *int64) error {
	return t.err(C.call_budget_end(t.api, C.int32_t(device), (*C.int64_t)(bytes)))
}

// PoolMarkChanged calls pool_mark_changed.
func (t Table) PoolMarkChanged(pool uint64, p cuda.DevicePtr) error {
	return t.err(C.call_pool_mark_changed(t.api, C.uint64_t(pool), C.uintptr_t(p)))
}

// CaptureBegin calls capture_begin.
func (t Table) CaptureBegin(on Stream, pool uint64) (uint64, error) {
	var result C.uint64_t
	err := t.err(C.call_capture_begin(t.api, on.c(), C.uint64_t(pool), &result))
	return uint64(result), err
}

// CaptureEnd calls capture_end.
func (t Table) CaptureEnd(graph uint64, made cuda.Graph) error {
	return t.err(C.call_capture_end(t.api, C.uint64_t(graph), C.uintptr_t(made)))
}

// CheckpointSave calls checkpoint_save.
func (t Table) CheckpointSave(pool uint64) (uint64, error) {
	var result C.uint64_t
	err := t.err(C.call_checkpoint_save(t.api, C.uint64_t(pool), &result))
	return uint64(result), err
}

// CheckpointRestore calls checkpoint_restore.
func (t Table) CheckpointRestore(checkpoint uint64) error {
	return t.err(C.call_checkpoint_restore(t.api, C.uint64_t(checkpoint)))
}

// CheckpointDrop calls checkpoint_drop.
func (t Table) CheckpointDrop(checkpoint uint64) error {
	return t.err(C.call_checkpoint_drop(t.api, C.uint64_t(checkpoint)))
}

// Share calls share.
func (t Table) Share(p cuda.DevicePtr) (Share, error) {
	var result C.gpumem_share
	err := t.err(C.call_share(t.api, C.uintptr_t(p), &result))
	return Share(result), err
}

// ImportOpen calls import_open.
func (t Table) ImportOpen(device int, share Share) (cuda.DevicePtr, error) {
	var result C.uintptr_t
	err := t.err(C.call_import_open(t.api, C.int32_t(device), (*C.gpumem_share)(&share), &result))
	return cuda.DevicePtr(result), err
}

// ImportClose calls import_close.
func (t Table) ImportClose(p cuda.DevicePtr) error {
	return t.err(C.call_import_close(t.api, C.uintptr_t(p)))
}

// SetLimit calls set_limit.
func (t Table) SetLimit(device int, bytes int64) error {
	return t.err(C.call_set_limit(t.api, C.int32_t(device), C.int64_t(bytes)))
}

// SetDefaultLimit calls set_default_limit.
func (t Table) SetDefaultLimit(device int, bytes int64) error {
	return t.err(C.call_set_default_limit(t.api, C.int32_t(device), C.int64_t(bytes)))
}

// Available calls available.
func (t Table) Available(device int) (int64, error) {
	var result C.int64_t
	err := t.err(C.call_available(t.api, C.int32_t(device), &result))
	return int64(result), err
}

// TrimFor calls trim_for.
func (t Table) TrimFor(pool uint64) error { return t.err(C.call_trim_for(t.api, C.uint64_t(pool))) }

// Trim calls trim.
func (t Table) Trim(device int, pool string) error {
	return t.err(C.call_trim(t.api, C.int32_t(device), text(pool)))
}

// ResetPeaks calls reset_peaks.
func (t Table) ResetPeaks(device int) error {
	return t.err(C.call_reset_peaks(t.api, C.int32_t(device)))
}

// ResetTotals calls reset_totals.
func (t Table) ResetTotals(device int) error {
	return t.err(C.call_reset_totals(t.api, C.int32_t(device)))
}

// SetHistory calls set_history.
func (t Table) SetHistory(events int64) error {
	return t.err(C.call_set_history(t.api, C.size_t(events)))
}

// ElasticAlloc calls elastic_alloc.
func (t Table) ElasticAlloc(on Stream, size int64, pool uint64) (cuda.DevicePtr, error) {
	var result C.uintptr_t
	err := t.err(C.call_elastic_alloc(t.api, on.c(), C.int64_t(size), C.uint64_t(pool), &result))
	return cuda.DevicePtr(result), err
}

// ElasticBack calls elastic_back.
func (t Table) ElasticBack(p cuda.DevicePtr, on Stream, offset, size int64) error {
	return t.err(C.call_elastic_back(t.api, C.uintptr_t(p), on.c(), C.int64_t(offset), C.int64_t(size)))
}

// ElasticGiveBack calls elastic_give_back.
func (t Table) ElasticGiveBack(p cuda.DevicePtr, offset, size int64) error {
	return t.err(C.call_elastic_give_back(t.api, C.uintptr_t(p), C.int64_t(offset), C.int64_t(size)))
}

// GraphLaunch calls graph_launch.
func (t Table) GraphLaunch(graph uint64, on Stream) error {
	return t.err(C.call_graph_launch(t.api, C.uint64_t(graph), on.c()))
}

// GraphClose calls graph_close.
func (t Table) GraphClose(graph uint64) error {
	return t.err(C.call_graph_close(t.api, C.uint64_t(graph)))
}

// Transient calls transient.
func (t Table) Transient(p cuda.DevicePtr) error {
	return t.err(C.call_transient(t.api, C.uintptr_t(p)))
}

// FreeQuickly calls free_quickly.
func (t Table) FreeQuickly(p cuda.DevicePtr) { C.call_free_quickly(t.api, C.uintptr_t(p)) }

// TryAlloc calls try_alloc.
func (t Table) TryAlloc(on Stream, size int64, pool uint64) cuda.DevicePtr {
	return cuda.DevicePtr(C.call_try_alloc(t.api, on.c(), C.size_t(size), C.uint64_t(pool)))
}

// TryFree calls try_free.
func (t Table) TryFree(p cuda.DevicePtr) bool { return C.call_try_free(t.api, C.uintptr_t(p)) != 0 }

// GraphFinished calls graph_finished.
func (t Table) GraphFinished(graph uint64) { C.call_graph_finished(t.api, C.uint64_t(graph)) }

// StreamCreate calls stream_create.
func (t Table) StreamCreate(device int) (Stream, error) {
	var s C.gpumem_stream
	err := t.err(C.call_stream_create(t.api, C.int32_t(device), &s))
	return Stream{cuda.Stream(s.handle), int(s.device), uint32(s.flags)}, err
}

// GraphRecord calls graph_record.
func (t Table) GraphRecord(on Stream, pool uint64, work Work) (uint64, error) {
	handle, id := cgo.NewHandle(work), C.uint64_t(0)
	defer handle.Delete()
	err := t.err(C.call_graph_record(t.api, on.c(), C.uint64_t(pool), unsafe.Pointer(&handle), &id)) //nolint:gocritic // it sees the code that cgo writes
	return uint64(id), err
}

// Lend calls lend.
func (t Table) Lend(on Stream, pool uint64, work Work) error {
	handle := cgo.NewHandle(work)
	defer handle.Delete()
	return t.err(C.call_lend(t.api, on.c(), C.uint64_t(pool), unsafe.Pointer(&handle))) //nolint:gocritic // it sees the code that cgo writes
}

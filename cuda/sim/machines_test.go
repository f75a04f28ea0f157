package sim_test

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

func TestIntegratedGPUCountsThePageCacheAsUsed(t *testing.T) {
	w := newWorld(t, sim.Config{Memory: 10 * page, Integrated: true, PageCache: 6 * page})
	reported, _, err := w.MemGetInfo()
	free, _, freeErr := cuda.FreeMemory(w, must(w.DeviceGetAttribute(cuda.AttrIntegrated, 0)) != 0)
	if check(err, freeErr); reported != 3*page || free != 9*page {
		t.Errorf("the driver reports %d pages free and FreeMemory %d, want 3 and 9", reported/page, free/page)
	}
	w.Fail(sim.Failure{Method: "HostMemAvailable"})
	if got, _, err := cuda.FreeMemory(w, true); got != reported || err != nil {
		t.Errorf("with a silent host: %d pages, %v", got/page, err)
	}
	wantErr(t, "taking all that is free", errorOf(w.MemCreate(free, 0)), nil)
	wantErr(t, "taking more", errorOf(w.MemCreate(page, 0)), cuda.ErrOutOfMemory)
}

func TestWSL2IsNotReadyWhenFull(t *testing.T) {
	for _, method := range []string{"MemCreate", "MemMap", "MemSetAccess"} {
		w := newWorld(t, sim.Config{Memory: page, NotReadyFrom: method})
		p := w.alias.Add(page)
		var h cuda.MemHandle
		for _, step := range []struct {
			method string
			call   func() error
		}{
			{"MemCreate", func() (err error) { h, err = w.MemCreate(page, 0); return err }},
			{"MemMap", func() error { return w.MemMap(p, page, h) }},
			{"MemSetAccess", func() error { return w.MemSetAccess(p, page, []cuda.Device{0}) }},
		} {
			if step.method == method {
				if err := step.call(); !errors.Is(err, cuda.ErrNotReady) || !cuda.IsOutOfMemory(err) {
					t.Errorf("%s on a full device: %v", method, err)
				}
				check(w.MemUnmap(w.p, 2*page), w.MemRelease(w.h))
			}
			wantErr(t, step.method+" with room", step.call(), nil)
		}
		if check(w.MemUnmap(p, page), w.MemRelease(h)); w.Usage().PhysicalBytes != 0 {
			t.Errorf("%s: %d bytes remain", method, w.Usage().PhysicalBytes)
		}
	}
}

func TestMissingFeaturesAreRefused(t *testing.T) {
	w := newWorld(t, sim.Config{NoRDMA: true, NoExport: true, NoManagedMemory: true})
	if options := must(cuda.SupportedMemOptions(w, 0)); options != (cuda.MemOptions{}) {
		t.Errorf("supported: %+v", options)
	}
	wantErr(t, "RDMA", errorOf(w.MemCreateWithOptions(page, 0, cuda.MemOptions{RDMA: true})), cuda.ErrNotSupported)
	wantErr(t, "export", errorOf(w.MemCreateWithOptions(page, 0, cuda.MemOptions{Exportable: true})), cuda.ErrNotSupported)
	wantErr(t, "import of no file", errorOf(w.MemImportFromShareableHandle(-1)), cuda.ErrInvalidValue)
	wantErr(t, "managed memory", errorOf(w.MemAllocManaged(page)), cuda.ErrNotSupported)

	w = newWorld(t, sim.Config{NoConcurrentManagedAccess: true})
	p := must(w.MemAllocManaged(page))
	wantErr(t, "a prefetch", w.MemPrefetchAsync(p, page, cuda.DeviceCPU, w.s), cuda.ErrInvalidDevice)
	wantErr(t, "advice for a GPU", w.MemAdvise(p, page, cuda.AdviseAccessedBy, 0), cuda.ErrInvalidDevice)
	wantErr(t, "advice past the end", w.MemAdvise(p, page+1, cuda.AdviseReadMostly, 0), cuda.ErrInvalidValue)
}

func TestMappingCallsThatWait(t *testing.T) {
	for name, call := range map[string]func(*world) error{
		"MemUnmap":     func(w *world) error { return w.MemUnmap(w.alias, page) },
		"MemSetAccess": func(w *world) error { return w.MemSetAccess(w.alias, page, []cuda.Device{0}) },
	} {
		for _, waits := range []bool{false, true} {
			w := newWorld(t, sim.Config{Lazy: true, MappingWaits: waits})
			w.write(w.s, w.p)
			if check(call(w)); must(w.StreamQuery(w.s)) != waits {
				t.Errorf("with MappingWaits %v, %s did the opposite", waits, name)
			}
		}
	}
}

func TestCallsThatNeedAContext(t *testing.T) {
	for needs, want := range map[bool]error{false: nil, true: cuda.ErrInvalidContext} {
		w := newWorld(t, sim.Config{NeedsContext: needs})
		check(w.CtxSetCurrent(0))
		wantErr(t, "EventRecord", w.EventRecord(w.e, w.s), want)
		wantErr(t, "StreamIsCapturing", errorOf(w.StreamIsCapturing(w.s)), want)
		wantErr(t, "MemUnmap", w.MemUnmap(w.p, page), want)
		wantErr(t, "DeviceTotalMem", errorOf(w.DeviceTotalMem(0)), nil)
	}
}

func TestPeerAccessDoesNotCoverMappedPages(t *testing.T) {
	w := newWorld(t, sim.Config{Devices: 2})
	owner, plain := must(w.CtxGetCurrent()), must(w.MemAlloc(page))
	peer := w.secondDevice()
	check(w.CtxEnablePeerAccess(owner))
	w.write(peer, plain)
	wantErr(t, "a plain allocation", w.Err(), nil)
	w.write(peer, w.p)
	wantErr(t, "a mapped page", w.Err(), sim.ErrBadAccess)
}

func TestDestroyedStreamIsReported(t *testing.T) {
	w := newWorld(t, sim.Config{ReportDestroyedStreams: true})
	check(w.StreamDestroy(w.s))
	w.write(w.stream(), w.p)
	wantErr(t, "before its use", w.Err(), nil)
	wantErr(t, "EventRecord", w.EventRecord(w.e, w.s), cuda.ErrInvalidHandle)
	wantErr(t, "after its use", w.Err(), sim.ErrDestroyedStream)
}

func TestFinishWhenPolled(t *testing.T) {
	w := newWorld(t, sim.Config{Lazy: true})
	w.FinishWhenPolled(3)
	for range 2 {
		w.write(w.s, w.p)
		vain := 0
		for vain < 10 && !must(w.StreamQuery(w.s)) {
			vain++
		}
		if vain != 3 {
			t.Errorf("%d queries found the work unfinished, want 3", vain)
		}
	}
}

package alloc_test

// These are the cases of UndeclaredUses that no script of package fuzz can reach.

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
)

// hiddenStream makes a stream that the allocator never hears of.
func (f fixture) hiddenStream() cuda.Stream {
	raw, destroy := f.foreignStream()
	f.tb.Cleanup(destroy)
	return raw
}

// freeUnderWriter frees a buffer of s while a hidden stream has yet to write it.
func (f fixture) freeUnderWriter(s alloc.Stream, b alloc.Buffer, hidden cuda.Stream) {
	f.tb.Helper()
	p := f.On(s, b)
	f.inContext(func(cuda.Driver) error { return f.Device.Fill(hidden, p, b.Size(), 1) })
	f.Free(b)
}

// As in TestMappingsInUseOutlastTheBound, but the work is on a hidden stream, and the
// buffers' own stream is idle.
func TestMappingsOutlastHiddenWork(t *testing.T) {
	const page, longest = 16 * MiB, 256
	f := openSim(t, sim.Config{Memory: 32 * GiB}, alloc.Config{})
	s, hidden := f.Lease(alloc.UndeclaredUses()), f.hiddenStream()
	kept := f.scatter(s, longest+4, page)
	f.Must(f.Synchronize())

	resume := f.Device.Hold(hidden)
	noHostWait(t, resume, func() {
		for pages := int64(2); pages <= longest; pages++ {
			f.freeUnderWriter(s, f.Alloc(s, pages*page), hidden)
		}
	})
	equal(t, "unmappings while the hidden stream was held", f.sim.Calls("MemUnmap"), 0)
	resume()
	f.sim.Finish()

	f.Free(f.Alloc(s, (longest+2)*page))
	equal(t, "finished mappings made way for a new one", f.sim.Calls("MemUnmap") > 0, true)
	f.checkAndFree(s, kept...)
}

// Another thread frees a buffer after the driver's wait has returned, and before the allocator's has.
func TestWaitForTheDeviceCoversNoLaterFree(t *testing.T) {
	for call, wait := range map[string]func(*alloc.Allocator) error{
		"MemFree":        (*alloc.Allocator).Synchronize,
		"CtxSynchronize": func(a *alloc.Allocator) error { return (*core.Allocator)(a).Heap().Device.Synchronize() },
	} {
		t.Run(call, func(t *testing.T) {
			f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
			s, hidden := f.Lease(alloc.UndeclaredUses()), f.hiddenStream()
			early, between, late := f.Alloc(s, 32*MiB), f.Alloc(s, 32*MiB), f.Alloc(s, 32*MiB)
			earlyAt, lateAt := f.On(s, early), f.On(s, late)
			f.freeUnderWriter(s, early, hidden)
			var previous string
			f.sim.SetHook(func(method string) {
				if previous == call {
					f.sim.SetHook(nil)
					f.freeUnderWriter(s, late, hidden)
				}
				previous = method
			})
			f.Must(wait(f.Allocator))

			other := f.Lease()
			got := f.allocMany(other, 2, 32*MiB)
			equal(t, "where the first buffer went", f.On(other, got[0]), earlyAt)
			equal(t, "the late free was reused", overlap(f.On(other, got[1]), 32*MiB, lateAt, 32*MiB), false)
			f.Free(append(got, between)...)
		})
	}
}

func TestWakeGivesNoPagesToWhatWasFreedInSleep(t *testing.T) {
	each(t, alloc.Config{}, func(t *testing.T, f fixture) {
		p := f.pool("cache", alloc.Sleepable())
		b := f.allocIn(p, f.Lease(alloc.UndeclaredUses()), 64*MiB)
		f.Must(p.Sleep(t.Context(), alloc.DiscardContents))
		f.Free(b)
		f.Must(p.Wake())
		equal(t, "reserved bytes", f.Stats().Reserved, 0)
		f.Must(p.Close())
	})
}

// A context event breaks such a capture. That is no reason for the allocation to fail too.
func TestShortageBesideAHiddenCapture(t *testing.T) {
	each(t, alloc.Config{Limit: 64 * MiB}, func(_ *testing.T, f fixture) {
		s, captured := f.Lease(alloc.UndeclaredUses()), f.hiddenStream()
		f.freeUnderWriter(s, f.Alloc(s, 48*MiB), f.hiddenStream())
		f.inContext(func(d cuda.Driver) error { return d.StreamBeginCapture(captured, cuda.CaptureRelaxed) })
		defer f.inContext(func(d cuda.Driver) error {
			if made, err := d.StreamEndCapture(captured); err == nil {
				return d.GraphDestroy(made)
			}
			return nil
		})
		f.churn(f.Lease(), 48*MiB)
	})
}

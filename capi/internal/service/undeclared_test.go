//go:build linux

package service

import (
	"errors"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/heap"
)

// The flags of PyTorch's own streams, and of CuPy's.
const torchLike, cupyLike = Announced | UndeclaredUses, Fleeting | UndeclaredUses

// freedUnderReader frees a buffer of on while a stream that the service never hears of reads it.
func (r *rig) freedUnderReader(on Stream, readerDevice cuda.Device) {
	const size = 64 * mib
	p, reader := r.written(on, size, 0), r.stream(readerDevice, 0)
	r.sync(on)
	r.kernel(reader, sim.Read(p, size))
	r.ok(r.Free(p, 0))
}

// beginRaw starts a capture that nobody announces. end instantiates it.
func (r *rig) beginRaw(on Stream) (end func() cuda.GraphExec) {
	r.in(on.Device, func() error { return r.sim.StreamBeginCapture(on.Handle, cuda.CaptureRelaxed) })
	return func() (exec cuda.GraphExec) {
		r.t.Helper()
		r.in(on.Device, func() error {
			graph, err := r.sim.StreamEndCapture(on.Handle)
			if err != nil {
				return err
			}
			exec = must(r.sim.GraphInstantiate(graph))
			return r.sim.GraphDestroy(graph)
		})
		return exec
	}
}

func (r *rig) layout() heap.Layout { return must(r.Layout(0)) }

func TestMemoryChangesStreamsAfterTheProgramsOwnWait(t *testing.T) {
	for _, flags := range []StreamFlags{torchLike, cupyLike} {
		r := newRig(t)
		r.freedUnderReader(r.stream(0, flags), 0)
		r.ok(r.Free(r.written(r.stream(0, flags), 64*mib, 0), 0))
		apart := r.stats().Reserved
		r.ok(r.Synchronize(0))
		r.written(r.stream(0, flags), 128*mib, 0)
		if shared := r.stats().Reserved; apart != 128*mib || shared != apart || r.sim.Calls("CtxRecordEvent") != 0 {
			t.Errorf("flags %d: %d bytes before the wait and %d after it, with %d context events", flags, apart, shared, r.sim.Calls("CtxRecordEvent"))
		}
	}
}

func TestPeersReadersCountToo(t *testing.T) {
	for _, limit := range []int64{0, 64 * mib} {
		r := newRig(t)
		r.ok(errors.Join(r.AddPeer(0, 1), r.SetLimit(0, limit)))
		r.freedUnderReader(r.stream(0, torchLike), 1)
		r.ok(r.Synchronize(0))
		p := r.written(r.stream(0, torchLike), 64*mib, 0)
		r.ok(errors.Join(r.Free(p, 0), r.Synchronize(0), r.Synchronize(1)))
		r.written(r.stream(0, torchLike), max(limit, 128*mib-2*limit), 0)
		if got := r.layout(); got.DeviceWaits != 0 || got.Reserved.Peak > 128*mib {
			t.Errorf("limit %d: %+v", limit, got)
		}
	}
}

// Each of these captures is one that we can know of, so the shortage must wait on the host.
func TestShortageBreaksNoCaptureThatWeCanKnowOf(t *testing.T) {
	for name, open := range map[string]func(*rig) Stream{
		"a stream that has allocated": func(r *rig) Stream { on := r.stream(0, torchLike); r.written(on, 1, 0); return on },
		"a peer's stream":             func(r *rig) Stream { on := r.stream(1, torchLike); r.written(on, 1, 0); return on },
		"a blocking stream": func(r *rig) (on Stream) {
			r.in(0, func() (err error) { on.Handle, err = r.sim.StreamCreateWithPriority(0, 0); return err })
			return on
		},
		"a fleeting stream that is named meanwhile": func(r *rig) Stream { return r.stream(0, cupyLike) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.ok(errors.Join(r.AddPeer(0, 1), r.SetLimit(0, 70*mib)))
			captured := open(r)
			r.freedUnderReader(r.stream(0, torchLike), 0)
			end := r.beginRaw(captured)
			if captured.fleeting() {
				must(r.Alloc(captured, 0, 0, 0))
			}
			r.written(r.stream(0, torchLike), 64*mib, 0)
			end()
			if got := r.stats().Retries; got != 1 {
				t.Errorf("the host waited %d times", got)
			}
		})
	}
}

func TestRecordStreamOnARawCaptureBreaksNothing(t *testing.T) {
	r := newRig(t)
	main, side := r.stream(0, torchLike), r.stream(0, torchLike)
	p := r.written(main, 8*mib, 0)
	end := r.beginRaw(side)
	r.ok(errors.Join(r.Use(p, side), r.Free(p, 0)))
	if q := r.written(main, 8*mib, 0); q == p {
		t.Error("the buffer was reused before the other stream's use was known to have ended")
	}
	end()
}

func TestUnannouncedGraphKeepsItsScratch(t *testing.T) {
	for _, flags := range []StreamFlags{cupyLike, UndeclaredUses} {
		r := newRig(t)
		on, pool := r.stream(0, flags), must(r.OpenPool(0, "arrays", EagerPool))
		end := r.beginRaw(on)
		for range 3 {
			r.ok(r.Free(r.written(on, 32*mib, pool), 0))
		}
		output := r.written(on, mib, pool)
		exec := end()
		r.ok(errors.Join(r.RetireStream(on), r.Trim(0, nil, 0)))
		r.launch(exec, r.stream(0, 0))
		r.ok(r.Free(r.written(on, 32*mib, 0), 0))
		r.ok(r.Trim(0, nil, 0))
		kept, live := r.stats().Reserved, must(r.PoolUsage(pool)).Live
		r.in(0, func() error { return errors.Join(r.sim.CtxSynchronize(), r.sim.GraphExecDestroy(exec)) })
		r.ok(errors.Join(r.Free(output, 0), r.Trim(0, nil, 0)))
		if left := r.stats().Reserved; kept != 32*mib || live != mib || left != 0 {
			t.Errorf("flags %d: the graph kept %d bytes with %d live, and left %d", flags, kept, live, left)
		}
	}
}

func TestPerThreadStreamsAreToldApart(t *testing.T) {
	r := newRig(t)
	on := Stream{Handle: cuda.StreamPerThread, Flags: UndeclaredUses}
	addresses, end := make(chan cuda.DevicePtr), make(chan struct{})
	defer close(end)
	for range 2 {
		go func() {
			runtime.LockOSThread()
			for range 2 {
				p := r.written(on, 8*mib, 0)
				r.ok(r.Free(p, 0))
				addresses <- p
			}
			<-end // or the other goroutine could get this thread
		}()
		if first, second := <-addresses, <-addresses; first != second {
			t.Errorf("a thread got %#x and then %#x", first, second)
		}
	}
	if got := r.stats().Reserved; got != 16*mib {
		t.Errorf("%d bytes are reserved", got)
	}
}

// A server makes a stream for each request, and each gets the last one's handle.
func TestStreamsThatTakeOverAHandle(t *testing.T) {
	for _, flags := range []StreamFlags{Fleeting, cupyLike} {
		r := newRigOn(t, sim.Config{Lazy: true})
		for range 1000 {
			on := r.stream(0, flags)
			r.ok(r.Free(r.written(on, 4*mib, 0), 0))
			r.destroy(on)
		}
		got, driver := r.layout(), r.sim.Usage()
		if got.Reserved.Peak > 300*mib || got.DeviceWaits > 16 || driver.Events > 200 || r.sim.Calls("CtxRecordEvent") != 0 {
			t.Errorf("flags %d: %+v, and %d events", flags, got, driver.Events)
		}
	}
}

func TestLibrariesWithDifferentRulesShareAStream(t *testing.T) {
	r := newRig(t)
	declared := r.stream(0, Announced)
	r.written(declared, 1, 0)
	r.freedUnderReader(Stream{Handle: declared.Handle, Flags: torchLike}, 0)
	r.sync(declared)
	r.written(r.stream(0, Announced), 64*mib, 0)
	if got := r.stats().Reserved; got < 128*mib {
		t.Errorf("only %d bytes are reserved", got)
	}
}

func TestTrimWaitsOnlyIfThereIsMemoryToGiveBack(t *testing.T) {
	r := newRig(t)
	on := r.stream(0, torchLike)
	r.written(on, 1, 0)
	r.freedUnderReader(on, 0)
	r.ok(r.Trim(0, nil, 0))
	defer r.sim.Hold(on.Handle)()
	r.ok(r.Free(r.written(on, 1, 0), 0))
	r.ok(r.Trim(0, nil, 0))
	if got := r.layout(); got.DeviceWaits != 1 || got.Reserved.Current != 2*mib {
		t.Errorf("%+v", got)
	}
}

func TestLimitMakesNoContext(t *testing.T) {
	r := newRig(t)
	r.ok(r.SetLimit(1, 8*mib))
	if got := must(r.Stats(1)).Limit; got != 8*mib || r.sim.Calls("DevicePrimaryCtxRetain") != 0 {
		t.Errorf("the limit is %d, after %d contexts", got, r.sim.Calls("DevicePrimaryCtxRetain"))
	}
	if _, err := r.Alloc(Stream{Device: 1}, 10*mib, 0, 0); !errors.Is(err, alloc.ErrOutOfMemory) {
		t.Errorf("over the limit: %v", err)
	}
}

func TestLiveLimitIsExactOnAnyNumberOfStreams(t *testing.T) {
	r := newRig(t)
	pool := must(r.OpenPool(0, "arrays", EagerPool))
	r.ok(r.SetLiveLimit(pool, 20*512))
	for range 20 {
		r.written(r.stream(0, cupyLike), 512, pool)
	}
	if _, err := r.Alloc(Stream{}, 1, pool, 0); !errors.Is(err, alloc.ErrOutOfMemory) || must(r.PoolUsage(pool)).Live != 20*512 {
		t.Errorf("%v, with %+v", err, must(r.PoolUsage(pool)))
	}
}

func TestLayoutCountsPagesAndStrandedBytes(t *testing.T) {
	r := newRig(t)
	r.ok(r.SetLimit(0, 64*mib))
	r.written(Stream{}, 512, 0)
	r.ok(errors.Join(r.Free(r.written(Stream{}, 8*mib, 0), 0), r.Trim(0, nil, 0)))
	want := heap.Layout{
		Segments: Counter{Current: 1, Peak: 5, Added: 5, Removed: 4}, Reserved: Counter{Current: 2 * mib, Peak: 10 * mib, Added: 10 * mib, Removed: 8 * mib},
		FreeBlocks: Counter{Current: 1, Peak: 1, Added: 1, Removed: 0}, Stranded: Counter{Current: 2*mib - 512, Peak: 2*mib - 512, Added: 2*mib - 512, Removed: 0},
		DefaultBytes: 2 * mib,
	}
	if got := r.layout(); got != want {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
	r.ok(errors.Join(r.ResetPeaks(0), r.ResetTotals(0)))
	if got := r.layout().Segments; got != (Counter{Current: 1, Peak: 1, Added: 0, Removed: 0}) {
		t.Errorf("after the resets: %+v", got)
	}
}

func TestAnUnannouncedGraphsFreedInputStaysWithItsStream(t *testing.T) {
	r := newRig(t)
	s, other := r.stream(0, cupyLike), r.stream(0, torchLike)
	input := r.written(s, 32*mib, 0)
	end := r.beginRaw(s)
	r.kernel(s, sim.Read(input, 32*mib), sim.Write(must(r.Alloc(s, mib, 0, 0)), mib))
	r.ok(r.Free(input, 0))
	exec := end()
	r.ok(errors.Join(r.RetireStream(s), r.Synchronize(0)))
	r.written(other, 32*mib, 0)
	r.launch(exec, s)

	r.sync(s)
	r.in(0, func() error { return r.sim.GraphExecDestroy(exec) })
	r.ok(r.Synchronize(0))
	before := r.stats().Reserved
	if r.written(other, 32*mib, 0); r.stats().Reserved != before {
		t.Error("the input's memory did not move once the graph had gone")
	}
}

// Nothing tells us that the capture has ended.
func TestACaptureOnADestroyedStreamStopsNoTrim(t *testing.T) {
	r := newRig(t)
	s, other := r.stream(0, cupyLike), r.stream(0, torchLike)
	end := r.beginRaw(s)
	r.written(s, mib, 0)
	end()
	r.destroy(s)
	r.ok(r.Free(r.written(other, 512*mib, 0), 0))
	r.ok(errors.Join(r.Trim(0, nil, 0), r.Synchronize(0)))
	if left := r.stats().Reserved; left != 2*mib {
		t.Errorf("%d bytes are left", left)
	}
}

func TestALibraryWorksOnPyTorchsStream(t *testing.T) {
	r := newRig(t)
	torch, side := r.stream(0, torchLike), r.stream(0, Announced)
	r.written(torch, mib, 0)
	library := Stream{Handle: torch.Handle, Flags: Announced}
	p := must(r.AllocElastic(library, 64*mib, 0))
	for _, on := range []Stream{library, side} { // the second must wait for the first
		r.ok(r.Back(p, on, 0, 2*mib))
		r.kernel(on, sim.Write(p, 2*mib))
		r.ok(r.GiveBack(p, 0, 2*mib))
	}
	graph := must(r.Record(library, must(r.OpenPool(0, "scratch", ScratchPool)), func() error { return r.Free(r.written(library, mib, 0), 0) }))
	r.ok(r.Launch(graph, library))
}

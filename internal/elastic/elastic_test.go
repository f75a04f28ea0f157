package elastic_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
)

const (
	unit = alloc.ElasticUnit
	mib  = testalloc.MiB
	gib  = testalloc.GiB
)

// A rig is an allocator with a stream and an elastic buffer of 1 GiB.
type rig struct {
	*testalloc.Fixture
	tb testing.TB
	s  alloc.Stream
	e  alloc.Elastic
}

func newRig(tb testing.TB, d *testdevice.Device, config alloc.Config) rig {
	f := testalloc.Open(tb, d, config)
	r := rig{Fixture: f, tb: tb, s: f.Lease()}
	r.e = r.elastic(r.s.AllocElastic(gib))
	return r
}

func simRig(tb testing.TB, config alloc.Config) rig {
	return newRig(tb, testdevice.Sim(tb, sim.Config{}), config)
}

// elastic frees a new buffer at the test's end, unless the test has.
func (r rig) elastic(e alloc.Elastic, err error) alloc.Elastic {
	r.tb.Helper()
	r.Must(err)
	r.tb.Cleanup(func() { _ = e.Free() })
	return e
}

func (r rig) view(e alloc.Elastic, first, units int64) alloc.Buffer {
	view, err := e.Buffer().Slice(first*unit, units*unit)
	r.Must(err)
	return view
}

func (r rig) graphPool() *capture.Pool {
	pool, err := capture.NewPool(r.Allocator, "graphs")
	r.Must(err)
	return pool
}

func (r rig) wantMemory(when string, live, pending int64) {
	r.tb.Helper()
	stats := r.Stats()
	testalloc.Equal(r.tb, "live and pending units "+when, [2]int64{stats.Live / unit, stats.Pending / unit}, [2]int64{live, pending})
	r.CheckBooks()
}

func (r rig) trim() {
	_, err := r.Trim(0)
	r.Must(err)
}

func TestGrowingKeepsTheAddressAndTheBytes(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		r := newRig(t, d, alloc.Config{})
		base := r.On(r.s, r.e.Buffer())
		testalloc.Equal(t, "reserved for addresses alone", r.Stats().Reserved, 0)
		r.Must(r.e.Grow(r.s, 3*mib))
		r.Fill(r.s, r.view(r.e, 0, 2), 7)
		r.Must(r.e.Grow(r.s, 10*mib))
		r.Fill(r.s, r.view(r.e, 2, 3), 8)
		r.Check(r.s, r.view(r.e, 0, 2), 7)
		r.Must(r.e.Grow(r.s, 1))
		r.Sync(r.s)
		testalloc.Equal(t, "address", r.On(r.s, r.e.Buffer()), base)
		testalloc.Equal(t, "backed and peak", [2]int64{r.e.Backed(), r.Stats().PeakReserved}, [2]int64{10 * mib, 10 * mib})
		found, err := r.Lookup(base.Add(gib - 1))
		r.Must(err)
		again, err := found.Elastic()
		r.Must(err)
		testalloc.Equal(t, "the buffer found by its last byte", again, r.e)
	})
}

// Each kind of user must keep a range mapped, and neither call may wait for it.
func TestMemoryLeavesOnlyAfterEarlierWork(t *testing.T) {
	graphOver := func(r rig, note func(*capture.Scope, alloc.Buffer) error) *capture.Graph {
		p := r.On(r.s, r.view(r.e, 4, 2))
		g, err := capture.Run(context.Background(), r.s, r.graphPool(), func(c *capture.Scope) error {
			return errors.Join(note(c, r.e.Buffer()), r.s.Do(func(raw cuda.Stream) error { return r.Device.Fill(raw, p, 2*unit, 1) }))
		})
		r.Must(err)
		return g
	}
	unnoted := func(*capture.Scope, alloc.Buffer) error { return nil }
	for name, prepare := range map[string]func(r rig, other alloc.Stream) (busy alloc.Stream, use func()){
		"its own stream": func(r rig, _ alloc.Stream) (alloc.Stream, func()) {
			return r.s, func() { r.Fill(r.s, r.view(r.e, 4, 2), 1) }
		},
		"another stream": func(r rig, other alloc.Stream) (alloc.Stream, func()) {
			return other, func() { r.Fill(other, r.view(r.e, 4, 2), 1) }
		},
		"a stream that is done": func(r rig, other alloc.Stream) (alloc.Stream, func()) {
			return other, func() { r.Fill(other, r.view(r.e, 4, 2), 1); r.Must(r.e.Buffer().Done(other)) }
		},
		"a graph that was not told": func(r rig, other alloc.Stream) (alloc.Stream, func()) {
			g := graphOver(r, unnoted)
			return other, func() { r.Must(g.Launch(other)) }
		},
		"a graph that is closed": func(r rig, other alloc.Stream) (alloc.Stream, func()) {
			g := graphOver(r, func(c *capture.Scope, b alloc.Buffer) error { return c.Keep(b) })
			return other, func() { r.Must(errors.Join(g.Launch(other), g.Close())) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
				r := newRig(t, d, alloc.Config{})
				r.Must(r.e.Back(r.s, 4*unit, 2*unit))
				r.Fill(r.s, r.view(r.e, 4, 2), 0) // loading the kernel may wait for the device
				busy, use := prepare(r, r.Lease())
				r.Sync(r.s)
				resume := r.Hold(busy)
				use()
				r.Must(errors.Join(r.e.GiveBack(0, gib), r.e.Back(busy, 0, unit)))
				r.trim()
				r.wantMemory("while the work waits", 1, 2)
				resume()
				r.Sync(busy, r.s)
				r.trim()
				r.wantMemory("after it", 1, 0)
				testalloc.Equal(t, "reserved", r.Stats().Reserved, unit)
			})
		})
	}
}

func TestAGraphThatKeepsThePoolDelaysAYoungerBuffer(t *testing.T) {
	r := simRig(t, alloc.Config{})
	pool, err := r.NewPool("kv")
	r.Must(err)
	g, err := capture.Run(t.Context(), r.s, r.graphPool(), func(c *capture.Scope) error { return c.KeepPool(pool) })
	r.Must(err)
	e, other := r.elastic(pool.AllocElastic(r.s, gib)), r.Lease()
	r.Must(e.Grow(r.s, unit))
	resume := r.Hold(other)
	r.Must(errors.Join(g.Launch(other), e.GiveBack(0, unit)))
	r.wantMemory("while the launch waits", 0, 1)
	resume()
	r.trim()
	r.wantMemory("after it", 0, 0)
}

func TestBackingAgainCancelsAndFollowsTheEarlierWork(t *testing.T) {
	r := simRig(t, alloc.Config{})
	other, d := r.Lease(), r.Device.Sim
	r.Must(r.e.Grow(other, 4*unit))
	resume := r.Hold(r.s)
	r.Fill(r.s, r.view(r.e, 0, 4), 1)
	before := d.Calls("MemCreate", "MemMap", "MemUnmap")
	r.Must(errors.Join(r.e.GiveBack(0, 4*unit), r.e.Back(other, unit, 2*unit)))
	testalloc.Equal(t, "driver memory calls", d.Calls("MemCreate", "MemMap", "MemUnmap"), before)
	r.Fill(other, r.view(r.e, 1, 2), 2) // a race, unless Back made the stream wait
	r.wantMemory("after the cancel", 2, 2)
	resume()
	r.trim()
	r.wantMemory("once the rest has gone", 2, 0)
	r.Check(other, r.view(r.e, 1, 2), 2)
}

func TestAGraphOutlivesThePagesThatItWasCapturedOver(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		r := newRig(t, d, alloc.Config{})
		view := r.view(r.e, 8, 2)
		g, err := capture.Run(t.Context(), r.s, r.graphPool(), func(*capture.Scope) error {
			r.Fill(r.s, view, 5) // it has no memory yet
			return nil
		})
		r.Must(err)
		for range 3 {
			r.Must(errors.Join(r.e.Back(r.s, 8*unit, 2*unit), g.Launch(r.s)))
			r.Check(r.s, view, 5)
			r.Must(r.e.GiveBack(8*unit, 2*unit))
			r.Sync(r.s)
			r.trim()
		}
		r.Must(errors.Join(r.e.Back(r.s, 8*unit, 2*unit), r.e.Free()))
		r.trim()
		testalloc.Equal(t, "held for the graph", r.Stats().Held, 2*unit)
		r.Must(errors.Join(g.Launch(r.s), g.Close()))
		r.Sync(r.s)
		r.trim()
		testalloc.Equal(t, "reserved at the end", r.Stats().Reserved, 0)
	})
}

func TestLentWorkCanBackAndUseABuffer(t *testing.T) {
	r := simRig(t, alloc.Config{})
	other, pool := r.Lease(), r.graphPool()
	resume := r.Hold(other)
	r.Must(pool.Lend(other, func(*capture.Lent) error {
		r.Must(r.e.Grow(other, unit))
		r.Fill(other, r.view(r.e, 0, 1), 1)
		return r.e.GiveBack(0, unit)
	}))
	r.wantMemory("while the work waits", 0, 1)
	resume()
	r.trim()
	r.wantMemory("after it", 0, 0)
}

func TestTheSimulatorCatchesATouchOfABareRange(t *testing.T) {
	r := simRig(t, alloc.Config{})
	r.Must(errors.Join(r.e.Grow(r.s, 3*unit), r.e.GiveBack(unit, unit)))
	for name, view := range map[string]alloc.Buffer{"given back": r.view(r.e, 1, 1), "never backed": r.view(r.e, 9, 1), "partly backed": r.view(r.e, 2, 2)} {
		r.Fill(r.s, view, 1)
		if err := r.Device.Sim.Err(); err == nil || !strings.Contains(err.Error(), "mapped") {
			t.Errorf("a write to a range that is %s: the simulator says %v", name, err)
		}
		r.Device.Sim.ClearErr()
	}
}

func TestMemoryMovesBetweenElasticAndOrdinaryBuffers(t *testing.T) {
	const limit = 64 * mib
	r := newRig(t, testdevice.Sim(t, sim.Config{Lazy: true}), alloc.Config{Limit: limit})
	other := r.Lease()
	second := r.elastic(other.AllocElastic(gib))
	for range 3 { // no work runs until someone has to wait for it
		r.Must(r.e.Grow(r.s, limit))
		r.Fill(r.s, r.view(r.e, 0, limit/unit), 1)
		testalloc.WantError(t, "allocating beside a full buffer", errorOf(other.Alloc(1)), alloc.ErrOutOfMemory)
		r.Must(r.e.GiveBack(0, limit))
		r.Churn(other, limit)
		r.Must(second.Grow(other, limit))
		r.Fill(other, r.view(second, 0, limit/unit), 2)
		r.Must(second.GiveBack(0, limit))
	}
	r.Must(errors.Join(second.Grow(other, limit), second.Free(), r.e.Grow(r.s, limit)))
	testalloc.Equal(t, "peak", r.Stats().PeakReserved, limit)
}

func errorOf[T any](_ T, err error) error { return err }

func TestTheHookMayGiveMemoryBack(t *testing.T) {
	var r rig
	r = simRig(t, alloc.Config{Limit: 8 * unit, OnOutOfMemory: func(int64) { r.Must(r.e.GiveBack(r.e.Backed()-unit, unit)) }})
	r.Must(r.e.Grow(r.s, 8*unit))
	r.Churn(r.s, 3*unit)
	testalloc.Equal(t, "backed", r.e.Backed(), 5*unit)
}

func TestAFailedBackChangesNothing(t *testing.T) {
	r := simRig(t, alloc.Config{Limit: 16 * unit})
	pool, err := r.NewPool("kv", alloc.PoolLimit(4*unit))
	r.Must(err)
	limited := r.elastic(pool.AllocElastic(r.s, gib))
	r.Must(errors.Join(r.e.Back(r.s, 2*unit, 2*unit), limited.Grow(r.s, 4*unit)))
	defer r.Hold(r.s)() // a hopeless request must not wait
	r.Must(r.e.GiveBack(2*unit, unit))
	testalloc.WantError(t, "growing past the limit", r.e.Grow(r.s, 14*unit), alloc.ErrOutOfMemory)
	testalloc.WantError(t, "growing past the pool's limit", limited.Grow(r.s, 5*unit), alloc.ErrOutOfMemory)
	for _, method := range []string{"MemCreate", "MemMap", "MemSetAccess"} {
		r.Device.Sim.Fail(sim.Failure{Method: method})
		testalloc.WantError(t, "a failure of "+method, r.e.Grow(r.s, 8*unit), cuda.ErrUnknown)
	}
	r.wantMemory("after the failures", 5, 1)
	testalloc.Equal(t, "reserved", r.Stats().Reserved, 6*unit)
}

func TestSleepKeepsOnlyWhatIsBacked(t *testing.T) {
	testdevice.Each(t, func(t *testing.T, d *testdevice.Device) {
		r := newRig(t, d, alloc.Config{})
		pool, err := r.NewPool("kv", alloc.Sleepable())
		r.Must(err)
		e := r.elastic(pool.AllocElastic(r.s, 64*gib))
		r.Must(errors.Join(e.Grow(r.s, 3*unit), e.Back(r.s, 100*unit, unit)))
		for _, at := range []int64{0, 1, 2, 100} {
			r.Fill(r.s, r.view(e, at, 1), uint32(at))
		}
		r.Must(pool.Sleep(t.Context(), alloc.KeepContents))
		testalloc.Equal(t, "reserved and saved", [2]int64{r.Stats().Reserved, r.Stats().Saved}, [2]int64{0, 4 * unit})
		testalloc.WantError(t, "backing in sleep", e.Grow(r.s, 4*unit), alloc.ErrAsleep)
		testalloc.WantError(t, "a new buffer in sleep", errorOf(pool.AllocElastic(r.s, unit)), alloc.ErrAsleep)
		r.Must(e.GiveBack(unit, unit))
		r.CheckBooks()
		r.Must(pool.Wake())
		testalloc.Equal(t, "reserved after the wake", r.Stats().Reserved, 3*unit)
		for _, at := range []int64{0, 2, 100} {
			r.Check(r.s, r.view(e, at, 1), uint32(at))
		}
		r.Sync(r.s)
	})
}

func TestSnapshotsAndHistoryShowMemoryNotAddresses(t *testing.T) {
	r := simRig(t, alloc.Config{History: 64})
	r.Must(errors.Join(r.e.Buffer().SetLabel("kv"), r.e.Grow(r.s, 2*unit), r.e.Back(r.s, 8*unit, unit)))
	defer r.Hold(r.s)()
	r.Must(r.e.GiveBack(unit, unit))
	snap, base := r.Snapshot(), uint64(r.On(r.s, r.e.Buffer()))
	r.Must(snap.Validate())
	type shown struct {
		unit  uint64
		state snapshot.State
	}
	var got []shown
	for _, seg := range snap.Segments {
		for _, b := range seg.Blocks {
			if seg.Kind == snapshot.Elastic && seg.PageBase == base && b.Size == unit && snap.Site(b.Site).Label == "kv" {
				got = append(got, shown{(b.Addr - base) / unit, b.State})
			}
		}
	}
	if want := []shown{{0, snapshot.Live}, {1, snapshot.Pending}, {8, snapshot.Live}}; !slices.Equal(got, want) {
		t.Errorf("the blocks are %v, want %v", got, want)
	}
	testalloc.Equal(t, "peak of live bytes", r.Stats().PeakLive, 3*unit)
	r.Must(r.e.Free())
	bytes := map[snapshot.Action]int64{}
	for _, event := range r.Snapshot().History {
		bytes[event.Action] += event.Size
	}
	testalloc.Equal(t, "bytes allocated and freed", [2]int64{bytes[snapshot.Alloc], bytes[snapshot.Free]}, [2]int64{3 * unit, 3 * unit})
}

func TestPoisonFillsOnlyWhatIsNew(t *testing.T) {
	r := simRig(t, alloc.Config{Poison: true})
	r.Must(r.e.Grow(r.s, unit))
	r.Fill(r.s, r.view(r.e, 0, 1), 3)
	r.Must(r.e.Grow(r.s, 2*unit))
	r.Check(r.s, r.view(r.e, 0, 1), 3)
	r.Must(r.s.Do(func(raw cuda.Stream) error {
		got, err := r.Device.Read(raw, r.On(r.s, r.view(r.e, 1, 1)), 4)
		testalloc.Equal(t, "new bytes", string(got), "\xff\xff\xff\xff")
		return err
	}))
}

func TestAScopeFreesAnElasticBuffer(t *testing.T) {
	r := simRig(t, alloc.Config{})
	r.Must(r.s.Scope(func(*alloc.Scope) error { return r.elastic(r.s.AllocElastic(gib)).Grow(r.s, unit) }))
	r.wantMemory("after the scope", 0, 0)
}

func TestCloseReportsAndReleasesABufferThatIsLeft(t *testing.T) {
	r := simRig(t, alloc.Config{})
	r.Must(r.e.Grow(r.s, 2*unit))
	if leak, ok := errors.AsType[*alloc.LeakError](r.Close()); !ok || !strings.Contains(leak.Error(), "4MiB") {
		t.Errorf("Close reports %v", leak)
	}
	testalloc.WantError(t, "growing after Close", r.e.Grow(r.s, 4*unit), alloc.ErrClosed)
	testalloc.WantError(t, "giving back after Close", r.e.GiveBack(0, unit), alloc.ErrClosed)
}

func TestMisuse(t *testing.T) {
	r, stranger := simRig(t, alloc.Config{}), simRig(t, alloc.Config{})
	plain, err := r.NewPool("plain", alloc.PlainSegments())
	r.Must(err)
	readOnly, err := r.NewPool("weights", alloc.ReadOnly())
	r.Must(err)
	managed, err := r.NewPool("managed", alloc.Managed())
	r.Must(err)
	freed, released, ordinary := r.elastic(r.s.AllocElastic(1)), r.Lease(), r.Alloc(r.s, 1)
	defer r.Free(ordinary)
	r.Must(errors.Join(freed.Free(), released.Release()))
	r.trim()
	var inCapture [2]error
	r.Must(errorOf(capture.Run(t.Context(), r.s, r.graphPool(), func(*capture.Scope) error {
		inCapture = [2]error{r.e.Grow(r.s, unit), errorOf(r.s.AllocElastic(unit))}
		return nil
	})))
	for want, errs := range map[error][]error{
		alloc.ErrInvalid: {
			errorOf(r.s.AllocElastic(0)), errorOf(r.s.AllocElastic(-1)), errorOf(r.s.AllocElastic(1 << 62)), errorOf((*alloc.Pool)(nil).AllocElastic(r.s, 1)),
			alloc.Elastic{}.Grow(r.s, 0), alloc.Elastic{}.GiveBack(0, 0),
			errorOf(ordinary.Elastic()), errorOf(alloc.Buffer{}.Elastic()),
		},
		alloc.ErrBounds:         {r.e.Back(r.s, gib, unit), r.e.Back(r.s, -unit, unit), r.e.Grow(r.s, gib+1), r.e.Grow(r.s, -1), r.e.GiveBack(unit, 1<<63-unit)},
		alloc.ErrFreed:          {freed.Grow(r.s, 1), freed.GiveBack(0, unit), freed.Free()},
		alloc.ErrReleased:       {r.e.Grow(released, 1), r.e.Grow(alloc.Stream{}, 1), errorOf(alloc.Stream{}.AllocElastic(1))},
		alloc.ErrOtherAllocator: {r.e.Grow(stranger.s, 1), errorOf(plain.AllocElastic(stranger.s, 1))},
		alloc.ErrUnsupported: {
			errorOf(plain.AllocElastic(r.s, 1)), errorOf(readOnly.AllocElastic(r.s, 1)), errorOf(managed.AllocElastic(r.s, 1)),
			errorOf(r.e.Buffer().ExportPages()), errorOf(r.e.Buffer().Export()),
		},
		alloc.ErrCapturing: inCapture[:],
	} {
		for i, err := range errs {
			if !errors.Is(err, want) {
				t.Errorf("call %d: got error %v, want %v", i, err, want)
			}
		}
	}
	testalloc.Equal(t, "backed", r.e.Backed(), 0)
}

func TestAPeerReachesPagesFromBeforeAndAfter(t *testing.T) {
	r := newRig(t, testdevice.Sim(t, sim.Config{Devices: 2}), alloc.Config{})
	r.Must(errors.Join(r.e.Grow(r.s, unit), r.AddPeer(1), r.e.Grow(r.s, 2*unit)))
	p, peer := r.On(r.s, r.e.Buffer()), testalloc.Open(t, r.Device, alloc.Config{Device: 1})
	s := peer.Lease()
	r.Must(s.Do(func(raw cuda.Stream) error { return r.Device.Fill(raw, p, 2*unit, 1) })) // the simulator checks its access
	peer.Sync(s)
	r.Check(r.s, r.view(r.e, 0, 2), 1)
}

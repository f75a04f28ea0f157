//go:build linux

package service

import (
	"errors"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

func (r *rig) wantLive(pool ID, want ...cuda.DevicePtr) {
	r.t.Helper()
	if got := must(r.PoolBuffers(pool)); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		r.t.Errorf("the pool has %x, want %x", got, want)
	}
}

// follow makes a stream wait for another's work so far.
func (r *rig) follow(on, first Stream) {
	r.in(on.Device, func() error {
		event := must(r.sim.EventCreate(cuda.EventDisableTiming))
		return errors.Join(r.sim.EventRecord(event, first.raw()), r.sim.StreamWaitEvent(on.raw(), event), r.sim.EventDestroy(event))
	})
}

func TestWhatTheCoreFreesLeavesTheCounts(t *testing.T) {
	r := newRig(t)
	s, scratch, failure := r.stream(0, Announced), must(r.OpenPool(0, "scratch", ScratchPool)), errors.New("failed")
	var lasting cuda.DevicePtr
	work := func(result error) func() error {
		return func() error {
			r.written(s, 100, 0)
			lasting = r.written(s, 2*mib+1, scratch)
			return result
		}
	}
	if _, err := r.Record(s, scratch, work(failure)); !errors.Is(err, failure) {
		t.Fatal(err)
	}
	r.ok(r.LendPool(s, scratch, work(nil)))
	r.wantLive(scratch, lasting)
	got := r.stats()
	if got.All.Buffers != (Counter{Current: 1, Peak: 2, Added: 4, Removed: 3}) || got.Small.Bytes.Current != 0 ||
		got.Large.Requested.Current != 2*mib+1 || must(r.PoolUsage(scratch)).Live != 2*mib+512 {
		t.Errorf("%+v", got)
	}
}

func TestAForkAllocatesFromItsOwnCapturesPool(t *testing.T) {
	r := newRig(t)
	first, second, fork := r.stream(0, Announced), r.stream(0, Announced), r.stream(0, 0)
	outer, inner := must(r.OpenPool(0, "outer", GraphPool)), must(r.OpenPool(0, "inner", GraphPool))
	var own, forked cuda.DevicePtr
	r.capture(first, outer, func() {
		own = r.written(first, mib, 0)
		r.capture(second, inner, func() {
			r.follow(fork, second)
			forked = r.written(fork, mib, 0)
			r.follow(second, fork)
		})
	})
	r.wantLive(outer, own)
	r.wantLive(inner, forked)
}

func TestAFailedRestoreLosesNothing(t *testing.T) {
	for name, spoil := range map[string]func(r *rig, s Stream, inTheWay cuda.DevicePtr) (mend func()){
		"the driver fails": func(r *rig, _ Stream, inTheWay cuda.DevicePtr) func() {
			reader := r.stream(0, Announced)
			r.ok(r.Use(inTheWay, reader))
			r.sim.Fail(sim.Failure{Method: "EventRecord", Nth: 1})
			return r.sim.Heal
		},
		"another pool's graph reads what is in the way": func(r *rig, s Stream, inTheWay cuda.DevicePtr) func() {
			id, _ := r.capture(s, must(r.OpenPool(0, "other", GraphPool)), func() { r.kernel(s, sim.Read(inTheWay, mib)) })
			return func() { r.GraphFinished(id) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			s, pool := r.stream(0, Announced), must(r.OpenPool(0, "graphs", GraphPool))
			stays, gone := r.written(s, mib, pool), r.written(s, 4*mib, pool)
			saved := must(r.SaveCheckpoint(pool))
			r.ok(r.Free(gone, 0))
			inTheWay := r.written(s, 3*mib, pool)
			mend := spoil(r, s, inTheWay)
			if r.RestoreCheckpoint(saved) == nil {
				t.Fatal("it did not fail")
			}
			r.wantLive(pool, stays, inTheWay)
			mend()
			r.ok(r.RestoreCheckpoint(saved))
			r.wantLive(pool, stays, gone)
			if size, _, err := r.Lookup(gone); size != 4*mib {
				t.Errorf("the restored buffer has %d bytes: %v", size, err)
			}
		})
	}
}

func TestAClosedGraphPoolsMemoryComesBack(t *testing.T) {
	r := newRig(t)
	s := r.stream(0, Announced)
	for range 12 { // the device has room for two
		pool := must(r.OpenPool(0, "graphs", GraphPool))
		id, exec := r.capture(s, pool, func() { r.ok(r.Free(r.written(s, 400*mib, 0), 0)) })
		r.launch(exec, s)
		r.sync(s)
		r.GraphFinished(id)
		r.ok(r.ClosePool(pool))
	}
	if failures := r.stats().Failures; failures != 0 {
		t.Errorf("%d failures", failures)
	}
}

func TestIDsOutlastAService(t *testing.T) {
	first, second := newRig(t), newRig(t)
	old := must(first.OpenPool(0, "pool", EagerPool))
	must(second.OpenPool(0, "pool", EagerPool))
	if err := second.ClosePool(old); !errors.Is(err, alloc.ErrClosed) {
		t.Errorf("closing another service's pool: %v", err)
	}
}

func TestGoAndCShareMemoryButNotBuffers(t *testing.T) {
	r := &rig{t: t, sim: sim.New(sim.Config{Memory: 1 << 30, Lazy: true})}
	a := must(alloc.Open(alloc.Config{Driver: r.sim}))
	r.Service = must(Over([]*alloc.Allocator{a}))
	gone := r.stream(0, Fleeting)
	r.ok(r.Free(r.written(gone, 800*mib, 0), 0))
	r.destroy(gone)

	s := must(a.Stream(t.Context()))
	b := must(s.Alloc(800 * mib))
	if err := r.Free(must(b.On(s)), 0); !errors.Is(err, alloc.ErrUnknownAddress) {
		t.Errorf("C freed a buffer of Go's: %v", err)
	}
	must(r.Close())
	r.ok(errors.Join(b.Free(), s.Release(), a.Close(), r.sim.Err(), r.sim.Leaks()))
}

// The device reports any call on a destroyed stream.
func TestAFleetingStreamIsLeftWithItsOwnCapture(t *testing.T) {
	r := newRig(t)
	long, other := r.stream(0, Announced), r.stream(0, Announced)
	short, fork := r.stream(0, Fleeting), r.stream(0, Fleeting)
	r.capture(long, must(r.OpenPool(0, "long", GraphPool)), func() {
		r.capture(short, must(r.OpenPool(0, "short", GraphPool)), func() {
			r.follow(fork, short)
			r.written(fork, mib, 0)
			r.follow(short, fork)
		})
		r.destroy(short)
		r.destroy(fork)
		r.ok(r.Free(r.written(other, mib, 0), 0))
	})
	r.ok(r.sim.Err())
}

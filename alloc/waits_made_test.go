package alloc_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
)

const layer = 96 * MiB

func (f fixture) follow(later, earlier alloc.Stream) {
	f.tb.Helper()
	f.Must(later.Wait(f.record(earlier)))
}

// The host is far ahead of the device, and each layer is used on a second stream.
func TestWaitsAlreadyMadeLetMemoryBeReused(t *testing.T) {
	type streams struct{ s, comm, third alloc.Stream }
	for name, c := range map[string]struct {
		adopted, grows bool
		join           func(f fixture, st streams, b alloc.Buffer)
	}{
		"a leased stream with no work since": {join: func(f fixture, st streams, _ alloc.Buffer) { f.follow(st.s, st.comm) }},
		"through a third stream": {join: func(f fixture, st streams, _ alloc.Buffer) {
			f.follow(st.third, st.comm)
			f.follow(st.s, st.third)
		}},
		"Done, on a stream that has newer work": {adopted: true, join: func(f fixture, st streams, b alloc.Buffer) {
			f.Must(b.Done(st.comm))
			f.follow(st.s, st.comm)
			f.churn(st.comm, 256)
		}},
		"Done after the event, with no work between": {join: func(f fixture, st streams, b alloc.Buffer) {
			f.follow(st.s, st.comm)
			f.Must(b.Done(st.comm))
			f.churn(st.comm, 256)
		}},
		"work behind our back": {join: func(f fixture, st streams, b alloc.Buffer) {
			raw, p := f.Raw(st.comm), f.On(st.comm, b)
			f.follow(st.s, st.comm)
			f.Must(f.sim.Enqueue(raw, sim.Read(p, layer)))
		}},
		"an adopted stream, whose work we do not see": {adopted: true, grows: true, join: func(f fixture, st streams, _ alloc.Buffer) { f.follow(st.s, st.comm) }},
		"a use after the event": {grows: true, join: func(f fixture, st streams, b alloc.Buffer) {
			f.follow(st.s, st.comm)
			f.Check(st.comm, b, 1)
		}},
		"On again after Done": {grows: true, join: func(f fixture, st streams, b alloc.Buffer) {
			f.Must(b.Done(st.comm))
			f.follow(st.s, st.comm)
			f.Check(st.comm, b, 1)
		}},
		"Done with no wait": {grows: true, join: func(f fixture, st streams, b alloc.Buffer) { f.Must(b.Done(st.comm)) }},
	} {
		t.Run(name, func(t *testing.T) {
			f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
			st := streams{f.Lease(), f.Lease(alloc.Collectives()), f.Lease()}
			if c.adopted {
				raw, destroy := f.foreignStream()
				defer destroy()
				st.comm = f.adopt(raw, alloc.Collectives())
				defer func() { f.Must(st.comm.Release()) }()
			}
			for range 4 {
				b := f.Alloc(st.s, layer)
				view, err := b.Slice(0, 4*KiB)
				f.Must(err)
				f.Fill(st.comm, view, 1)
				c.join(f, st, view)
				f.Free(b)
			}
			equal(t, "it grew by a layer each layer", f.Stats().PeakReserved >= 2*layer, c.grows)
		})
	}
}

func TestMemoryFollowsAWaitToAnotherStream(t *testing.T) {
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{})
	first, second := f.Lease(), f.Lease()
	f.churn(first, layer)
	f.follow(second, first)
	f.churn(second, layer)
	equal(t, "reserved", f.Stats().PeakReserved, layer)
}

func TestDoneRefusesWhatOnRefuses(t *testing.T) {
	f, other := openSim(t, sim.Config{}, alloc.Config{}), openSim(t, sim.Config{}, alloc.Config{})
	s := f.Lease()
	b := f.Alloc(s, MiB)
	wantError(t, "another allocator's stream", b.Done(other.Lease()), alloc.ErrOtherAllocator)
	wantError(t, "no stream", b.Done(alloc.Stream{}), alloc.ErrReleased)
	f.Free(b)
	wantError(t, "a freed buffer", b.Done(s), alloc.ErrFreed)
	f.Must(alloc.Buffer{}.Done(s))
}

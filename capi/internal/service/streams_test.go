//go:build linux

package service

import (
	"errors"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

func TestFleetingStreamReusesItsMemory(t *testing.T) {
	r := newRig(t)
	on := r.stream(0, Fleeting)
	for range 100 {
		r.ok(r.Free(r.written(on, 32*mib, 0), 0))
	}
	if got := r.stats(); got.Reserved > 48*mib || got.Pending != 0 {
		t.Errorf("%d bytes are reserved, and %d pending", got.Reserved, got.Pending)
	}
}

func TestDestroyedFleetingStreamIsNeverTouched(t *testing.T) {
	r := newRig(t)
	r.ok(r.SetLimit(0, 64*mib))
	on := r.stream(0, Fleeting)
	p := r.written(on, 64*mib, 0)
	r.destroy(on)
	r.ok(r.Free(p, 0))
	r.ok(r.Free(r.written(Stream{}, 64*mib, 0), 0))
	r.ok(r.Trim(0, nil, 0))
	if got := r.stats(); got.Retries != 0 || got.Failures != 0 || got.Reserved != 0 {
		t.Errorf("%+v", got)
	}
}

func TestUnannouncedCaptureIsRefused(t *testing.T) {
	r := newRig(t)
	for _, flags := range []StreamFlags{0, Fleeting} {
		on := r.stream(0, flags)
		r.written(on, 1, 0)
		r.in(0, func() error { return r.sim.StreamBeginCapture(on.Handle, cuda.CaptureRelaxed) })
		if _, err := r.Alloc(on, 1, 0, 0); !errors.Is(err, alloc.ErrForeignCapture) {
			t.Errorf("flags %d: %v", flags, err)
		}
		r.in(0, func() error { return r.sim.GraphDestroy(must(r.sim.StreamEndCapture(on.Handle))) })
	}
}

// Streams of every kind come and go under a tight limit, which makes memory move
// between them while their work is unfinished.
func TestRandomStreams(t *testing.T) {
	type held struct {
		p    cuda.DevicePtr
		size int64
		on   Stream
		gone bool // on has been destroyed, so the write can no longer be waited for
	}
	for seed := range uint64(30) {
		t.Run("", func(t *testing.T) {
			r, random := newRig(t), rand.New(rand.NewPCG(seed, 0))
			r.ok(r.SetLimit(0, 96*mib))
			fresh := func() Stream { return r.stream(0, []StreamFlags{0, Announced, Fleeting}[random.IntN(3)]) }
			streams := []Stream{{}, fresh(), fresh(), fresh()}
			var live [5]held
			for range 300 {
				i, b := random.IntN(len(streams)), &live[random.IntN(len(live))]
				switch on, action := streams[i], random.IntN(20); {
				case action < 12:
					r.ok(r.Free(b.p, 0))
					*b = held{size: 1 + random.Int64N(8*mib), on: on}
					b.p = r.written(on, b.size, 0)
				case action < 17 && b.p != 0:
					r.ok(r.Use(b.p, on))
					if !b.gone {
						r.sync(b.on)
						r.kernel(on, sim.Read(b.p, b.size))
					}
				case action < 19 && i > 0:
					if on.Flags != Fleeting {
						r.ok(r.RetireStream(on))
					}
					r.destroy(on)
					for j := range live {
						live[j].gone = live[j].gone || live[j].on == on
					}
					streams[i] = fresh()
				case action == 19:
					r.ok(r.Trim(0, nil, 0))
				}
			}
		})
	}
}

func TestUseOnAnotherDevice(t *testing.T) {
	for _, retireFirst := range []bool{false, true} {
		r := newRig(t)
		far := r.stream(1, 0)
		p := r.written(Stream{}, 32*mib, 0)
		r.sync(Stream{})
		r.ok(r.AddPeer(0, 1))
		r.ok(r.SetLimit(0, 32*mib))
		r.ok(r.Use(p, far))
		r.kernel(far, sim.Read(p, 32*mib))
		if retireFirst {
			r.ok(r.RetireStream(far))
			r.destroy(far)
		}
		r.ok(r.Free(p, 0))
		r.written(Stream{}, 32*mib, 0)
		if retries := r.stats().Retries; retries != 0 {
			t.Errorf("the whole device was waited for %d times", retries)
		}
	}
}

func TestConcurrentCallers(t *testing.T) {
	r := newRig(t)
	r.ok(r.SetHistory(200))
	pool := must(r.OpenPool(0, "pool", EagerPool))
	var group sync.WaitGroup
	for _, flags := range []StreamFlags{0, Announced, Fleeting, Fleeting} {
		on := r.stream(0, flags)
		group.Go(func() {
			for i := range int64(200) {
				p := must(r.Alloc(on, uint64(1+i*50_000), pool*ID(i%2), Tag(i)))
				err := errors.Join(r.devices[0].Do(func() error { return r.sim.Enqueue(on.Handle, sim.Write(p, 1+i*50_000)) }), r.Use(p, Stream{}), r.Free(p, 0))
				if i%50 == 0 {
					must(r.View(0, nil))
					err = errors.Join(err, r.Trim(0, nil, 0))
				}
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	group.Wait()
	r.ok(r.Trim(0, nil, 0))
	if got := r.stats(); got.All.Buffers.Removed != 800 || got.Reserved != 0 {
		t.Errorf("%+v", got)
	}
}

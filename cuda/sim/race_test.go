package sim_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

const page = 2 << 20

// world is a simulator with two streams, an event and a page mapped twice.
type world struct {
	*sim.Driver
	s, t     cuda.Stream
	e        cuda.Event
	h        cuda.MemHandle
	p, alias cuda.DevicePtr
}

func newWorld(tb testing.TB, config sim.Config) *world {
	w := &world{Driver: sim.New(config)}
	thread := must(cuda.Enter(w, must(w.DevicePrimaryCtxRetain(0))))
	tb.Cleanup(func() {
		w.Heal()
		check(thread.Leave())
	})
	w.s, w.t, w.e, w.h = w.stream(), w.stream(), must(w.EventCreate(0)), must(w.MemCreate(page, 0))
	w.p = must(w.MemAddressReserve(3*page, 0))
	w.alias = w.p.Add(page)
	w.mapAt(w.p, w.h)
	w.mapAt(w.alias, w.h)
	return w
}

func (w *world) stream() cuda.Stream {
	return must(w.StreamCreateWithPriority(cuda.StreamNonBlocking, 0))
}
func (w *world) read(s cuda.Stream, p cuda.DevicePtr)  { check(w.Enqueue(s, sim.Read(p, 64))) }
func (w *world) write(s cuda.Stream, p cuda.DevicePtr) { check(w.Enqueue(s, sim.Write(p, 64))) }
func (w *world) follow(s, leader cuda.Stream) {
	check(w.EventRecord(w.e, leader), w.StreamWaitEvent(s, w.e))
}

func (w *world) mapAt(p cuda.DevicePtr, h cuda.MemHandle) {
	check(w.MemMap(p, page, h), w.MemSetAccess(p, page, []cuda.Device{0}))
}

func (w *world) pinned() cuda.DevicePtr { return cuda.DevicePtr(uintptr(must(w.MemHostAlloc(4096)))) }

func (w *world) registered() (unsafe.Pointer, cuda.DevicePtr) {
	p := unsafe.Pointer(new([4096]byte))
	check(w.MemHostRegister(p, 4096))
	return p, cuda.DevicePtr(uintptr(p))
}

func (w *world) graph(body func()) cuda.GraphExec {
	check(w.StreamBeginCapture(w.s, cuda.CaptureRelaxed))
	body()
	return must(w.GraphInstantiate(must(w.StreamEndCapture(w.s))))
}

func (w *world) batch(order cuda.SourceOrder, src cuda.DevicePtr, dsts ...cuda.DevicePtr) {
	var srcs []cuda.DevicePtr
	var sizes []int64
	for range dsts {
		srcs, sizes = append(srcs, src), append(sizes, 64)
	}
	check(w.MemcpyBatchAsync(dsts, srcs, sizes, []cuda.CopyAttributes{{SourceOrder: order}}, []int64{0}, w.s))
}

// secondDevice makes device 1 current and returns a stream on it.
func (w *world) secondDevice() cuda.Stream {
	check(w.CtxSetCurrent(must(w.DevicePrimaryCtxRetain(1))))
	return w.stream()
}

// Each script is a mistake unless careful is set.
var mistakes = []struct {
	name   string
	kind   error
	script func(w *world, careful bool)
}{
	{"two addresses of one page", sim.ErrRace, func(w *world, careful bool) {
		w.write(w.s, w.p)
		if careful {
			w.follow(w.t, w.s)
		}
		w.read(w.t, w.alias)
	}},
	{"a launch-completion event", sim.ErrRace, func(w *world, careful bool) {
		check(w.SetNextLaunch(w.s, sim.LaunchAttributes{LaunchCompletion: w.e}))
		w.write(w.s, w.p)
		if careful {
			check(w.SetNextLaunch(w.s, sim.LaunchAttributes{LaunchCompletion: w.e}))
			w.read(w.s, w.p)
		}
		check(w.StreamWaitEvent(w.t, w.e))
		w.read(w.t, w.p)
	}},
	{"a full edge after a programmatic one", sim.ErrRace, func(w *world, careful bool) {
		check(w.GraphLaunch(w.graph(func() {
			check(w.SetNextLaunch(w.s, sim.LaunchAttributes{Programmatic: w.e}))
			w.write(w.s, w.p)
			check(w.StreamWaitEvent(w.t, w.e), w.Enqueue(w.t))
			if careful {
				w.follow(w.t, w.s)
			}
			w.read(w.t, w.p)
			w.follow(w.s, w.t)
		}), w.s))
	}},
	{"a kernel that overlaps the one before", sim.ErrRace, func(w *world, careful bool) {
		check(w.GraphLaunch(w.graph(func() {
			w.write(w.s, w.p)
			check(w.SetNextLaunch(w.s, sim.LaunchAttributes{Overlap: true}))
			if careful {
				check(w.Enqueue(w.s))
			}
			w.read(w.s, w.p)
		}), w.s))
	}},
	{"a fork beside a child graph", sim.ErrRace, func(w *world, careful bool) {
		check(w.StreamBeginCapture(w.s, cuda.CaptureRelaxed))
		w.write(w.s, w.p)
		child := must(w.StreamEndCapture(w.s))
		check(w.GraphLaunch(w.graph(func() {
			w.follow(w.t, w.s)
			check(w.CaptureGraph(w.s, child), w.GraphDestroy(child))
			if careful {
				w.follow(w.t, w.s)
			}
			w.read(w.t, w.p)
			w.follow(w.s, w.t)
		}), w.s))
	}},
	{"a wait for a value that is not there", sim.ErrRace, func(w *world, careful bool) {
		check(w.StreamWriteValue32(w.s, w.p, 7), w.StreamWaitValue32(w.s, w.p, choose[uint32](careful, 7, 8)))
	}},
	{"one byte of overlap", sim.ErrRace, func(w *world, careful bool) {
		w.write(w.s, w.p)
		w.write(w.t, w.p.Add(choose[int64](careful, 64, 63)))
	}},
	{"the host looks too late", sim.ErrRace, func(w *world, careful bool) {
		w.write(w.s, w.p)
		if careful {
			check(w.StreamSynchronize(w.s))
		}
		resume := w.Hold(w.t)
		w.write(w.t, w.p)
		check(w.StreamSynchronize(w.s))
		resume()
	}},
	{"finished but never queried", sim.ErrRace, func(w *world, careful bool) {
		w.write(w.s, w.p)
		check(w.EventRecord(w.e, w.s))
		w.Finish()
		if careful {
			must(w.EventQuery(w.e))
		}
		w.write(w.t, w.p)
	}},
	{"a stream handle is reused", sim.ErrRace, func(w *world, careful bool) {
		w.write(w.s, w.p)
		check(w.StreamDestroy(w.s))
		if careful {
			check(w.CtxSynchronize())
		}
		w.write(w.stream(), w.p)
	}},
	{"the legacy stream", sim.ErrRace, func(w *world, careful bool) {
		s := must(w.StreamCreateWithPriority(choose(careful, 0, cuda.StreamNonBlocking), 0))
		w.write(s, w.p)
		w.write(0, w.p)
		w.write(choose(careful, cuda.StreamPerThread, s), w.p)
	}},
	{"branches of a graph", sim.ErrRace, func(w *world, careful bool) {
		x := w.graph(func() {
			w.follow(w.t, w.s)
			w.write(w.s, w.p)
			if careful {
				w.follow(w.t, w.s)
			}
			w.read(w.t, w.p)
			w.follow(w.s, w.t)
		})
		check(w.GraphLaunch(x, w.t), w.GraphLaunch(x, w.s))
		w.write(w.s, w.p)
	}},
	{"two graphs", sim.ErrRace, func(w *world, careful bool) {
		body := func() { w.write(w.s, w.p) }
		check(w.GraphLaunch(w.graph(body), w.s), w.GraphLaunch(w.graph(body), choose(careful, w.s, w.t)))
	}},
	{"copies of a batch", sim.ErrRace, func(w *world, careful bool) {
		w.batch(cuda.SourceInStreamOrder, w.p.Add(1024), w.p, w.p.Add(choose[int64](careful, 64, 32)))
	}},
	{"a batch reads early", sim.ErrRace, func(w *world, careful bool) {
		w.write(w.s, w.p)
		w.batch(choose(careful, cuda.SourceInStreamOrder, cuda.SourceAnyTime), w.p, w.p.Add(64))
	}},
	{"the host overwrites a source", sim.ErrRace, func(w *world, careful bool) {
		host := w.pinned()
		w.batch(choose(careful, cuda.SourceDuringCall, cuda.SourceInStreamOrder), host, w.p)
		w.Host(sim.Write(host, 8))
	}},
	{"the host reads a destination", sim.ErrRace, func(w *world, careful bool) {
		host := w.pinned()
		w.Host(sim.Write(host, 8))
		check(w.MemcpyAsync(host, w.p, 64, w.s))
		if careful {
			check(w.StreamSynchronize(w.s))
		}
		w.Host(sim.Read(host, 8))
	}},
	{"an unmap under work", sim.ErrInUse, func(w *world, careful bool) {
		w.read(w.s, w.p)
		check(w.MemUnmap(choose(careful, w.alias, w.p), page))
	}},
	{"a free under a peer's work", sim.ErrInUse, func(w *world, careful bool) {
		p, owner := must(w.MemAlloc(64)), must(w.CtxGetCurrent())
		peer := w.secondDevice()
		check(w.CtxEnablePeerAccess(owner))
		w.read(choose(careful, w.s, peer), p)
		check(w.MemFree(p))
	}},
	{"a page is swapped under a queued kernel", sim.ErrBadAccess, func(w *world, careful bool) {
		w.Register("read", []int{8}, func(k *sim.Kernel) { k.Read(k.Ptr(0), 8) })
		resume := w.Hold(w.s)
		check(w.Launch(w.s, "read", uint64(choose(careful, w.alias, w.p))), w.MemUnmap(w.p, page))
		w.mapAt(w.p, must(w.MemCreate(page, 0)))
		resume()
	}},
	{"past the last mapping", sim.ErrBadAccess, func(w *world, careful bool) {
		w.read(w.s, w.alias.Add(page-choose[int64](careful, 64, 63)))
	}},
	{"a graph outlives its memory", sim.ErrBadAccess, func(w *world, careful bool) {
		x := w.graph(func() { w.read(w.s, w.p) })
		check(w.MemUnmap(choose(careful, w.alias, w.p), page), w.GraphLaunch(x, w.s))
	}},
	{"a device without access", sim.ErrBadAccess, func(w *world, careful bool) {
		check(w.MemSetAccess(choose(careful, w.p, w.alias), page, []cuda.Device{1}))
		w.read(w.secondDevice(), w.p)
	}},
	{"a kernel on a peer's plain memory", sim.ErrBadAccess, func(w *world, careful bool) {
		p := must(w.MemAlloc(64))
		w.read(choose(careful, w.s, w.secondDevice()), p)
	}},
	{"a kernel on registered memory", sim.ErrBadAccess, func(w *world, careful bool) {
		_, host := w.registered()
		w.read(w.s, choose(careful, w.pinned(), host))
	}},
}

func choose[T any](first bool, a, b T) T {
	if first {
		return a
	}
	return b
}

func TestMistakesAreReported(t *testing.T) {
	for _, m := range mistakes {
		t.Run(m.name, func(t *testing.T) {
			for _, lazy := range []bool{false, true} {
				for _, careful := range []bool{false, true} {
					w := newWorld(t, sim.Config{Devices: 2, Lazy: lazy})
					m.script(w, careful)
					w.Finish()
					if want := choose(careful, nil, m.kind); !errors.Is(w.Err(), want) {
						t.Errorf("lazy %v, careful %v: got %v, want %v", lazy, careful, w.Err(), want)
					}
				}
			}
		})
	}
}

// TestRacesMatchAModel compares the detector with explicit sets of
// predecessors, on random programs run in random orders.
func TestRacesMatchAModel(t *testing.T) {
	const programs, streams = 1500, 3
	racy := 0
	for seed := range uint64(programs) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 0))
			w := newWorld(t, sim.Config{Lazy: seed%2 == 0})
			raw := [streams]cuda.Stream{w.s, w.t, w.stream()}
			type access struct {
				start, end int64
				write      bool
			}
			var done []access
			var before [streams]uint64 // bit i: access i precedes the stream's next work
			var inEvent, seen uint64
			want := false
			for range 40 {
				i := rng.IntN(streams)
				switch rng.IntN(9) {
				case 0, 1:
					check(w.EventRecord(w.e, raw[i]))
					inEvent = before[i]
				case 2, 3, 4:
					check(w.StreamWaitEvent(raw[i], w.e))
					before[i] |= inEvent
				case 5:
					if must(w.EventQuery(w.e)) {
						seen |= inEvent
					}
				case 6:
					w.Advance(raw[i], 2)
				default:
					start := rng.Int64N(24)
					a := access{start, start + 1 + rng.Int64N(8), rng.IntN(3) == 0}
					for j, b := range done {
						want = want || (before[i]|seen)>>j&1 == 0 && (a.write || b.write) && a.start < b.end && b.start < a.end
					}
					before[i] |= 1 << len(done)
					done = append(done, a)
					p := choose(rng.IntN(2) == 0, w.p, w.alias).Add(start)
					check(w.Enqueue(raw[i], choose(a.write, sim.Write, sim.Read)(p, a.end-start)))
				}
			}
			w.Finish()
			racy += choose(want, 1, 0)
			if got := w.Err(); (got != nil) != want {
				t.Errorf("the model finds a race: %v; the simulator: %v", want, got)
			}
		})
	}
	if racy < programs/10 || racy > programs*9/10 {
		t.Errorf("%d of %d programs race, which tests one side too little", racy, programs)
	}
}

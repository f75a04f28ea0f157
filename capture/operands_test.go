package capture_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
)

// eachKindOfCapture runs test with a function that captures a body on s, and returns how
// to launch it there.
func eachKindOfCapture(t *testing.T, settings []setting, test func(r *rig, s alloc.Stream, record func(body func()) (launch func()))) {
	t.Run("ours", func(t *testing.T) {
		each(t, settings, func(r *rig) {
			test(r, r.s, func(body func()) func() {
				g := r.capture(func(*capture.Scope) { body() })
				return func() { r.launch(r.s, g) }
			})
		})
	})
	eachForeign(t, settings, func(r *rig, s alloc.Stream) {
		test(r, s, func(body func()) func() {
			_, g := r.announced(s, r.pool, body)
			return func() { r.rawLaunch(s, g) }
		})
	})
}

// wantUnharmed checks that a launch writes to no buffer that side allocates now.
func (r *rig) wantUnharmed(s, side alloc.Stream, launch func()) {
	r.tb.Helper()
	var fresh []alloc.Buffer
	for range 4 {
		fresh = append(fresh, r.filled(side, MiB, 1))
	}
	r.Sync(side)
	launch()
	r.Sync(s)
	for _, b := range fresh {
		r.expect(side, b, 1)
	}
}

func TestBufferMadeAndFreedDuringTheCapture(t *testing.T) {
	// Each adds a node that writes to p.
	for name, node := range map[string]func(r *rig, raw cuda.Stream, p cuda.DevicePtr) error{
		"kernel": func(r *rig, raw cuda.Stream, p cuda.DevicePtr) error { return r.Device.Fill(raw, p, MiB, junk) },
		"memory operation": func(r *rig, raw cuda.Stream, p cuda.DevicePtr) error {
			return r.Driver().StreamWriteValue32(raw, p.Add(KiB), junk)
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachKindOfCapture(t, anywhere, func(r *rig, s alloc.Stream, record func(func()) func()) {
				side, raw := r.stream(), r.Raw(s)
				r.wantUnharmed(s, side, record(func() {
					read, unread := r.Alloc(side, MiB), r.Alloc(side, MiB)
					r.do(s, func(raw cuda.Stream) error { return node(r, raw, r.On(side, read)) })
					r.Free(read, r.Alloc(side, MiB))
					r.scratch(s, KiB, junk)
					r.Free(unread)

					// The allocator hears nothing from the capture between this one's birth and free.
					b := r.Alloc(side, MiB)
					r.do(side, func(cuda.Stream) error { return node(r, raw, r.On(side, b)) })
					r.Free(b)
				}))
				equal(r, "the bytes held", r.Stats().Held, 2*MiB)
			})
		})
	}
}

func TestBufferNamedOnlyByAStreamThatJoinedByRawCalls(t *testing.T) {
	for _, seen := range []bool{false, true} {
		eachKindOfCapture(t, anywhere, func(r *rig, s alloc.Stream, record func(func()) func()) {
			side, forked := r.stream(), r.adopted()
			fork := r.Raw(forked)
			follow := func(waiter, leader cuda.Stream) error {
				e, err := r.Driver().EventCreate(cuda.EventDisableTiming)
				return errors.Join(err, r.Driver().EventRecord(e, leader), r.Driver().StreamWaitEvent(waiter, e), r.Driver().EventDestroy(e))
			}
			r.wantUnharmed(s, side, record(func() {
				r.do(s, func(raw cuda.Stream) error { return follow(fork, raw) })
				if seen {
					r.scratch(forked, KiB, junk)
				}
				b := r.Alloc(side, MiB)
				r.do(side, func(cuda.Stream) error { return r.Device.Fill(fork, r.On(side, b), MiB, junk) })
				r.Free(b)
				r.scratch(s, KiB, junk)
				r.do(s, func(raw cuda.Stream) error { return follow(raw, fork) })
			}))
		})
	}
}

func TestAddressAtAFourByteOffset(t *testing.T) {
	eachKindOfCapture(t, onSim, func(r *rig, s alloc.Stream, record func(func()) func()) {
		r.Device.Sim.Register("packed", []int{4, 4, 4}, func(k *sim.Kernel) { k.Write(cuda.DevicePtr(k.Arg(1)|k.Arg(2)<<32), []byte{66}) })
		side := r.stream()
		b := r.Alloc(side, MiB)
		p := uint64(r.On(side, b))
		launch := record(func() {
			r.do(s, func(raw cuda.Stream) error { return r.Device.Sim.Launch(raw, "packed", 0, p&(1<<32-1), p>>32) })
		})
		r.Free(b)
		r.wantUnharmed(s, side, launch)
	})
}

func TestUnreadableNodesKeepWhatTheyMayUse(t *testing.T) {
	const future = cuda.NodeConditional + 1
	for kind, want := range map[cuda.NodeType]struct{ device, host bool }{
		cuda.NodeEmpty: {}, cuda.NodeHost: {host: true}, cuda.NodeConditional: {true, true}, future: {true, true},
	} {
		settings := onSim
		if kind == cuda.NodeEmpty || kind == cuda.NodeConditional {
			settings = simAndGPU
		}
		eachKindOfCapture(t, settings, func(r *rig, s alloc.Stream, record func(func()) func()) {
			side := r.stream()
			pin := func() alloc.Buffer {
				b, err := r.AllocPinned(MiB)
				r.Must(err)
				return testalloc.AsBuffer(b)
			}
			during, after := []alloc.Buffer{r.Alloc(side, MiB), pin()}, []alloc.Buffer{r.Alloc(side, MiB), pin()}
			addresses := map[cuda.DevicePtr]bool{r.On(side, during[1]): true, r.On(side, after[1]): true}
			record(func() {
				r.do(s, func(raw cuda.Stream) error { return r.Device.CaptureNode(raw, kind) })
				r.Free(during...)
				r.scratch(s, KiB, junk)
			})
			r.Free(after...)
			r.Sync(side)
			equal(r, "whether both device buffers are held", r.Stats().Held == 2*MiB, want.device)
			fresh := pin()
			equal(r, "whether both pinned buffers are held", !addresses[r.On(side, fresh)], want.host)
			r.Free(fresh)
		})
	}
}

func TestUnreadableNodeKeepsPinnedBuffersOfEverySize(t *testing.T) {
	each(t, onSim, func(r *rig) {
		side := r.stream()
		pinAll := func() (buffers []alloc.Buffer) {
			for _, size := range []int64{KiB, MiB, 64 * MiB} {
				b, err := r.AllocPinned(size)
				r.Must(err)
				buffers = append(buffers, testalloc.AsBuffer(b))
			}
			return buffers
		}
		before, addresses := pinAll(), map[cuda.DevicePtr]bool{}
		for _, b := range before {
			addresses[r.On(side, b)] = true
		}
		r.capture(func(*capture.Scope) {
			r.do(r.s, func(raw cuda.Stream) error { return r.Device.CaptureNode(raw, cuda.NodeHost) })
		})
		r.Free(before...)
		r.Sync(side)
		for _, b := range pinAll() {
			equal(r, "whether a held address was handed out", addresses[r.On(side, b)], false)
			r.Free(b)
		}
	})
}

func TestNeighboursRecycleDuringALongCapture(t *testing.T) {
	for name, meanwhile := range map[string]func(r *rig, s alloc.Stream, p cuda.DevicePtr){
		"stuck":      func(*rig, alloc.Stream, cuda.DevicePtr) {},
		"launching":  func(r *rig, s alloc.Stream, p cuda.DevicePtr) { r.addAt(s, p, p, KiB, 1) },
		"allocating": func(r *rig, s alloc.Stream, _ cuda.DevicePtr) { r.scratch(s, KiB, junk) },
	} {
		t.Run(name, func(t *testing.T) {
			eachKindOfCapture(t, simAndGPU, func(r *rig, s alloc.Stream, record func(func()) func()) {
				side, p := r.stream(), r.On(s, r.Alloc(s, KiB))
				record(func() {
					r.addAt(s, p, p, KiB, 1)
					for range 100 {
						b := r.filled(side, 64*MiB, 1)
						meanwhile(r, s, p)
						r.Free(b)
					}
				})
				if name == "stuck" && !strings.Contains(r.tb.Name(), "/ours/") { // nobody else may ask about other code's capture
					equal(r, "the bytes held once it has ended", r.Stats().Held, 0)
					return
				}
				within(r, "the most bytes reserved", r.Stats().PeakReserved, 64*MiB, 176*MiB)
			})
		})
	}
}

func TestNodesAreReadInLinearTime(t *testing.T) {
	each(t, onSim, func(r *rig) {
		const nodes = 1000
		side, p := r.stream(), r.On(r.s, r.Alloc(r.s, KiB))
		r.capture(func(*capture.Scope) {
			for range nodes {
				b := r.Alloc(side, KiB)
				r.addAt(r.s, p, p, KiB, 1)
				r.Free(b)
			}
		})
		within(r, "the readings of a node", r.Device.Sim.Calls("GraphKernelNodeGetParams"), nodes, 2*nodes)
		within(r, "the listings of all nodes", r.Device.Sim.Calls("GraphGetNodes"), 1, 2)
	})
}

func TestCallsInACaptureDoNotWaitForAMiss(t *testing.T) {
	each(t, onSim, func(r *rig) {
		hot, cold := r.stream(), r.stream()
		input, first, second := r.Alloc(hot, KiB), r.Alloc(cold, KiB), r.Alloc(cold, KiB)
		r.capture(func(*capture.Scope) {
			r.Alloc(r.s, KiB)
			r.Free(first) // the capture's next call would let go of it
			inDriver, resume := make(chan struct{}), make(chan struct{})
			stop := sync.OnceFunc(func() { close(inDriver); <-resume })
			r.Device.Sim.SetHook(func(call string) {
				if call == "MemCreate" {
					stop()
				}
			})
			together(
				func() { r.Alloc(cold, 256*MiB) },
				func() { <-inDriver; r.Free(second) }, // this one must wait, but hold nobody up
				func() {
					<-inDriver
					giveUp := time.AfterFunc(5*time.Second, func() { r.tb.Error("a hit or a free waits for the miss"); close(resume) })
					time.Sleep(10 * time.Millisecond)
					r.scratch(r.s, KiB, 1)
					r.scratch(hot, KiB, 1)
					r.On(r.s, input)
					r.Free(input)
					if giveUp.Stop() {
						close(resume)
					}
				})
		})
	})
}

// This is the recipe of docs/graphs.md.
func TestSwappingBuffersOfAKeptPool(t *testing.T) {
	const size = 32 * MiB
	for _, foreign := range []bool{false, true} {
		each(t, anywhere, func(r *rig) {
			adapters, load := r.eagerPool("adapters", alloc.Sleepable()), r.stream()
			table, out := r.On(r.s, r.Alloc(r.s, 8)), r.Alloc(r.s, size)
			body := func(c *capture.Scope) {
				r.Must(c.KeepPool(adapters))
				r.do(r.s, func(raw cuda.Stream) error { return r.Device.AddIndirect(raw, r.On(r.s, out), table, size, 1) })
			}
			var launch func()
			var graph interface{ Close() error }
			if foreign {
				f := r.announce(r.s)
				g := r.rawCapture(r.s, func() { body(f.Scope()) })
				r.Must(f.End(g.graph))
				launch, graph = func() { r.rawLaunch(r.s, g) }, f
			} else {
				g := r.capture(body)
				launch, graph = func() { r.launch(r.s, g) }, g
			}
			for seed := range uint32(8) {
				adapter, err := adapters.Alloc(load, size)
				r.Must(err)
				r.Fill(load, adapter, 10*seed)
				r.follow(r.s, load)
				r.do(r.s, func(raw cuda.Stream) error { return r.Device.StorePointer(raw, table, r.On(load, adapter)) })
				launch()
				r.Check(r.s, out, 10*seed+1)
				if seed == 7 {
					r.close(graph)
				}
				r.Free(adapter)
				next, err := adapters.Alloc(load, size)
				r.Must(err)
				r.Fill(load, next, junk)
				r.Free(next)
				r.Sync(r.s, load)
			}
			within(r, "the most bytes that the adapters took", adapters.Stats().PeakReserved, size, 3*size)
		})
	}
}

func TestForeignGraphLaunchedOnAnotherStream(t *testing.T) {
	for _, sleeps := range []bool{false, true} {
		each(t, paged, func(r *rig) {
			other, input := r.stream(), r.filled(r.s, 32*MiB, 1)
			f, g := r.announced(r.s, r.pool, func() { r.Free(r.step(r.s, input, 0)) })
			r.follow(other, r.s)
			time.AfterFunc(20*time.Millisecond, r.stall(other))
			r.rawLaunch(other, g)
			if sleeps {
				r.Must(r.pool.Sleep(context.Background(), alloc.DiscardContents))
			}
			r.close(f)
			r.Free(input)
			r.trample(r.s, 96*MiB)
			r.settle()
			equal(r, "the bytes reserved while the graph still exists", r.Stats().Reserved, 0)
		})
	}
}

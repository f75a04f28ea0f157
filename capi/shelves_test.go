//go:build linux && cgo

package capi

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/ctable"
)

// onShelves runs a C program on two devices. The fuzzer shows that shelves do no harm, and these tests that they work.
func onShelves(t *testing.T, program func(m *machine)) {
	m := &machine{}
	m.options = roomy
	err := within(time.Minute, func() {
		m.start(trial{t})
		program(m)
		if err := table.Close(); !errors.Is(err, ctable.Leaked) {
			must(err)
		}
		must(m.dev.Sim.Err())
	})
	if err != nil {
		t.Fatal(err)
	}
}

func (m *machine) streamWith(device int, flags uint32) ctable.Stream {
	return ctable.Stream{Handle: m.newRawStream(device), Device: device, Flags: flags}
}

// shelve leaves a freed buffer in C's hands.
func shelve(on ctable.Stream, size int64) cuda.DevicePtr {
	p := get(table.Alloc(on, size, 0, 0))
	same("C frees by itself", table.TryFree(p), true)
	return p
}

func TestEachStreamAndPoolHasItsOwnShelves(t *testing.T) {
	onShelves(t, func(m *machine) {
		type request struct {
			on   ctable.Stream
			pool uint64
		}
		shelved := map[request]cuda.DevicePtr{}
		for device := range devices {
			pools := []uint64{0, get(table.PoolOpen(device, "cupy", ctable.EagerPool)), get(table.PoolOpen(device, "torch", ctable.GraphPool))}
			side := m.streamWith(device, ctable.Announced)
			must(table.Use(get(table.Alloc(ctable.Stream{Device: device}, 1000, 0, 0)), side)) // it must not close them
			for _, on := range []ctable.Stream{
				{Device: device}, side, m.streamWith(device, ctable.Fleeting|ctable.UndeclaredUses),
				{Handle: cuda.StreamPerThread, Device: device, Flags: ctable.UndeclaredUses},
			} {
				for _, pool := range pools {
					shelved[request{on, pool}] = get(table.Alloc(on, 1000, pool, 0))
				}
			}
		}
		for _, p := range shelved {
			same("C frees by itself", table.TryFree(p), true)
		}
		for r, p := range shelved {
			same("a buffer of another size", table.TryAlloc(r.on, 1025, r.pool), 0)
			same("the buffer", table.TryAlloc(r.on, 513, r.pool), p)
			same("a second buffer", table.TryAlloc(r.on, 1000, r.pool), 0)
		}
	})
}

func TestAShelfGoesByAFleetingStreamsID(t *testing.T) {
	onShelves(t, func(m *machine) {
		var on ctable.Stream
		for range 200 { // more than there are racks
			next := m.streamWith(0, ctable.Fleeting|ctable.UndeclaredUses)
			if on.Handle != 0 {
				same("the new stream's handle", next, on)
			}
			on = next
			same("the last stream's buffer", table.TryAlloc(on, 1000, 0), 0)
			p := shelve(on, 1000)
			same("the stream's own buffer", table.TryAlloc(on, 1000, 0), p)
			table.FreeQuickly(p)
			m.raw(0, func(d *sim.Driver) error {
				must(d.StreamBeginCapture(on.Handle, cuda.CaptureRelaxed))
				same("a buffer during a capture", table.TryAlloc(on, 1000, 0), 0)
				return errors.Join(d.GraphDestroy(get(d.StreamEndCapture(on.Handle))), d.StreamDestroy(on.Handle))
			})
		}
	})
}

func TestOnlyTheLatestLargeBufferIsReusedInC(t *testing.T) {
	onShelves(t, func(*machine) {
		var on ctable.Stream
		earlier := get(table.Alloc(on, 8*miB, 0, 0))
		p := shelve(on, 8*miB)
		same("another size", table.TryAlloc(on, 4*miB, 0), 0)
		same("the same size", table.TryAlloc(on, 8*miB, 0), p)
		table.FreeQuickly(earlier)
		same("after another's free", table.TryAlloc(on, 8*miB, 0), 0)
		table.FreeQuickly(p)
		same("after both frees", table.TryAlloc(on, 8*miB, 0), 0)
	})
}

func TestARequestTakesASomewhatLargerBuffer(t *testing.T) {
	onShelves(t, func(*machine) {
		var on ctable.Stream
		pool := get(table.PoolOpen(0, "cupy", ctable.EagerPool))
		p, next := get(table.Alloc(on, 100<<10, pool, 0)), get(table.Alloc(on, 512, pool, 0))
		table.FreeQuickly(p)
		same("a much smaller request", table.TryAlloc(on, 79<<10, pool), 0)
		same("a somewhat smaller request", table.TryAlloc(on, 90<<10, pool), p)
		table.FreeQuickly(p)
		same("the whole block again", table.TryAlloc(on, 100<<10, pool), p)
		table.FreeQuickly(p)
		same("a last request", table.TryAlloc(on, 90<<10-1, pool), p)
		same("the device's bytes", get(table.Stats(0)).All[1].Current, 90<<10+512)
		same("the pool", get(table.PoolUsage(pool)), ctable.Usage{Live: 90<<10 + 512, Reserved: 2 * miB})

		same("the surplus", get(table.Alloc(on, 10<<10, pool, 0)), next-10<<10)
		table.FreeQuickly(p)
		same("the block's old size", table.TryAlloc(on, 100<<10, pool), 0)
		same("its new size", table.TryAlloc(on, 90<<10, pool), p)
	})
}

// A packingDriver lays cuMemAlloc's segments side by side from an odd MiB, so that each two meet within a unit.
type packingDriver struct {
	*sim.Driver
	next cuda.DevicePtr
}

func (d *packingDriver) MemAlloc(size int64) (cuda.DevicePtr, error) {
	if d.next == 0 {
		d.next = get(d.Driver.MemAlloc(64 * miB)).Add(miB)
	}
	d.next = d.next.Add(size)
	return d.next.Add(-size), nil
}

func (*packingDriver) MemFree(cuda.DevicePtr) error { return nil }

func TestAReusedBufferIsCutWherePlainSegmentsMeet(t *testing.T) {
	t.Cleanup(abandon)
	err := caught(func() {
		must(openOn(&packingDriver{Driver: sim.New(sim.Config{NoVirtualMemory: true})}))
		var on ctable.Stream
		first, p := get(table.Alloc(on, miB, 0, 0)), get(table.Alloc(on, miB, 0, 0))
		neighbour := get(table.Alloc(on, 512, get(table.PoolOpen(0, "cupy", ctable.EagerPool)), 0))
		same("the other pool's buffer", neighbour, p+miB)
		table.FreeQuickly(p)
		same("a somewhat smaller request", table.TryAlloc(on, 900<<10, 0), p)
		size, _, err := table.Lookup(p)
		same("its size", get(size, err), 900<<10)
		must(errors.Join(table.Free(first, 0), table.Free(p, 0), table.Free(neighbour, 0)))
		same("the live bytes", get(table.Stats(0)).All[1].Current, 0)
		must(table.Close())
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestARevivedBufferThatAGraphKeepsIsNotShelved(t *testing.T) {
	onShelves(t, func(m *machine) {
		on := m.streamWith(0, ctable.Announced)
		p := get(table.Alloc(on, 1000, 0, 0))
		graph := get(table.CaptureBegin(on, get(table.PoolOpen(0, "graphs", ctable.GraphPool))))
		m.raw(0, func(d *sim.Driver) error {
			must(errors.Join(d.StreamBeginCapture(on.Handle, cuda.CaptureRelaxed), table.Use(p, on)))
			made := get(d.StreamEndCapture(on.Handle))
			return errors.Join(table.CaptureEnd(graph, made), d.GraphDestroy(made))
		})
		must(errors.Join(table.Free(p, 0), table.AllocAt(on, 1000, 0, 0, p), table.Free(p, 0)))
		same("a new buffer gets the graph's", get(table.Alloc(on, 1000, 0, 0)) == p, false)
	})
}

func TestShelvesAreBoundedAndGiveWayToOtherRequests(t *testing.T) {
	onShelves(t, func(*machine) {
		var on ctable.Stream
		tiny := shelve(on, 512)
		for size := int64(100 << 10); size <= miB; size += 512 { // 1 GiB in all
			shelve(on, size)
		}
		if reserved := get(table.Stats(0)).Reserved; reserved > 32*miB {
			failf("%d bytes are reserved", reserved)
		}
		same("the buffer that is cheap to keep", table.TryAlloc(on, 512, 0), tiny)
		must(errors.Join(table.Free(tiny, 0), table.Trim(0, ""), table.SetLimit(0, 8*miB)))
		for size := int64(miB - 50*512); size <= miB; size += 512 {
			shelve(on, size)
		}
		shelve(on, 8*miB)
		same("failures", get(table.Stats(0)).Failures, 0)
	})
}

func TestMoreBuffersThanTheTableHasSlots(t *testing.T) {
	onShelves(t, func(*machine) {
		const count = 100_000
		live := make([]cuda.DevicePtr, count)
		for round := range int64(3) {
			for i := range live {
				table.FreeQuickly(live[i])
				live[i] = get(table.Alloc(ctable.Stream{}, 100+round, 0, 0))
			}
		}
		same("the live buffers", len(get(table.Snapshot(0)).Live), count)
		same("the core's live bytes", current.Load().Allocators()[0].Stats().Live, 102*count)
		for _, p := range live {
			must(table.Free(p, 0))
		}
		same("the requested bytes", get(table.Stats(0)).All[2], ctable.Counter{Peak: 102 * count, Added: 303 * count, Removed: 303 * count})
	})
}

// Threads share two streams, while others keep taking the shelves back and shutting them.
func TestNoBufferHasTwoOwners(t *testing.T) {
	onShelves(t, func(m *machine) {
		const threads, rounds = 4, 20_000
		streams := []ctable.Stream{{}, m.streamWith(0, ctable.Announced)}
		var owners sync.Map
		var shared atomic.Int64
		var group sync.WaitGroup
		errs := make([]error, threads)
		for thread := range threads {
			group.Go(func() {
				runtime.LockOSThread()
				defer runtime.UnlockOSThread()
				errs[thread] = caught(func() {
					for i := range rounds {
						p := get(table.Alloc(streams[thread%2], []int64{4, 500, 100 << 10, miB + 4}[i%4], 0, 0))
						if _, taken := owners.LoadOrStore(p, nil); taken {
							shared.Add(1)
						}
						switch (i + 100*thread) % 997 {
						case 0:
							get(table.Snapshot(0))
						case 1:
							must(errors.Join(table.SetHistory(1), table.SetHistory(0)))
						case 2:
							must(table.Use(p, streams[1-thread%2]))
						}
						owners.Delete(p)
						must(table.Free(p, 0))
					}
				})
			})
		}
		group.Wait()
		must(errors.Join(errs...))
		same("buffers with two owners", shared.Load(), 0)
		buffers := get(table.Stats(0)).All[0]
		same("allocations and frees", [2]int64{buffers.Added, buffers.Removed}, [2]int64{threads * rounds, threads * rounds})
		same("the live buffers", len(get(table.Snapshot(0)).Live), 0)
	})
}

func reservedOn(device int) int64 { return get(table.Stats(device)).Reserved }

// Each piece of work leaves memory on the shelves, which the next must get in place of new memory.
func TestShelvesKeepNoMemoryFromOthers(t *testing.T) {
	fill := func(on ctable.Stream, pool uint64) {
		var all []cuda.DevicePtr
		for i := range 384 { // 256 MiB, with a tiny buffer in each unit
			all = append(all, get(table.Alloc(on, []int64{512, miB, miB - 512}[i%3], pool, 0)))
		}
		for _, p := range all {
			table.FreeQuickly(p)
		}
	}
	for name, next := range map[string]func(m *machine, on ctable.Stream, elastic cuda.DevicePtr){
		"another stream": func(m *machine, _ ctable.Stream, _ cuda.DevicePtr) { fill(m.streamWith(0, ctable.Announced), 0) },
		"another pool": func(_ *machine, on ctable.Stream, _ cuda.DevicePtr) {
			fill(on, get(table.PoolOpen(0, "cupy", ctable.EagerPool)))
		},
		"an elastic buffer": func(_ *machine, on ctable.Stream, p cuda.DevicePtr) { must(table.ElasticBack(p, on, 0, 256*miB)) },
		"a stream for each request": func(m *machine, _ ctable.Stream, _ cuda.DevicePtr) {
			for range 200 {
				shelve(m.streamWith(0, ctable.Announced), 1000)
				m.dev.Sim.Finish()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			onShelves(t, func(m *machine) {
				on := m.streamWith(0, ctable.Announced)
				elastic := get(table.ElasticAlloc(on, 256*miB, 0))
				fill(on, 0)
				m.dev.Sim.Finish()
				next(m, on, elastic)
				same("the reserved bytes", reservedOn(0), 256*miB)
			})
		})
	}
}

func TestWaitsForEachPeerCoverWhatCHasFreed(t *testing.T) {
	onShelves(t, func(m *machine) {
		must(errors.Join(table.AddPeer(0, 1), table.AddPeer(1, 0)))
		shelve(m.streamWith(1, ctable.Announced|ctable.UndeclaredUses), 1024*miB)
		must(errors.Join(table.Synchronize(0), table.Synchronize(1)))
		shelve(m.streamWith(1, ctable.Announced|ctable.UndeclaredUses), 1024*miB)
		same("the reserved bytes", reservedOn(1), 1024*miB)
	})
}

func TestASavedPeakLeavesShelvedBuffersOut(t *testing.T) {
	onShelves(t, func(*machine) {
		shelve(ctable.Stream{}, miB/2)
		shelve(ctable.Stream{}, miB)
		same("the peak of live bytes", current.Load().Snapshots()[0].Peak.Live, miB)
	})
}

func TestAFailedDeviceGivesNoShelvedBuffer(t *testing.T) {
	onShelves(t, func(m *machine) {
		shelve(ctable.Stream{}, 1000)
		m.dev.Sim.Fail(sim.Failure{Method: "CtxSynchronize", Result: cuda.ErrIllegalAddress})
		same("synchronize fails", table.Synchronize(0) != nil, true)
		same("alloc fails", second(table.Alloc(ctable.Stream{}, 1000, 0, 0)) != nil, true)
		_ = table.Close() // which reports the failure again
		m.open()
	})
}

// stuckMiss starts a miss on another thread, which stays in the driver until resume is called.
func (m *machine) stuckMiss(on ctable.Stream) (resume func()) {
	entered, resumed := make(chan struct{}), make(chan struct{})
	var first atomic.Bool
	m.dev.Sim.SetHook(func(method string) {
		if method == "MemSetAccess" && !first.Swap(true) {
			close(entered)
			<-resumed
		}
	})
	var miss sync.WaitGroup
	miss.Go(func() { _, _ = table.Alloc(on, 512*miB, 0, 0) })
	<-entered
	return func() {
		close(resumed)
		miss.Wait()
	}
}

// A call on device 1 that waited for device 0's miss would never return.
func TestAMissBlocksNoPeerThatTakesTheShelvesBack(t *testing.T) {
	onShelves(t, func(m *machine) {
		must(table.AddPeer(0, 1))
		home, far := m.streamWith(0, ctable.Announced), m.streamWith(1, ctable.Announced)
		pool := get(table.PoolOpen(1, "graphs", ctable.GraphPool))
		reused, freed := shelve(home, 1000), get(table.Alloc(home, 2000, 0, 0))
		same("the reused buffer", table.TryAlloc(home, 1000, 0), reused)
		resume := m.stuckMiss(home)
		table.FreeQuickly(reused)
		same("the buffer that is reused meanwhile", table.TryAlloc(home, 600, 0), reused)
		table.FreeQuickly(freed)
		must(table.Synchronize(1))
		graph := get(table.CaptureBegin(far, pool))
		resume()
		must(table.CaptureEnd(graph, 0))
		same("the core's live bytes", current.Load().Allocators()[0].Stats().Live, 512*miB+600)
	})
}

func TestTickingEndsWhenCallsDo(t *testing.T) {
	onShelves(t, func(*machine) {
		if get(table.Stats(0)); ticksLeft.Load() == 0 {
			failf("a call started no ticking")
		}
		for ticksLeft.Load() != 0 { // or else the program never ends
			time.Sleep(tickEvery)
		}
	})
}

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
func shelve(on ctable.Stream, size int64, pool uint64) cuda.DevicePtr {
	p := get(table.Alloc(on, size, pool, 0))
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
					shelved[request{on, pool}] = shelve(on, 1000, pool)
				}
			}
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
			p := shelve(on, 1000, 0)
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
		p := shelve(on, 8*miB, 0)
		same("another size", table.TryAlloc(on, 4*miB, 0), 0)
		same("the same size", table.TryAlloc(on, 8*miB, 0), p)
		table.FreeQuickly(earlier)
		same("after another's free", table.TryAlloc(on, 8*miB, 0), 0)
		table.FreeQuickly(p)
		same("after both frees", table.TryAlloc(on, 8*miB, 0), 0)
	})
}

func TestShelvesAreBoundedAndGiveWayToOtherRequests(t *testing.T) {
	onShelves(t, func(*machine) {
		var on ctable.Stream
		tiny := shelve(on, 512, 0)
		for size := int64(100 << 10); size <= miB; size += 512 { // 1 GiB in all
			shelve(on, size, 0)
		}
		if reserved := get(table.Stats(0)).Reserved; reserved > 32*miB {
			failf("%d bytes are reserved", reserved)
		}
		same("the buffer that is cheap to keep", table.TryAlloc(on, 512, 0), tiny)
		must(errors.Join(table.Free(tiny, 0), table.Trim(0, ""), table.SetLimit(0, 8*miB)))
		for size := int64(miB - 50*512); size <= miB; size += 512 {
			shelve(on, size, 0)
		}
		shelve(on, 8*miB, 0)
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

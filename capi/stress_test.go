//go:build linux && cgo

package capi

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testing/ctable"
)

// A crowd is several threads that call the table at once, on devices with room for them all.
// It uses a machine only for its devices and its last checks.
type crowd struct {
	*machine
	// closing makes another thread close the interface under the callers. They then queue no
	// work, since their buffers may go at any moment.
	closing  bool
	calls    atomic.Int64
	seeds    atomic.Uint32
	handed   chan parcel // buffers on their way to another thread
	finished chan uint64 // graphs whose end another thread is to report
}

// A parcel is a buffer, and an event after the kernel that filled it.
type parcel struct {
	addr   cuda.DevicePtr
	size   int64
	seed   uint32
	filled cuda.Event
}

// A worker is one of the threads.
type worker struct {
	*crowd
	*rand.Rand
	on ctable.Stream
}

const callers, callsEach = 6, 40

// errClosedUnder ends a caller, once the interface has closed.
var errClosedUnder = errors.New("closed")

func TestConcurrentCalls(t *testing.T) {
	defer slog.SetDefault(slog.Default())
	start, rounds := time.Now(), uint64(0)
	for ; *duration == 0 && rounds < 12 || time.Since(start) < *duration; rounds++ {
		seed := *firstSeed + rounds
		c := &crowd{machine: &machine{}, closing: seed%2 == 1, handed: make(chan parcel, 4), finished: make(chan uint64, callers*callsEach)}
		c.options = []option{0, overGo, oldDriver}[seed%3] | roomy
		slog.SetDefault(slog.New(slog.NewTextHandler(&c.warnings, nil)))
		if err := within(2*time.Minute, func() { c.run(t, seed) }); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
	t.Logf("%d rounds", rounds)
}

func (c *crowd) run(t *testing.T, seed uint64) {
	c.start(trial{t})
	must(errors.Join(table.AddPeer(0, 1), table.AddPeer(1, 0)))
	var threads sync.WaitGroup
	errs, streams := make([]error, callers), make([]*stream, callers)
	for i := range callers {
		flags := []uint32{ctable.Announced, ctable.Fleeting, 0, ctable.UndeclaredUses, ctable.Announced | ctable.UndeclaredUses, ctable.Fleeting | ctable.UndeclaredUses}[(seed/6+uint64(i))%6]
		streams[i] = &stream{Stream: ctable.Stream{Handle: c.newRawStream(i % devices), Device: i % devices, Flags: flags}}
		k := &worker{c, rand.New(rand.NewPCG(seed, uint64(i))), streams[i].Stream}
		threads.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			defer c.calls.Add(callers * callsEach) // so that the closing thread cannot wait for ever
			if err := caught(k.work); !errors.Is(err, errClosedUnder) {
				errs[i] = err
			}
		})
	}
	if c.closing {
		c.closeUnderCallers(rand.New(rand.NewPCG(seed, callers)).Int64N(callers * callsEach / 2))
	}
	threads.Wait()
	must(errors.Join(errs...))
	if !c.closing {
		c.checkEmptyAndClose()
	}
	if c.closing { // a late free_quickly can only log that its buffer has gone
		c.warnings.take()
		must(errors.Join(openOn(c.dev.Driver), table.Close())) // which checks that no buffer is left on the shelves
	}
	for _, s := range streams {
		c.destroyRaw(s)
	}
	c.checkNothingLeft()
}

func (c *crowd) closeUnderCallers(after int64) {
	for c.calls.Load() < after {
		time.Sleep(10 * time.Microsecond)
	}
	err := table.Close()
	for errors.Is(err, ctable.Busy) && current.Load() != nil {
		err = table.Close()
	}
	if err != nil {
		refused("close under callers", err, ctable.Leaked)
	}
}

func (c *crowd) checkEmptyAndClose() {
	for len(c.handed) > 0 {
		p := <-c.handed
		table.FreeQuickly(p.addr)
		c.raw(0, func(d *sim.Driver) error { return d.EventDestroy(p.filled) })
	}
	for len(c.finished) > 0 {
		table.GraphFinished(<-c.finished)
	}
	for _, a := range current.Load().Allocators() {
		must((*core.Allocator)(a).Check())
	}
	must(errors.Join(table.Synchronize(0), table.Synchronize(1)))
	for i := range devices {
		must(table.Trim(i, ""))
		stats := get(table.Stats(i))
		same("live buffers, live bytes and reserved bytes at the end", [3]int64{stats.All[0].Current, stats.All[1].Current, stats.Reserved}, [3]int64{})
		same("allocations against frees", stats.All[0].Added, stats.All[0].Removed)
	}
	must(table.Close())
}

// ok reports whether a call succeeded. It may fail only in the given ways, or because of a close.
func (k *worker) ok(err error, allowed ...error) bool {
	if k.closing && isOneOf(err, ctable.Closed, ctable.UnknownAddress, ctable.Invalid) {
		panic(finding{errClosedUnder})
	}
	if !isOneOf(err, allowed...) {
		must(err)
	}
	return err == nil
}

func (k *worker) queue(f func(*sim.Driver) error) {
	if !k.closing {
		k.raw(k.on.Device, f)
	}
}

func (k *worker) work() {
	steps := []func(){k.churn, k.churn, k.churn, k.handOver, k.handOver, k.inPool, k.capture, k.scratch, k.housekeep}
	for range callsEach {
		k.calls.Add(1)
		steps[k.IntN(len(steps))]()
	}
	k.ok(table.StreamRetire(k.on))
}

func (k *worker) filled(pool uint64) parcel {
	p := parcel{size: bytesOf(sizes[k.IntN(len(sizes)/2)]), seed: k.seeds.Add(1)}
	var err error
	p.addr, err = table.Alloc(k.on, p.size, pool, 0)
	k.ok(err)
	k.queue(func(*sim.Driver) error { return k.dev.Fill(k.on.Handle, p.addr, p.size, p.seed) })
	return p
}

func (k *worker) checkAndFree(p parcel) {
	k.queue(func(*sim.Driver) error { return k.dev.Check(k.on.Handle, p.addr, p.size, p.seed) })
	if k.IntN(2) == 0 {
		table.FreeQuickly(p.addr)
	} else {
		k.ok(table.Free(p.addr, 0))
	}
}

func (k *worker) churn() {
	first, next := k.filled(0), k.filled(0)
	k.checkAndFree(first)
	k.checkAndFree(next)
}

// handOver gives a buffer to whichever thread comes next, and takes one that is waiting.
func (k *worker) handOver() {
	p := k.filled(0)
	k.queue(func(d *sim.Driver) error {
		p.filled = get(d.EventCreate(cuda.EventDisableTiming))
		return d.EventRecord(p.filled, k.on.Handle)
	})
	select {
	case k.handed <- p:
		if k.IntN(2) == 0 {
			return
		}
		select {
		case p = <-k.handed:
		default:
			return
		}
	default:
	}
	k.queue(func(d *sim.Driver) error {
		return errors.Join(d.StreamWaitEvent(k.on.Handle, p.filled), d.EventDestroy(p.filled))
	})
	if k.ok(table.Use(p.addr, k.on), ctable.Capture) { // its own stream may be capturing
		k.checkAndFree(p)
	} else {
		k.ok(table.Free(p.addr, 0))
	}
}

func (k *worker) open(name string, kind ctable.PoolKind) uint64 {
	id, err := table.PoolOpen(k.on.Device, name, kind)
	k.ok(err)
	return id
}

// inPool uses a pool that the other threads of its device open and close too.
func (k *worker) inPool() {
	kind := []ctable.PoolKind{ctable.EagerPool, ctable.PlainPool}[k.IntN(2)]
	id := k.open(fmt.Sprint("shared ", kind), kind)
	k.ok(table.PoolSetLiveLimit(id, k.Int64N(2)*1024*miB))
	p := k.filled(id)
	k.ok(second(table.PoolBuffers(id)))
	k.ok(table.PoolClose(id))
	k.checkAndFree(p)
}

// capture makes and launches a graph, whose input is freed before the launch.
func (k *worker) capture() {
	pool, input := k.open(fmt.Sprint("graphs of ", k.on), ctable.GraphPool), k.filled(0)
	id, err := table.CaptureBegin(k.on, pool)
	k.ok(err)
	var made cuda.Graph
	k.queue(func(d *sim.Driver) error { return d.StreamBeginCapture(k.on.Handle, cuda.CaptureGlobal) })
	k.checkAndFree(k.filled(0))
	k.checkAndFree(input)
	k.queue(func(d *sim.Driver) (err error) {
		made, err = d.StreamEndCapture(k.on.Handle)
		return err
	})
	k.ok(table.CaptureEnd(id, made), k.ifUnread()...)
	k.queue(func(d *sim.Driver) error {
		exec := get(d.GraphInstantiate(made))
		return errors.Join(d.GraphLaunch(exec, k.on.Handle), d.StreamSynchronize(k.on.Handle), d.GraphExecDestroy(exec), d.GraphDestroy(made))
	})
	k.finished <- id
	if k.IntN(2) == 0 {
		checkpoint, err := table.CheckpointSave(pool)
		k.ok(err)
		k.ok(errors.Join(table.CheckpointRestore(checkpoint), table.CheckpointDrop(checkpoint)))
	}
	k.ok(table.PoolClose(pool))
}

// ifUnread returns the error of a capture's end with no graph, which keeps what other threads
// have freed meanwhile. Their streams may be capturing.
func (k *worker) ifUnread() []error {
	if k.closing {
		return []error{ctable.Capture}
	}
	return nil
}

// scratch records, launches and lends in a pool that it shares with the other threads of its device.
func (k *worker) scratch() {
	if k.on.Flags&^ctable.Announced != 0 {
		return
	}
	var failure error
	work := func() ctable.Status {
		failure = errors.Join(failure, caught(k.churn))
		return 0
	}
	pool := k.open("scratch", ctable.ScratchPool)
	id, err := table.GraphRecord(k.on, pool, work)
	if k.ok(errors.Join(err, failure), ctable.Busy) {
		k.ok(table.GraphLaunch(id, k.on))
		k.ok(errors.Join(table.Lend(k.on, pool, work), failure))
		k.ok(table.GraphClose(id))
	}
	k.ok(table.PoolClose(pool))
}

func (k *worker) housekeep() {
	switch device := k.IntN(devices); k.IntN(6) {
	case 0:
		k.ok(table.Trim(device, ""))
	case 1:
		k.ok(table.Synchronize(device), ctable.Capture)
	case 2:
		k.ok(table.SetHistory(k.Int64N(2) * 64))
	case 3:
		k.ok(second(table.Snapshot(device)))
	case 4:
		k.ok(table.StreamRetire(k.on))
	case 5:
		k.ok(second(table.Stats(device)))
	}
	select {
	case id := <-k.finished:
		table.GraphFinished(id)
	default:
	}
}

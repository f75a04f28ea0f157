package fuzz

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
	"github.com/gpumem/gpumem/snapshot"
)

// A machine runs a script as a correct program would, and keeps a model of what
// it has done. It orders its own accesses to each buffer and nothing else, so any
// race or wrong word is the allocator's fault.
type machine struct {
	script
	dev     *testdevice.Device
	context cuda.Context
	a       *alloc.Allocator
	faults
	stall *stall // set while a stream is stuck

	next int    // the index of the next step
	step step   // the current one
	done []step // those begun, with their operands resolved

	buffers        [bufferSlots]*buffer
	streams        [streamSlots]*stream
	handles        [poolSlots]*handle
	graphs         [graphSlots]*graph
	events         [eventSlots]*event
	open           []*graph            // the open captures, innermost last
	loan           *loan               // set during lent work
	pools          []*pool             // all that were made, the default one first
	undeclared     []snapshot.StreamID // all streams with undeclared uses that there have been
	hiddenLaunches bool                // whether other code has captured on such a stream
	launching      *stream             // that of the latest launch
	stale          stale
	asleep         bool // whether the whole allocator is
	untidy         bool // whether Close is to find things as the script left them
	closeBounded   bool // whether it gets a context that could end

	host      line // what the host has seen finish
	debts     debts
	bystander cuda.Stream // a hidden stream that is only ever captured
	seeds     uint32
	limit     int64
	reserved  int64          // after the previous step
	spilling  snapshot.Stats // likewise, of which only the spill's figures are used
	footings  []footing
	rawEvents []cuda.Event
	table     pointerTable
	cleanups  []func() error // raw calls for when the allocator is closed
}

// An outcome is what became of a script.
type outcome struct {
	ran      script // the steps that were begun
	injected int    // driver calls that were made to fail
	footings []footing
	finding  error
}

// These unwind a run, through any captures that are open.
type (
	finding    struct{ error }
	deviceLost struct{}
)

// run runs a script on a fresh simulated device, or on the GPU.
func run(tb testing.TB, s script, onGPU bool) outcome {
	patience := 8 * time.Second // go test kills a fuzzing worker after 10
	if onGPU {
		patience = time.Minute
	}
	result := make(chan outcome, 1)
	go func() {
		runtime.LockOSThread() // a fault may leave its context set, which changes later calls
		defer runtime.UnlockOSThread()
		m := &machine{script: s, pools: []*pool{{}}}
		err := m.runAll(&trial{TB: tb}, onGPU)
		result <- outcome{script{s.capacity, s.options, m.done}, m.injected, m.footings, err}
	}()
	select {
	case o := <-result:
		return o
	case <-time.After(patience):
		stacks := make([]byte, 16*kiB)
		return outcome{ran: s, finding: fmt.Errorf("%w\n%s", errStuck, stacks[:runtime.Stack(stacks, true)])}
	}
}

var errStuck = errors.New("the script did not end")

// A trial gives a device the lifetime of one script, rather than of the test.
type trial struct {
	testing.TB
	cleanups []func()
	errs     []error
}

func (t *trial) Helper()                        {}
func (t *trial) Cleanup(f func())               { t.cleanups = append(t.cleanups, f) }
func (t *trial) Errorf(format string, a ...any) { t.errs = append(t.errs, fmt.Errorf(format, a...)) }

func (m *machine) runAll(t *trial, onGPU bool) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case finding:
			err = r.error
		default:
			err = fmt.Errorf("panic: %v\n%s", r, debug.Stack())
		}
	}()
	m.openAllocator(t, onGPU)
	if m.survives(func() { m.runSteps(nil); m.endStall(args{}); m.tidy() }) {
		m.closeAllocator()
	} else {
		m.closeLost()
	}
	if onGPU { // the simulator's only cleanup repeats what closeAllocator checks
		for _, f := range slices.Backward(t.cleanups) {
			f()
		}
	}
	return errors.Join(t.errs...)
}

func (m *machine) survives(f func()) (ok bool) {
	defer func() {
		if r := recover(); r != nil && r != (deviceLost{}) {
			panic(r)
		}
	}()
	f()
	return true
}

func (m *machine) openAllocator(t *trial, onGPU bool) {
	capacity := capacities.bytes(m.capacity)
	config := alloc.Config{Poison: m.has(poison), Logger: slog.New(slog.DiscardHandler)}
	device := sim.Config{
		Memory: capacity, Lazy: !m.has(prompt), NoVirtualMemory: m.has(noVirtual), HostPointerForRegisteredMem: m.has(registered),
	}
	if m.has(byLimit) || onGPU {
		config.Limit, device.Memory = capacity, 4*capacity
	} else if m.has(roomy) {
		device.Memory = 0
	}
	for o, apply := range map[option]func(){
		fewAddresses:  func() { device.MaxReservation = capacity },
		oldDriver:     func() { device.Version = 12040 },
		shuffled:      func() { device.Seed = 1 },
		reshuffled:    func() { device.Seed = 2 },
		headroom:      func() { config.Headroom = 20 * miB },
		history:       func() { config.History = 64 },
		twoStreams:    func() { config.MaxStreams = 2 },
		relief:        func() { config.OnOutOfMemory = m.relieve },
		noPinnedCache: func() { config.PinnedCache = -1 },
		integrated:    func() { device.Integrated, device.PageCache = true, capacity/4 },
		wsl: func() {
			device.NotReadyFrom, device.NoRDMA = []string{"MemCreate", "MemMap", "MemSetAccess"}[m.capacity%3], true
		},
		strict:    func() { device.MappingWaits, device.NeedsContext, device.ReportDestroyedStreams = true, true, true },
		plainOnly: func() { config.NoVirtualMemory = true },
	} {
		if m.has(o) {
			apply()
		}
	}
	if onGPU {
		m.dev = testdevice.GPU(t)
	} else {
		m.dev = testdevice.Sim(t, device)
	}
	var err error
	m.context, err = m.dev.Driver.DevicePrimaryCtxRetain(0)
	m.must(err)
	config.Driver, m.limit = m.dev.Driver, config.Limit
	m.a, err = alloc.Open(config)
	m.must(err)
	m.parts().Heap().Inspect(func(st *heap.State) {
		if m.has(unitPages) {
			st.Miniaturize(0)
		} else {
			st.Miniaturize(1024)
		}
	})
	if !onGPU {
		m.dev.Sim.SetHook(m.beforeCall)
		m.registerKernels()
	}
}

func (m *machine) parts() *core.Allocator { return (*core.Allocator)(m.a) }

// runSteps runs steps until the script ends or, in a capture or lent work, until that does.
func (m *machine) runSteps(g *graph) {
	for m.next < len(m.steps) && (g == nil || !g.ending) {
		st := m.steps[m.next]
		if m.next++; !m.resolve(&st) || m.loan != nil && !slices.Contains(lentSteps, st.op.name) || m.asleep && !slices.Contains(asleepSteps, st.op.name) {
			continue
		}
		if len(st.op.operands) > 0 && st.op.operands[0].fresh && m.buffers[st.args[0]] != nil {
			m.runStep(step{opNamed("free"), args{st.args[0]}})
		}
		m.runStep(st)
	}
}

func (m *machine) runStep(st step) {
	m.step = st
	if m.stall != nil && !m.promisedInStall() {
		return
	}
	m.done = append(m.done, st)
	m.beginStep()
	m.watched(func() { m.besideCapture(func() { st.op.run(m, st.args) }) })
	m.verify()
}

func (m *machine) failf(format string, a ...any) { panic(finding{fmt.Errorf(format, a...)}) }

// must is for calls that no fault is injected into.
func (m *machine) must(err error) {
	if err != nil {
		m.stopIfLost()
		m.failf("a call that must succeed: %w", err)
	}
}

// ok reports whether a call succeeded. It may fail only in the given ways, or
// because a driver call did.
func (m *machine) ok(err error, allowed ...error) bool {
	if err == nil {
		return true
	}
	m.stopIfLost()
	// No event can be recorded on a stream that began capturing behind the allocator's back.
	if slices.ContainsFunc(m.open, func(g *graph) bool { return g.hidden }) {
		allowed = append(allowed, alloc.ErrCapturing)
	}
	if !m.faulted() && !slices.ContainsFunc(allowed, func(want error) bool { return errors.Is(err, want) }) {
		m.failf("unexpected error: %w", err)
	}
	return false
}

// refused requires a call to fail in one of the given ways.
func (m *machine) refused(what string, err error, want ...error) {
	if m.ok(err, want...) {
		m.failf("%s succeeded, want %v", what, want)
	}
}

// raw makes the program's own driver calls, into which no fault is injected.
func (m *machine) raw(f func(cuda.Driver) error) {
	m.must(m.tryRaw(f))
}

func (m *machine) tryRaw(f func(cuda.Driver) error) (err error) {
	defer m.exempt.Dec()
	if m.exempt.Inc() > 1 {
		return f(m.dev.Driver)
	}
	thread, err := cuda.Enter(m.dev.Driver, m.context)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, thread.Leave()) }()
	return f(m.dev.Driver)
}

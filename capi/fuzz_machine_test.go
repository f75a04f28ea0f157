//go:build linux && cgo

package capi

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/capi/internal/shelf"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/ctable"
	"github.com/gpumem/gpumem/internal/testing/testdevice"
)

// table is the real one, called through C.
var table = ctable.At((*Interface)(nil).Table())

// openOn is C's first open, on a driver that gpumem_config cannot ask for.
func openOn(driver cuda.Driver) error {
	opensMu.Lock()
	defer opensMu.Unlock()
	s, err := service.Open(driver, room)
	if err == nil {
		opens = 1
		current.Store(s)
	}
	return err
}

// abandon forgets a service that a failed test has left open.
func abandon() {
	if !opensMu.TryLock() { // its close is stuck
		return
	}
	defer opensMu.Unlock()
	opens = 0
	if current.Swap(nil) != nil {
		*room = shelf.Room{}
	}
}

// A machine runs a script as a correct C program would, and keeps a model of what it has done.
// It orders its own accesses to each buffer and nothing else, so any race or wrong word is
// gpumem's fault.
type machine struct {
	script
	faults
	dev      *testdevice.Device
	capacity int64
	devices  [devices + 1]device // the last is the neighbour
	over     *Interface          // set if the allocators are Go's
	earlier  *service.Service    // the one that was closed last
	warnings warnings

	next int    // the index of the next step
	step step   // the current one
	done []step // those taken

	buffers     [bufferSlots]*buffer
	streams     [streamSlots]*stream
	pools       [poolSlots]*pool
	graphs      [graphSlots]*graph
	checkpoints [checkpointSlots]*checkpoint
	work        *graph // set while a function of the program's runs inside gpumem
	allPools    []*pool
	leased      map[ctable.Stream]*stream
	eager       order

	ids       map[uint64]bool // all that gpumem has given out
	stale     []uint64        // those that name nothing any more
	freed     []cuda.DevicePtr
	serial    uint32
	history   bool
	letGo     bool     // a graph has been closed, whose launches may still keep buffers
	unseenEnd bool     // an unannounced capture has ended, which gpumem may not know
	cleanups  []func() // for when the interface is closed
}

type device struct {
	context cuda.Context
	ofGo    *alloc.Allocator
	peer    bool           // whether the other device can reach its memory
	known   [3]*stream     // its hidden, legacy and per-thread streams, once they are needed
	stats   ctable.Stats   // Reserved is as it was last seen
	tagged  []ctable.Event // what the history must have

	limit, defaultLimit int64
	reservedAtLimit     int64 // the most that was reserved when either was set
	budgeted            bool
}

// An outcome is what became of a script.
type outcome struct {
	ran     script
	finding error
}

// A finding unwinds a run.
type finding struct{ error }

var errStuck = errors.New("the script did not end")

// A trial gives a device the lifetime of one script. The machine makes its last checks itself.
type trial struct{ testing.TB }

func (trial) Cleanup(func()) {}

// warnings collects the log, which is where the failures of deferred calls go.
type warnings struct {
	mu    sync.Mutex
	lines []string
}

func (w *warnings) Write(line []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, text, _ := strings.Cut(string(line), "msg="); strings.Contains(text, "deferred call") || strings.Contains(text, "panicked") {
		w.lines = append(w.lines, text)
	}
	return len(line), nil
}

func (w *warnings) take() (lines []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	lines, w.lines = w.lines, nil
	return lines
}

func runScript(tb testing.TB, s script) outcome {
	m := &machine{script: s, ids: map[uint64]bool{}, leased: map[ctable.Stream]*stream{}}
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&m.warnings, nil)))
	err := within(8*time.Second, func() { // go test kills a fuzzing worker after 10
		m.start(trial{tb})
		m.runSteps()
		m.tidy()
	})
	if errors.Is(err, errStuck) {
		return outcome{s, err}
	}
	return outcome{script{s.options, m.done}, err}
}

// within runs a program on a thread of its own, and returns its finding.
func within(patience time.Duration, program func()) error {
	defer abandon()
	ended := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // for good, since a fault may leave a context current
		ended <- caught(program)
	}()
	select {
	case err := <-ended:
		return err
	case <-time.After(patience):
		return fmt.Errorf("%w\n%s", errStuck, stacksInCalls())
	}
}

// stacksInCalls returns those of the goroutines that C has called.
func stacksInCalls() string {
	buffer := make([]byte, 1<<20)
	stacks := strings.Split(string(buffer[:runtime.Stack(buffer, true)]), "\n\n")
	return strings.Join(slices.DeleteFunc(stacks, func(s string) bool { return !strings.Contains(s, "_Cfunc_call") }), "\n\n")
}

// caught returns the finding of f. No panic may pass through C.
func caught(f func()) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case finding:
			err = r.error
		default:
			err = fmt.Errorf("panic: %v\n%s", r, debug.Stack())
		}
	}()
	f()
	return nil
}

func (m *machine) start(tb testing.TB) {
	m.capacity = 256 * miB
	if m.has(roomy) {
		m.capacity = 4096 * miB
	} else if m.has(small) {
		m.capacity = 96 * miB
	}
	config := sim.Config{
		Devices: len(m.devices), Memory: m.capacity, Lazy: true,
		MappingWaits: m.has(strict), NeedsContext: m.has(strict), ReportDestroyedStreams: m.has(strict),
	}
	if m.has(oldDriver) {
		config.Version = 12040
	}
	m.dev = testdevice.Sim(tb, config)
	for i := range m.devices {
		d := &m.devices[i]
		d.context = get(m.dev.Sim.DevicePrimaryCtxRetain(cuda.Device(i)))
		if m.has(overGo) {
			d.ofGo = get(alloc.Open(alloc.Config{Driver: m.dev.Driver, Device: cuda.Device(i)}))
		}
	}
	m.open()
	m.watchDriver()
}

func (m *machine) open() {
	if m.has(overGo) {
		m.over = get(Open(m.devices[0].ofGo, m.devices[1].ofGo, m.devices[2].ofGo))
	} else {
		must(openOn(m.dev.Driver))
	}
}

// runSteps runs steps until the script ends or, inside work, until that does.
func (m *machine) runSteps() {
	for m.next < len(m.steps) && (m.work == nil || !m.work.ending) {
		st := m.steps[m.next]
		m.next++
		m.step, m.done, m.probes = st, append(m.done, st), 0
		if !st.run(m, st.args) {
			m.done = m.done[:len(m.done)-1]
			continue
		}
		if m.verifyDevice(); !m.has(unwatched) {
			m.verifyBooks()
		}
	}
}

// way returns the current step's last operand.
func (m *machine) way() string { return m.step.word(len(m.step.operands) - 1) }

func (m *machine) ordinal(operand int) int {
	if m.has(oneDevice) {
		return 0
	}
	return operand
}

func failf(format string, a ...any) { panic(finding{fmt.Errorf(format, a...)}) }

// must is for calls that no fault is injected into.
func must(err error) {
	if err != nil {
		failf("a call that must succeed: %w", err)
	}
}

func get[T any](value T, err error) T {
	must(err)
	return value
}

func second[T any](_ T, err error) error { return err }

func same[T comparable](what string, got, want T) {
	if got != want {
		failf("%s: got %+v, want %+v", what, got, want)
	}
}

func isOneOf(err error, kinds ...error) bool {
	return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
}

// refused requires a call to fail in one of the given ways.
func refused(what string, err error, want ...error) {
	if !isOneOf(err, want...) {
		failf("%s: got error %q, want %v", what, fmt.Sprint(err), want)
	}
}

// ok makes a call, which may fail only in the given ways. If it fails because a driver call
// did, it must have changed nothing, and is made again.
func (m *machine) ok(call func() error, allowed ...error) bool {
	faulted, err := m.exposed(call)
	if err != nil && faulted {
		m.verifyBooks()
		err = call()
	}
	if err != nil && !isOneOf(err, allowed...) {
		failf("unexpected error of %s: %w", m.step.name, err)
	}
	return err == nil
}

// last makes a call that does its job even if it reports a failed driver call.
func (m *machine) last(call func() error, allowed ...error) (clean bool) {
	faulted, err := m.exposed(call)
	if err != nil && !faulted && !isOneOf(err, allowed...) {
		failf("unexpected error of %s: %w", m.step.name, err)
	}
	return err == nil
}

// newID notes an id that gpumem has given out.
func (m *machine) newID(id uint64) uint64 {
	if id == 0 || m.ids[id] {
		failf("id %d is 0, or was given out before", id)
	}
	m.ids[id] = true
	return id
}

// raw makes the program's own driver calls.
func (m *machine) raw(ordinal int, f func(*sim.Driver) error) {
	thread := get(cuda.Enter(m.dev.Driver, m.devices[ordinal].context))
	must(errors.Join(f(m.dev.Sim), thread.Leave()))
}

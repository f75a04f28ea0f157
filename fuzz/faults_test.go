package fuzz

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// faults chooses which of the allocator's driver calls fail.
type faults struct {
	exempt  atomic.Int32 // above 0 in the program's own calls
	calling sync.Mutex   // held while a driver call decides whether to fail

	armed     bool
	skip      int    // calls to let through first
	how       string // once, no-memory, always or sticky
	anyCall   bool   // whether the calls that set up a thread count
	injected  int
	beforeNow int // injected when the step began
	stuck     bool
}

func (f *faults) beginStep()    { f.beforeNow = f.injected }
func (f *faults) faulted() bool { return f.injected > f.beforeNow }

func (m *machine) fail(a args) {
	if m.dev.Sim != nil && !m.has(noPinnedCache) { // whose goroutine could take the fault instead
		m.armed, m.skip, m.how, m.anyCall = true, a[0], m.word(1), m.way() == "any-call"
	}
}

func (m *machine) heal(args) {
	if m.armed { // otherwise the pinned cache's goroutine may be reading it
		m.armed = false
	}
}

func setsUpThread(method string) bool {
	return strings.HasSuffix(method, "Current") || method == "ThreadExchangeStreamCaptureMode"
}

func takesMemory(method string) bool {
	return slices.Contains([]string{"MemCreate", "MemAlloc", "MemAllocManaged", "MemHostAlloc", "MemHostRegister", "MemHostRegisterReadOnly", "MemAddressReserve"}, method)
}

func (m *machine) beforeCall(method string) {
	if m.exempt.Load() > 0 {
		return
	}
	m.calling.Lock() // a wait for any of several streams calls the driver from a goroutine for each
	defer m.calling.Unlock()
	if !m.armed || setsUpThread(method) && !m.anyCall || m.how == "no-memory" && !takesMemory(method) {
		return
	}
	if m.skip--; m.skip >= 0 {
		return
	}
	m.injected++
	m.armed = m.how == "always"
	switch m.how {
	case "sticky":
		m.stuck = true
		m.dev.Sim.Poison(cuda.ErrIllegalAddress)
	case "no-memory":
		m.dev.Sim.Fail(sim.Failure{Method: method, Result: cuda.ErrOutOfMemory})
	default:
		m.dev.Sim.Fail(sim.Failure{Method: method})
	}
}

// stopIfLost ends the script once the device cannot be used.
func (m *machine) stopIfLost() {
	if m.a == nil {
		return
	}
	err := m.parts().Heap().Device.Failure()
	switch {
	case m.stuck, err != nil && m.injected > 1:
		panic(deviceLost{})
	case err != nil:
		m.failf("the allocator gave up after %d failed driver calls: %w", m.injected, err)
	}
}

// closeLost checks that a lost device refuses work and can still be closed. What
// the driver would not take back stays there, but no work may lose its memory.
func (m *machine) closeLost() {
	ctx, want := context.Background(), error(cuda.ErrUnknown)
	if m.stuck {
		want = cuda.ErrIllegalAddress
		m.a.Snapshot() // a driver call, by which the allocator learns of it
	}
	_, trimErr := m.a.Trim(0)
	_, leaseErr := m.a.Stream(ctx)
	_, pinErr := m.a.AllocPinned(1)
	errs := []error{trimErr, leaseErr, pinErr}
	for _, s := range m.streams {
		if s != nil {
			_, err := s.Alloc(1)
			errs = append(errs, err, s.Sync(ctx))
		}
	}
	for _, err := range append(errs, m.a.Close()) {
		if !errors.Is(err, want) && (m.stuck || !errors.Is(err, cuda.ErrOutOfMemory)) {
			m.failf("a call on a lost device: got error %w, want %w", err, want)
		}
	}
	if !m.stuck {
		m.dev.Sim.Finish()
		m.verifyDevice()
	}
}

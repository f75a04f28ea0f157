//go:build linux && cgo

package capi

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/testing/ctable"
)

// faults is what happens inside gpumem's driver calls. Only the script's thread touches it.
type faults struct {
	inCall   bool // whether the thread is in a call that a fault may be injected into
	armed    bool
	skip     int // the calls to let through first
	noMemory bool
	injected int

	probes  int // the calls on the neighbour in this step
	blocked error
}

func (m *machine) fail(a args) bool {
	m.armed, m.skip, m.noMemory = true, a[0], m.way() == "no-memory"
	return true
}

// exposed makes a call in which a driver call may fail, and reports whether one did.
func (m *machine) exposed(call func() error) (faulted bool, err error) {
	before := m.injected
	m.inCall = true
	err = call()
	m.inCall = false
	if m.blocked != nil {
		failf("%s and calls from another thread: %w", m.step.name, m.blocked)
	}
	return m.injected > before, err
}

var (
	waitingCalls = []string{"MemFree", "EventSynchronize", "StreamSynchronize", "CtxSynchronize"}
	mappingCalls = []string{"MemCreate", "MemAlloc", "MemUnmap"}
)

func (m *machine) watchDriver() {
	thread := unix.Gettid()
	m.dev.Sim.SetHook(func(method string) {
		if unix.Gettid() != thread || !m.inCall {
			return
		}
		waits := slices.Contains(waitingCalls, method)
		if m.has(neighbour) && m.blocked == nil && (waits || m.probes < 2 && slices.Contains(mappingCalls, method)) {
			m.probes++
			if m.step.name != "sleep-all" { // in which the neighbour sleeps too
				m.blocked = meanwhile(callNeighbour)
			}
			if waits && m.blocked == nil {
				m.blocked = meanwhile(askEveryDevice)
			}
		}
		setsUpThread := strings.HasSuffix(method, "Current") || method == "ThreadExchangeStreamCaptureMode"
		if !m.armed || setsUpThread || m.noMemory && method != "MemCreate" && method != "MemAlloc" {
			return
		}
		if m.skip--; m.skip < 0 {
			failure := sim.Failure{Method: method}
			if m.noMemory {
				failure.Result = cuda.ErrOutOfMemory
			}
			m.armed = false
			m.injected++
			m.dev.Sim.Fail(failure)
		}
	})
}

// callNeighbour works on the last device, which no step uses.
func callNeighbour() {
	on := ctable.Stream{Device: devices}
	pool := get(table.PoolOpen(devices, "neighbour", ctable.EagerPool))
	table.FreeQuickly(get(table.Alloc(on, miB, 0, 0)))
	p := get(table.Alloc(on, miB, pool, 0))
	must(table.Use(p, on))
	must(table.Free(p, 0))
	must(table.PoolClose(pool))
	same("live buffers on the neighbour", get(table.Stats(devices)).All[0].Current, 0)
}

// askEveryDevice needs the locks of the service, the heap and the arenas on each device.
func askEveryDevice() {
	for device := range devices {
		get(table.Stats(device))
	}
}

// meanwhile makes calls from another thread, while the script's thread stands still in a slow
// driver call. That ends only if the slow call holds no lock that they need.
func meanwhile(calls func()) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		done <- caught(calls)
	}()
	select {
	case err := <-done:
		return err
	case <-time.After(6 * time.Second):
		return fmt.Errorf("they were blocked, so %w", errStuck)
	}
}

package alloc

import (
	"cmp"
	"runtime"
	"runtime/metrics"
	"time"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/stream/scope"
)

// CollectGarbage is a Config.OnOutOfMemory hook for programs whose buffers are freed by
// [runtime.AddCleanup] or finalizers. It runs a garbage collection, and waits up to a second
// for the queued cleanups and finalizers to run.
func CollectGarbage(int64) {
	// The wait is bounded, since a cleanup may be stuck, or may itself be the caller that ran
	// out of memory.
	const patience = time.Second
	runtime.GC()
	samples := []metrics.Sample{
		{Name: "/gc/cleanups/queued:cleanups"}, {Name: "/gc/finalizers/queued:finalizers"},
		{Name: "/gc/cleanups/executed:cleanups"}, {Name: "/gc/finalizers/executed:finalizers"},
	}
	metrics.Read(samples)
	queued, executed := samples[:2], samples[2:]
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(50 * time.Microsecond) {
		metrics.Read(executed)
		if executed[0].Value.Uint64() >= queued[0].Value.Uint64() && executed[1].Value.Uint64() >= queued[1].Value.Uint64() {
			return
		}
	}
}

// Scope collects the buffers allocated during a call of [Stream.Scope].
type Scope scope.Scope[heap.Buffer]

// Scope runs f and then frees every buffer that was allocated on s meanwhile, from any pool,
// unless it was given to [Scope.Keep] or is already freed. It does so on a panic too. Scopes
// nest: a buffer that an inner scope keeps passes to the outer scope.
func (s Stream) Scope(f func(*Scope) error) error {
	if err := cmp.Or(heap.Stream(s).Check(), fault.Require("the function", f != nil)); err != nil {
		return err
	}
	return heap.Stream(s).Scope(func(open *scope.Scope[heap.Buffer]) error { return f((*Scope)(open)) })
}

// Keep exempts buffers from being freed when the scope ends. Keeping a view keeps its whole buffer.
func (s *Scope) Keep(buffers ...Buffer) {
	for _, b := range buffers {
		(*scope.Scope[heap.Buffer])(s).Keep(heap.Buffer(b))
	}
}

package alloc_test

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/cuda/sim"
)

func TestOwnScrapsAndBusyMemoryFitTogether(t *testing.T) {
	f := openSim(t, sim.Config{Lazy: true}, alloc.Config{Limit: 8 * MiB})
	s := f.Lease()
	first := f.Alloc(s, 5*MiB/4)
	f.churn(f.Lease(), 6*MiB)
	f.Free(first, f.touch(s, f.Alloc(s, 13*MiB/2)))
}

// inCall stops the first driver call that starts with name until resume.
func (f fixture) inCall(name string) (reached <-chan struct{}, resume func()) {
	var once sync.Once
	arrived, resumed := make(chan struct{}), make(chan struct{})
	f.sim.SetHook(func(call string) {
		if strings.HasPrefix(call, name) {
			once.Do(func() { close(arrived); <-resumed })
		}
	})
	return arrived, sync.OnceFunc(func() { close(resumed) })
}

func TestRequestWaitsForASegmentThatIsBeingReleased(t *testing.T) {
	f := openSim(t, sim.Config{NoVirtualMemory: true}, alloc.Config{Limit: 64 * MiB})
	s := f.Lease()
	f.churn(s, 64*MiB)
	f.Sync(s)
	reached, resume := f.inCall("MemFree")
	trimmed := make(chan error)
	go func() { trimmed <- errOf(f.Trim(0)) }()
	<-reached
	time.AfterFunc(20*time.Millisecond, resume)
	b, err := s.Alloc(64 * MiB)
	f.Must(errors.Join(err, b.Free(), <-trimmed))
}

func TestRequestWaitsForACaptureToLetGo(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{Limit: 64 * MiB})
	s, other := f.Lease(), f.Lease()
	old, done := f.Alloc(other, 48*MiB), make(chan error)
	f.capture(s, f.graphPool(), func() {
		f.Free(old)
		misses := f.Stats().Misses
		go func() {
			b, err := other.Alloc(48 * MiB)
			done <- errors.Join(err, b.Free())
		}()
		eventually(t, "the request has missed", func() bool { return f.Stats().Misses > misses })
		f.churn(s, KiB)
		f.Must(<-done)
	})
}

func TestStreamsRecycleWhileAGraphIsInstantiated(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{Limit: 64 * MiB})
	s, other := f.Lease(), f.Lease()
	reached, resume := f.inCall("GraphInstantiate")
	defer resume()
	captured := make(chan error)
	go func() { captured <- f.tryCapture(t.Context(), s, KiB) }()
	<-reached
	for range 3 {
		f.churn(other, 48*MiB)
	}
	resume()
	f.Must(<-captured)
}

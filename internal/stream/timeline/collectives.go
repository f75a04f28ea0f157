package timeline

import (
	"slices"
	"sync"
)

// waits records what a stream has been told to wait for.
type waits struct {
	mu    sync.Mutex // a leaf; guards the fields below
	clock clock
	// list holds the fences of collectives, such as an all-reduce, that the stream waits for, with
	// at most one fence for each other stream. Whoever waits for this stream's later work also
	// waits for those collectives.
	list []wait
}

type wait struct {
	since uint64 // the waiting stream's first epoch that follows the fence
	fence Fence
}

// Collective reports whether waiting for the fence may mean waiting for a
// collective, and so for other processes.
func (f Fence) Collective() bool {
	return slices.ContainsFunc(f.collectives(), func(c Fence) bool { return !c.Finished() })
}

// collectives returns the fences of the collectives that must finish before f can pass. On a stream
// that runs collectives, that is f itself.
func (f Fence) collectives() (fences Fences) {
	if f.Passed() {
		return nil
	}
	if f.Line.Collectives {
		return Fences{f}
	}
	w := &f.Line.waits
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, earlier := range w.list {
		if earlier.since <= f.Epoch {
			fences.Add(earlier.fence)
		}
	}
	return fences
}

// inherit notes that t's work from now on follows f, and so follows f's collectives too.
func (t *Timeline) inherit(f Fence) {
	for _, c := range f.collectives() {
		t.waits.add(wait{t.epoch.Load(), c})
	}
}

func (w *waits) add(next wait) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.list = slices.DeleteFunc(w.list, func(old wait) bool { return old.fence.Passed() })
	if i := slices.IndexFunc(w.list, func(old wait) bool { return old.fence.Line == next.fence.Line }); i >= 0 {
		w.list[i].fence.Epoch = max(w.list[i].fence.Epoch, next.fence.Epoch)
	} else {
		w.list = append(w.list, next)
	}
}

package timeline

import (
	"slices"
	"sync"
)

// waits are what a stream was told to wait for.
type waits struct {
	mu    sync.Mutex // a leaf; guards the fields below
	clock clock
	// list has the collectives, at most one for each stream of them. Waiting for this
	// stream's later work would be waiting for them too.
	list []wait
}

type wait struct {
	since uint64 // the first epoch that follows it
	fence Fence
}

// Collective reports whether waiting for the fence may mean waiting for a
// collective, and so for other processes.
func (f Fence) Collective() bool {
	return slices.ContainsFunc(f.collectives(), func(c Fence) bool { return !c.Finished() })
}

// collectives returns the fences of collectives that f is, or follows.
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

// inherit notes that the timeline's work from now on follows f.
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

package graph

import (
	"cmp"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/lease"
	"github.com/gpumem/gpumem/internal/streams"
)

// A launchOrder puts a pool's launches in one order on the device, since they share scratch.
type launchOrder struct {
	// turn is held for the whole of a launch, eager work included. Nothing but
	// another launch from the pool ever waits for it.
	turn     sync.Mutex
	launcher atomic.Pointer[lease.Stream] // set during a launch's eager work
	read     streams.Fences               // after the readers that no launch follows yet; guarded by turn

	mu      sync.Mutex // guards the fields below, and each graph's last launch
	latest  streams.Fence
	readers []*streams.Timeline // streams that have used a transient output since then
}

// Admit implements [arena.Guard] for the pool's transient outputs: the next launch will
// overwrite them, so it must wait for the stream.
func (o *launchOrder) Admit(reader *streams.Timeline) error {
	o.addReader(reader)
	return nil
}

func (o *launchOrder) addReader(reader *streams.Timeline) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !slices.Contains(o.readers, reader) {
		o.readers = append(slices.DeleteFunc(o.readers, (*streams.Timeline).Gone), reader)
	}
}

// follow makes line wait for the pool's previous launch and for the readers of its
// outputs. On the stream of that launch this usually takes no driver call. The caller
// has the turn.
func (o *launchOrder) follow(line *streams.Timeline) error {
	o.mu.Lock()
	latest := o.latest
	for _, reader := range o.readers {
		o.read.Add(reader.Now())
	}
	o.readers = slices.Delete(o.readers, 0, len(o.readers))
	o.mu.Unlock()
	if err := cmp.Or(latest.Order(line), o.read.Order(line)); err != nil {
		return err
	}
	o.read = o.read[:0]
	return nil
}

func (o *launchOrder) runEager(work func(heap.Stream) error, s heap.Stream) error {
	o.launcher.Store(s.Entry())
	defer o.launcher.Store(nil)
	return work(s)
}

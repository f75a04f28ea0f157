package launch

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/petermattis/goid"
	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A Turn is a pool's lock on launching. It is held for the whole of a launch, including the eager work
// between its pieces. Eager work is the user's code and may launch other graphs, so waits for turns
// can deadlock. A cycle of waits that we can see is refused at once. A cycle through the user's own
// goroutines and channels looks like slow eager work, so it is only logged.
type Turn struct {
	taken chan struct{}
	eager atomic.Bool // the holder is in a call of the user's work
	// holder is set from a launch's first eager call. It changes under both the turn and
	// the lock of waits.
	holder caller
}

// Patience is how long a launch waits for its turn before it logs a warning.
const Patience = 2 * time.Second

// A caller identifies who makes a launch. A caller with the same goroutine or the same stream
// as eager work in progress is taken to be part of that work.
type caller struct {
	goroutine int64
	stream    *timeline.Timeline
}

type wait struct {
	caller
	turn *Turn
}

// waits are the launches that are waiting. A cycle can span allocators, so there is one list.
var waits struct {
	mu  sync.Mutex // a leaf
	all []*wait
}

var errCycle = fmt.Errorf("%w: this launch is part of eager work that the pool's launch in progress waits for", fault.ErrBusy)

// NewTurn returns a turn that nobody has.
func NewTurn() *Turn { return &Turn{taken: make(chan struct{}, 1)} }

// Take waits for the turn and takes it, unless ctx ends. stream is where the caller will launch, and
// pool is the pool's name, for the log.
func (t *Turn) Take(ctx context.Context, pool string, stream *timeline.Timeline) error {
	select {
	case t.taken <- struct{}{}:
		return nil
	default:
	}
	w := &wait{caller{goid.Get(), stream}, t}
	if !w.begin() {
		return errCycle
	}
	defer w.end()
	for overdue := time.After(Patience); ; {
		select {
		case t.taken <- struct{}{}:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-overdue:
			stream.Device().Log.Warn("gpumem: a launch or lent work is still waiting for its pool's eager work. If that work waits for it in turn, neither will end",
				"pool", pool, "stream", stream.ID, "waited", Patience)
		}
	}
}

// Give gives the turn up.
func (t *Turn) Give() {
	if t.holder != (caller{}) {
		t.setHolder(caller{})
	}
	<-t.taken
}

// Eager runs the user's work on a stream while the turn is held. That is either lent work, or
// the work between two pieces of a launch.
func (t *Turn) Eager(stream *timeline.Timeline, work func() error) error {
	if t.holder == (caller{}) {
		t.setHolder(caller{goid.Get(), stream})
	}
	t.eager.Store(true)
	defer t.eager.Store(false)
	return work()
}

func (t *Turn) setHolder(c caller) {
	waits.mu.Lock()
	defer waits.mu.Unlock()
	t.holder = c
}

// inside reports whether c is a part of the holder's eager work.
func (t *Turn) inside(c caller) bool {
	return t.eager.Load() && (t.holder.goroutine == c.goroutine || t.holder.stream == c.stream)
}

// begin adds the wait to the list. It returns false instead if the wait would deadlock.
func (w *wait) begin() bool {
	waits.mu.Lock()
	defer waits.mu.Unlock()
	needed := []*Turn{w.turn}
	for i := 0; i < len(needed); i++ {
		if needed[i].inside(w.caller) {
			return false
		}
		for _, other := range waits.all {
			if needed[i].inside(other.caller) && !slices.Contains(needed, other.turn) {
				needed = append(needed, other.turn)
			}
		}
	}
	waits.all = append(waits.all, w)
	return true
}

func (w *wait) end() {
	waits.mu.Lock()
	defer waits.mu.Unlock()
	waits.all = slices.DeleteFunc(waits.all, func(other *wait) bool { return other == w })
}

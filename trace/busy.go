package trace

import (
	"context"
	"sync"
	"time"

	"github.com/gpumem/gpumem/cuda"
)

// busyDriver reports all work as unfinished until the host waits for that work, or for work that follows it on
// the device. To the allocator, each stream then looks full of kernels. Really blocking the stream would fill
// the driver's queue and stop the replay.
type busyDriver struct {
	cuda.Driver

	mu      sync.Mutex // guards the fields below, and every point
	events  map[cuda.Event]*point
	latest  map[cuda.Stream]*point
	awaited map[cuda.Stream]bool
}

// A point is a place in a stream's work. A nil point has been reached.
type point struct {
	reached bool
	// previous is the point before it in its stream, and waitedFor one that the
	// stream waited for between the two.
	previous, waitedFor *point
}

// reach marks p as reached, and with it every point that p follows.
func (p *point) reach() {
	for todo := []*point{p}; len(todo) > 0; {
		p, todo = todo[len(todo)-1], todo[:len(todo)-1]
		if p != nil && !p.reached {
			todo = append(todo, p.previous, p.waitedFor)
			*p = point{reached: true}
		}
	}
}

func newBusyDriver(d cuda.Driver) *busyDriver {
	return &busyDriver{Driver: d, events: map[cuda.Event]*point{}, latest: map[cuda.Stream]*point{}, awaited: map[cuda.Stream]bool{}}
}

// await says whether the host is waiting for s, whose work can then finish.
func (d *busyDriver) await(s cuda.Stream, waiting bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.awaited[s] = waiting
	d.latest[s].reach()
}

// extend adds a point to s. The caller holds mu.
func (d *busyDriver) extend(s cuda.Stream, waitedFor *point) *point {
	p := &point{previous: d.latest[s], waitedFor: waitedFor}
	d.latest[s] = p
	if d.awaited[s] {
		p.reach()
	}
	return p
}

func (d *busyDriver) EventRecord(e cuda.Event, s cuda.Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.events[e] = d.extend(s, nil)
	return d.Driver.EventRecord(e, s)
}

// CtxRecordEvent records an event that counts as finished only once the allocator waits for it.
func (d *busyDriver) CtxRecordEvent(ctx cuda.Context, e cuda.Event) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	const wholeContext = ^cuda.Stream(0) // so that reaching one such event reaches the earlier ones
	d.events[e] = d.extend(wholeContext, nil)
	return d.Driver.CtxRecordEvent(ctx, e)
}

func (d *busyDriver) StreamWaitEvent(s cuda.Stream, e cuda.Event) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.extend(s, d.events[e])
	return d.Driver.StreamWaitEvent(s, e)
}

// Pause is how the allocator itself waits, when memory is short.
func (d *busyDriver) Pause(ctx context.Context, e cuda.Event, waited time.Duration) error {
	d.mu.Lock()
	d.events[e].reach()
	d.mu.Unlock()
	return d.Driver.Pause(ctx, e, waited)
}

func (d *busyDriver) EventQuery(e cuda.Event) (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if p := d.events[e]; p != nil && !p.reached {
		return false, nil
	}
	return d.Driver.EventQuery(e)
}

func (d *busyDriver) StreamQuery(s cuda.Stream) (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.awaited[s] {
		return false, nil
	}
	return d.Driver.StreamQuery(s)
}

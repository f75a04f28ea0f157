package sim

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

// Order is tracked with vector clocks. A lane is a sequence of work: a stream,
// or a side branch of the graphs launched on it. A lane's work is cut into
// epochs at the points that something else can wait for. A clock names the last
// epoch of each lane that comes before some work. Once the host has seen an
// epoch finish, it precedes all that is enqueued later and clocks drop it, so
// their size follows the work in flight and not the past.

// moment orders the host's actions. 0 means never.
type moment uint64

func (d *Driver) tick() moment {
	d.now++
	return d.now
}

type lane struct {
	id   int
	last *epoch
	open bool // whether new work may still join last
}

func (d *Driver) newLane() *lane {
	d.lanes++
	return &lane{id: d.lanes}
}

type epoch struct {
	lane     int // 0 for the host
	number   uint64
	seen     moment // when the host learned that it had finished
	previous *epoch // until seen
}

// extend returns the epoch that the lane's next work belongs to.
func (l *lane) extend() *epoch {
	if !l.open {
		next := &epoch{lane: l.id, previous: l.last}
		if l.last != nil {
			next.number = l.last.number + 1
		}
		l.last, l.open = next, true
	}
	return l.last
}

// seal ends the open epoch, and returns c with all the lane's work added.
func (l *lane) seal(c clock) clock {
	l.open = false
	if l.last == nil {
		return c
	}
	return c.join(clock{l.last})
}

// clock is sorted by lane and never modified.
type clock []*epoch

func (c clock) join(other clock) clock {
	joined := make(clock, 0, max(len(c), len(other))+1)
	for len(c)+len(other) > 0 {
		if len(c) == 0 || len(other) > 0 && other[0].lane < c[0].lane {
			c, other = other, c
		}
		e := c[0]
		c = c[1:]
		if len(other) > 0 && other[0].lane == e.lane {
			if other[0].number > e.number {
				e = other[0]
			}
			other = other[1:]
		}
		if e.seen == 0 {
			joined = append(joined, e)
		}
	}
	return joined
}

func (c clock) includes(e *epoch) bool {
	i, ok := slices.BinarySearchFunc(c, e.lane, func(x *epoch, lane int) int { return cmp.Compare(x.lane, lane) })
	return ok && c[i].number >= e.number
}

// observe notes that the host now knows all the work in c to be finished.
func (d *Driver) observe(c clock) {
	now := d.tick()
	for _, e := range c {
		for e != nil && e.seen == 0 {
			previous := e.previous
			e.seen, e.previous = now, nil
			e = previous
		}
	}
}

// actor is one piece of work that touches memory, and its place in the order.
type actor struct {
	name     string
	stream   cuda.Stream
	device   *device // nil for the host
	copies   bool    // a copy engine reaches more memory than a kernel does
	inGraph  bool
	priority int
	early    bool // it may act before its turn in the stream
	part     int  // which copy of a batch, from 1; they have no order
	enqueued moment
	epoch    *epoch
	after    clock
}

// follows reports whether a is certain to come after b, which has already run.
func (a *actor) follows(b *actor) bool {
	switch {
	case b.epoch.seen != 0 && b.epoch.seen < a.enqueued:
		return true
	case a.epoch == b.epoch && a.enqueued == b.enqueued:
		return a.part == b.part
	case a.early:
		return false
	}
	return a.epoch.lane == b.epoch.lane || a.after.includes(b.epoch)
}

func (a *actor) String() string {
	name := a.name
	if a.device == nil {
		return name
	}
	if a.part > 0 {
		name = fmt.Sprintf("copy %d of %s", a.part-1, name)
	}
	if a.inGraph {
		name += " in a graph"
	}
	return fmt.Sprintf("%s on stream %#x", name, uintptr(a.stream))
}

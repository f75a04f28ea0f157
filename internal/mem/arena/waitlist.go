package arena

import (
	"slices"
	"sort"

	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// A Waitlist keeps things, such as freed blocks, until the work that may touch their memory has
// finished. A thing that waits for several fences is queued under only one fence at a time. A check
// of the list thus looks at the front of each timeline's queue, and not at every thing. The zero
// Waitlist is empty.
type Waitlist[T any] struct {
	queues []*queue[T]
	byLine map[*timeline.Timeline]*queue[T]
	length int
	taken  []T // scratch
}

// A queue is the things that wait for one timeline, in order of epoch.
type queue[T any] struct {
	line    *timeline.Timeline
	waiters []waiter[T]
}

type waiter[T any] struct {
	epoch uint64
	thing T
}

// Add queues a thing under the first of its fences. If there are no fences, it does nothing and
// returns false.
func (w *Waitlist[T]) Add(thing T, fences timeline.Fences) (waits bool) {
	if len(fences) == 0 {
		return false
	}
	f := fences[0]
	q := w.byLine[f.Line]
	if q == nil {
		if w.byLine == nil {
			w.byLine = map[*timeline.Timeline]*queue[T]{}
		}
		q = &queue[T]{line: f.Line}
		w.byLine[f.Line], w.queues = q, append(w.queues, q)
	}
	at := sort.Search(len(q.waiters), func(k int) bool { return q.waiters[k].epoch > f.Epoch })
	q.waiters, w.length = slices.Insert(q.waiters, at, waiter[T]{f.Epoch, thing}), w.length+1
	return true
}

// Len returns the number of things.
func (w *Waitlist[T]) Len() int { return w.length }

// All yields the things.
func (w *Waitlist[T]) All(yield func(T) bool) {
	for _, q := range w.queues {
		for _, each := range q.waiters {
			if !yield(each.thing) {
				return
			}
		}
	}
}

// Release drops the fences that ready accepts, and calls release for each thing that has no fence left. It
// gives up once it has found patience timelines busy, and the next call continues from there.
func (w *Waitlist[T]) Release(patience int, fencesOf func(T) *timeline.Fences, ready func(T, timeline.Fence) bool, release func(T)) {
	w.taken = w.taken[:0]
	w.queues = Rotate(w.queues, patience, func(q *queue[T]) (fruitful, stays bool) {
		for ; len(q.waiters) > 0 && ready(q.waiters[0].thing, timeline.Fence{Line: q.line, Epoch: q.waiters[0].epoch}); fruitful = true {
			w.taken, q.waiters = append(w.taken, q.waiters[0].thing), q.waiters[1:]
		}
		return fruitful, w.keeps(q)
	})
	w.length -= len(w.taken)
	for _, thing := range w.taken {
		fences := fencesOf(thing)
		if *fences = slices.DeleteFunc(*fences, func(f timeline.Fence) bool { return ready(thing, f) }); !w.Add(thing, *fences) {
			release(thing)
		}
	}
	clear(w.taken)
}

// Take removes and returns the things that chosen accepts, oldest first within each timeline. The
// result is valid until the next call of Take or Release.
func (w *Waitlist[T]) Take(chosen func(T) bool) []T {
	w.taken = w.taken[:0]
	w.queues = slices.DeleteFunc(w.queues, func(q *queue[T]) bool {
		q.waiters = slices.DeleteFunc(q.waiters, func(each waiter[T]) bool {
			if !chosen(each.thing) {
				return false
			}
			w.taken = append(w.taken, each.thing)
			return true
		})
		return !w.keeps(q)
	})
	w.length -= len(w.taken)
	return w.taken
}

// keeps reports whether a queue has waiters. It removes an empty queue from byLine.
func (w *Waitlist[T]) keeps(q *queue[T]) bool {
	if len(q.waiters) == 0 {
		delete(w.byLine, q.line)
	}
	return len(q.waiters) > 0
}

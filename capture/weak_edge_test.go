package capture_test

import (
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
)

// weakFollower runs a kernel on earlier, and makes later wait only until it has begun.
type weakFollower func(later, earlier alloc.Stream, kernel func())

func eachWeakEdge(t *testing.T, test func(*rig, weakFollower)) {
	for name, attributes := range map[string]func(cuda.Event) sim.LaunchAttributes{
		"launch-completion": func(e cuda.Event) sim.LaunchAttributes { return sim.LaunchAttributes{LaunchCompletion: e} },
		"programmatic":      func(e cuda.Event) sim.LaunchAttributes { return sim.LaunchAttributes{Programmatic: e} },
	} {
		t.Run(name, func(t *testing.T) {
			each(t, paged, func(r *rig) {
				d := r.Driver()
				var begun cuda.Event
				r.Must(r.Do(func() (err error) {
					begun, err = d.EventCreate(cuda.EventDisableTiming)
					return err
				}))
				defer func() { r.Must(r.Do(func() error { return d.EventDestroy(begun) })) }()
				test(r, func(later, earlier alloc.Stream, kernel func()) {
					r.do(earlier, func(raw cuda.Stream) error { return r.Device.SetNextLaunch(raw, attributes(begun)) })
					kernel()
					r.do(later, func(raw cuda.Stream) error { return d.StreamWaitEvent(raw, begun) })
				})
			})
		})
	}
}

const edgeBlock = 32 * MiB

func TestWeakEdgePassesNoMemory(t *testing.T) {
	eachWeakEdge(t, func(r *rig, followWeakly weakFollower) {
		fork := r.stream()
		r.launch(r.s, r.capture(func(*capture.Scope) {
			b := r.filled(r.s, edgeBlock, 1)
			followWeakly(fork, r.s, func() { r.Check(r.s, b, 1) })
			r.Free(b)
			r.Free(r.filled(fork, edgeBlock, 2))
			r.follow(r.s, fork)
		}))
		r.wantCost(r.pool, 2*edgeBlock, 2*edgeBlock)
	})
}

func TestFullEdgeAfterAWeakOnePassesNoMemory(t *testing.T) {
	eachWeakEdge(t, func(r *rig, followWeakly weakFollower) {
		middle, last, flag := r.stream(), r.stream(), r.filled(r.s, KiB, 3)
		r.launch(r.s, r.capture(func(*capture.Scope) {
			b := r.filled(r.s, edgeBlock, 1)
			followWeakly(middle, r.s, func() { r.Check(r.s, b, 1) })
			r.Free(b)
			r.Check(middle, flag, 3)
			r.rawFollow(last, middle)
			r.Free(r.filled(last, edgeBlock, 2))
			r.follow(r.s, last)
		}))
		r.wantCost(r.pool, 2*edgeBlock, 2*edgeBlock)
	})
}

func TestWhatAWeakPredecessorFollowedHasFinished(t *testing.T) {
	eachWeakEdge(t, func(r *rig, followWeakly weakFollower) {
		middle, last, flag := r.stream(), r.stream(), r.filled(r.s, KiB, 3)
		r.launch(r.s, r.capture(func(*capture.Scope) {
			r.Free(r.filled(r.s, edgeBlock, 1))
			r.follow(middle, r.s)
			followWeakly(last, middle, func() { r.Check(middle, flag, 3) })
			r.Free(r.filled(last, edgeBlock, 2))
			r.follow(r.s, middle)
			r.follow(r.s, last)
		}))
		r.wantCost(r.pool, edgeBlock, edgeBlock)
	})
}

func TestFullEdgeBesideAWeakOnePassesMemory(t *testing.T) {
	eachWeakEdge(t, func(r *rig, followWeakly weakFollower) {
		fork := r.stream()
		r.launch(r.s, r.capture(func(*capture.Scope) {
			b := r.filled(r.s, edgeBlock, 1)
			followWeakly(fork, r.s, func() { r.Check(r.s, b, 1) })
			r.Free(b)
			r.Free(r.filled(fork, edgeBlock, 2)) // the fork learns that the reader has only begun
			r.rawFollow(fork, r.s)
			r.Free(r.filled(fork, edgeBlock, 3), r.filled(fork, edgeBlock, 4))
			r.follow(r.s, fork)
		}))
		r.wantCost(r.pool, 2*edgeBlock, 2*edgeBlock)
	})
}

// The fork's block was last used before the fork followed a running kernel, so
// its fence ends in a weak edge. It passes only to those who follow all of it.
func TestFenceThatEndsInAWeakEdge(t *testing.T) {
	eachWeakEdge(t, func(r *rig, followWeakly weakFollower) {
		fork, flag := r.stream(), r.filled(r.s, KiB, 3)
		r.launch(r.s, r.capture(func(*capture.Scope) {
			r.follow(fork, r.s)
			b := r.filled(fork, edgeBlock, 1)
			followWeakly(fork, r.s, func() { r.Check(r.s, flag, 3) })
			r.Free(b)
			early := r.filled(r.s, edgeBlock, 2)
			r.rawFollow(r.s, fork)
			r.Free(r.filled(r.s, edgeBlock, 4), early)
		}))
		r.wantCost(r.pool, 2*edgeBlock, 2*edgeBlock)
	})
}

package capture_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/internal/graph/launch"
)

func (r *rig) calling(pool *capture.Pool, work func(alloc.Stream) error) *capture.Graph {
	r.tb.Helper()
	return r.captureIn(r.s, pool, func(c *capture.Scope) { r.Must(c.Eager(work)) })
}

func TestCyclesOfNestedLaunchesAreRefusedAtOnce(t *testing.T) {
	for _, n := range []int{1, 2, 3} {
		for _, sameStream := range []bool{true, false} {
			each(t, simAndGPU, func(r *rig) {
				var all sync.WaitGroup
				all.Add(n)
				inner, errs := make([]*capture.Graph, n), make([]error, n)
				var launches []func()
				for i := range n {
					pool, s, other := r.newPool("ring"), r.stream(), r.stream()
					inner[i] = r.hungry(r.s, pool, MiB)
					if sameStream {
						other = s
					}
					outer := r.calling(pool, func(alloc.Stream) error {
						all.Done()
						all.Wait()
						return inner[(i+1)%n].Launch(other)
					})
					launches = append(launches, func() { errs[i] = outer.Launch(s) })
				}
				began := time.Now()
				together(launches...)
				within(r, "the time taken", time.Since(began), 0, launch.Patience)
				refused := 0
				for _, err := range errs {
					if err != nil {
						r.wantError("a launch", err, alloc.ErrBusy)
						refused++
					}
				}
				equal(r, "the launches refused", refused, 1)
			})
		}
	}
}

func TestAContextEndsACycleThatCannotBeSeen(t *testing.T) {
	each(t, simAndGPU, func(r *rig) {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Millisecond)
		defer cancel()
		inner, other := r.hungry(r.s, r.pool, MiB), r.stream()
		work := func() {
			together(func() {
				r.wantError("a launch", inner.LaunchContext(ctx, other), context.DeadlineExceeded)
				r.wantError("lent work", r.pool.LendContext(ctx, other, func(*capture.Lent) error { return errBody }), context.DeadlineExceeded)
			})
		}
		r.launch(r.s, r.calling(r.pool, func(alloc.Stream) error { work(); return nil }))
		r.Must(r.pool.Lend(r.s, func(*capture.Lent) error { work(); return nil }))
		r.launch(other, inner)
	})
}

func TestLentWorkCannotLaunchFromItsPoolOnAnotherStream(t *testing.T) {
	each(t, simAndGPU, func(r *rig) {
		g, other := r.hungry(r.s, r.pool, MiB), r.stream()
		launch := func(*capture.Lent) error { return g.Launch(other) }
		r.wantError("directly", r.pool.Lend(r.s, launch), alloc.ErrBusy)
		r.wantError("in another pool's lent work", r.pool.Lend(r.s, func(*capture.Lent) error {
			return r.newPool("other").Lend(r.stream(), launch)
		}), alloc.ErrBusy)
	})
}

func TestNestedLaunchWaitsForAnUnrelatedOne(t *testing.T) {
	each(t, simAndGPU, func(r *rig) {
		inside, other := make(chan struct{}), r.stream()
		inner := r.hungry(r.s, r.pool, MiB)
		slow := r.calling(r.pool, func(alloc.Stream) error {
			close(inside)
			time.Sleep(20 * time.Millisecond)
			return nil
		})
		outer := r.calling(r.newPool("outer"), inner.Launch)
		together(func() { r.launch(other, slow) }, func() { <-inside; r.launch(r.s, outer) })
	})
}

func TestOtherCallsNestedInALaunch(t *testing.T) {
	each(t, paged, func(r *rig) {
		ctx, unrelated := context.Background(), r.newPool("unrelated")
		sibling := r.hungry(r.s, r.pool, MiB)
		var made *capture.Graph
		r.launch(r.s, r.calling(r.pool, func(s alloc.Stream) error {
			r.wantError("Sleep", r.pool.Sleep(ctx, alloc.KeepContents), alloc.ErrBusy)
			r.wantError("closing the allocator", r.Close(), alloc.ErrBusy)
			made = r.hungry(s, r.pool, 32*MiB)
			r.wantError("launching what was just captured", made.Launch(s), alloc.ErrBusy)
			return errors.Join(unrelated.Sleep(ctx, alloc.KeepContents), unrelated.Wake(), sibling.Close(), r.pool.Close())
		}))
		r.launch(r.s, made)
	})
}

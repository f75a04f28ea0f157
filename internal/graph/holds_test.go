package graph_test

import (
	"context"
	"log/slog"
	"testing"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/graph"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/lease"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

func open(t *testing.T) (*core.Allocator, *sim.Driver) {
	d := sim.New(sim.Config{})
	a := must(core.Open(core.Config{Driver: d, Log: slog.New(slog.DiscardHandler)}))
	t.Cleanup(func() { must(a.Close(context.Background())) })
	return a, d
}

func TestEachHoldEndsOnce(t *testing.T) {
	a, _ := open(t)
	s := must(a.Heap().Lease(t.Context(), lease.Options{}))
	var ledger graph.Ledger
	var freed []heap.Block
	for size := int64(1 << 10); size <= 8<<10; size *= 2 {
		b := must(s.Alloc(size))
		must(0, b.With(func(c *heap.Cache, i blocks.Index) error {
			freed = append(freed, heap.Block{Cache: c, Index: i})
			ledger.Freeing(b, heap.Block{Cache: c, Index: i})
			return nil
		}))
		must(0, b.Free())
	}
	cache := freed[0].Cache
	wantHeld := func(when string, dropped []heap.Block, kib int64) {
		graph.LetGo(dropped, nil)
		cache.Exclusive(func() {
			if _, held := cache.Parked(); held != kib<<10 {
				t.Errorf("%s, %d bytes are held, want %d KiB", when, held, kib)
			}
		})
	}
	cache.Exclusive(func() { ledger.Hold(freed[0]) })
	wantHeld("at first", nil, 1+2+4+8)
	wantHeld("with the first three judged", ledger.Judge([]bool{false, false, true}), 1+4+8)
	wantHeld("after the piece", ledger.EndPiece(), 1)
	wantHeld("at the end", ledger.Close(), 0)
}

type launcher struct{ line *timeline.Timeline }

func (l launcher) Launches() timeline.Fences { return timeline.Fences{l.line.Now()} }

func TestKeepersDelayReuseUntilTheirLaunchesEnd(t *testing.T) {
	a, d := open(t)
	s, launching := must(a.Heap().Lease(t.Context(), lease.Options{})), must(a.Heap().Lease(t.Context(), lease.Options{}))
	h := a.Heap()
	g := launcher{launching.Entry().Line}
	wantWait := func(when string, want bool) {
		var pending int64
		b := must(s.Alloc(1 << 20))
		var cache *heap.Cache
		must(0, b.With(func(c *heap.Cache, _ blocks.Index) error { cache = c; return nil }))
		cache.Exclusive(func() { cache.Drain(); pending, _ = cache.Parked() })
		must(0, b.Free())
		cache.Exclusive(func() {
			if now, _ := cache.Parked(); (now > pending) != want {
				t.Errorf("%s, the pending bytes went from %d to %d", when, pending, now)
			}
		})
	}
	var resume func()
	must(0, launching.Do(func(raw cuda.Stream) error { resume = d.Hold(raw); return nil }))
	wantWait("with no graph", false)
	h.Inspect(func(st *heap.State) { st.AddKeeper(h.DefaultPool(), g) })
	wantWait("with a graph", true)
	h.Inspect(func(st *heap.State) { st.RemoveKeeper(h.DefaultPool(), g, g.Launches()) })
	wantWait("with its launch still queued", true)
	resume()
	must(0, launching.Sync(context.Background()))
	wantWait("once that has finished", false)
}

package core_test

import (
	"strings"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/testing/testalloc"
	"github.com/gpumem/gpumem/snapshot"
)

const mib = testalloc.MiB

func TestEveryReservedByteIsInOneSum(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{Lazy: true}, alloc.Config{})
	s, other := f.Lease(), f.Lease()
	live, pending, held := f.Alloc(s, 4*mib), f.Alloc(s, 8*mib), f.Alloc(s, 16*mib)
	pool, err := capture.NewPool(f.Allocator, "graphs")
	f.Must(err)
	_, err = capture.Run(t.Context(), s, pool, func(*capture.Scope) error {
		f.Fill(s, held, 1)
		f.Churn(s, 32*mib)
		return nil
	})
	f.Must(err)
	f.Churn(s, 64*mib)
	f.Fill(other, pending, 1)
	f.Free(pending, held)
	got := f.Stats()
	testalloc.Equal(t, "live, pending, held and scratch", [4]int64{got.Live, got.Pending, got.Held, got.Scratch}, [4]int64{4 * mib, 8 * mib, 16 * mib, 32 * mib})
	testalloc.Equal(t, "the sum", got.Live+got.Pending+got.Held+got.Scratch+got.Cached, got.Reserved)
	testalloc.Equal(t, "the snapshot's sum", f.Snapshot().All().Reserved(), got.Reserved)
	f.Free(live)
}

func TestCheckNoticesAWrongCounter(t *testing.T) {
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{})
	f.Churn(f.Lease(), mib)
	pool, err := f.NewPool("miscounted")
	f.Must(err)
	b, err := pool.Alloc(f.Lease(), mib)
	f.Must(err)
	defer f.Free(b)
	var account *pages.Account
	f.Must(heap.Buffer(b).With(func(c *heap.Cache, _ blocks.Index) error { account = c.Account; return nil }))
	account.Add(mib)
	if err := f.Core.Check(); err == nil || !strings.Contains(err.Error(), "reserved") {
		t.Errorf("got %v", err)
	}
	account.Add(-mib)
}

func TestHistoryIsOfTheSnapshotsInstantThoughHitsGoOn(t *testing.T) {
	const events = 1000
	f := testalloc.OpenParts(t, sim.Config{}, alloc.Config{History: events})
	s := f.Lease()
	hits := func(size int64) {
		for range 2 * events {
			f.Free(f.Alloc(s, size))
		}
	}
	hits(256)
	var finish func() *snapshot.Snapshot
	f.Heap.Inspect(func(st *heap.State) { finish = st.BeginSnapshot(nil) })
	hits(512) // enough to reuse every chunk of the log
	history := finish().History
	testalloc.Equal(t, "events", len(history), events)
	for _, e := range history {
		if e.Size != 256 {
			t.Fatalf("a later event is in the snapshot: %+v", e)
		}
	}
}

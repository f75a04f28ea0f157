package alloc_test

import (
	"fmt"
	"reflect"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// takeSites returns the site of each block, and clears its number.
func takeSites(s *snapshot.Snapshot) (sites []snapshot.Site) {
	for _, seg := range s.Segments {
		for i, b := range seg.Blocks {
			if b.Site != 0 {
				sites, seg.Blocks[i].Site = append(sites, s.Sites[b.Site]), 0
			}
		}
	}
	return sites
}

func TestSnapshotOfAgreesWithSnapshot(t *testing.T) {
	f := openSim(t, sim.Config{}, alloc.Config{Stacks: alloc.AllStacks, History: 100})
	s, other := f.Lease(), f.Lease()
	named, plain, graphs := f.pool("named"), f.pool("plain", alloc.PlainSegments()), f.graphPool()
	live := append(f.scatter(s, 3, 70*MiB), f.Alloc(s, 150*MiB), f.allocIn(plain, s, MiB))
	for i, size := range []int64{1, KiB, 3 * MiB, 40 * MiB} {
		live = append(live, f.allocIn(named, s, size), f.allocIn(named, other, size), f.Alloc(other, size))
		f.Must(live[len(live)-2].SetLabel(fmt.Sprint("label ", i)))
	}
	for range 2 {
		g := f.capture(s, graphs, func() { f.churn(s, 20*MiB); live = append(live, f.Alloc(s, MiB)) })
		defer func() { f.Must(g.Close()) }()
	}
	defer f.Free(live...)
	f.Must(f.Reserve(f.Stats().Reserved + 64*MiB))

	ids := []pools.ID{graphs.ID(), pools.Default, plain.ID(), named.ID()}
	for _, id := range ids {
		got, want := f.SnapshotOf(id), f.Snapshot().Only(id)
		f.Must(got.Validate())
		if !reflect.DeepEqual(takeSites(got), takeSites(want)) || !reflect.DeepEqual(got.Segments, want.Segments) ||
			!reflect.DeepEqual(got.Pools, want.Pools) || fmt.Sprint(got.Graphs) != fmt.Sprint(want.Graphs) || len(got.History) > 0 {
			t.Errorf("pool %v: got %+v, want %+v", id, got, want)
		}
	}
	all := f.SnapshotOf(append(ids, named.ID(), named.ID()+1000)...)
	f.Must(all.Validate())
	equal(t, "the usage of all pools, one of them twice and one unknown", all.All().Usage(), f.Snapshot().All().Usage())
	equal(t, "the segments of no pool", len(f.SnapshotOf().Segments), 0)
}

// manyPools makes pools with a graph and a labelled buffer each, and returns the last.
func (f fixture) manyPools(n int) (last pools.ID) {
	s := f.Lease()
	for i := range n {
		pool := f.graphPool()
		var b alloc.Buffer
		g, err := capture.Run(f.tb.Context(), s, pool, func(*capture.Scope) error { b = f.Alloc(s, KiB); return b.SetLabel(fmt.Sprint(i)) })
		f.Must(err)
		f.tb.Cleanup(func() { f.Free(b); f.Must(g.Close()) })
		last = pool.ID()
	}
	return last
}

func TestSnapshotOfDoesNotGrowWithOtherPools(t *testing.T) {
	garbage := func(pools int) int64 {
		f := openSim(t, sim.Config{}, alloc.Config{})
		id := f.manyPools(pools)
		equal(t, "the pool's live bytes", f.SnapshotOf(id).All().Usage().Live, KiB)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for range 100 {
			f.SnapshotOf(id)
		}
		runtime.ReadMemStats(&after)
		return int64(after.TotalAlloc - before.TotalAlloc)
	}
	atMost(t, "Go memory taken beside 200 pools", garbage(200), garbage(2)*3/2)
}

func BenchmarkSnapshotOf(b *testing.B) {
	for _, n := range []int{20, 2000} {
		b.Run(fmt.Sprint(n, " pools"), func(b *testing.B) {
			f := openSim(b, sim.Config{}, alloc.Config{})
			id := f.manyPools(n)
			for b.Loop() {
				f.SnapshotOf(id)
			}
		})
	}
}

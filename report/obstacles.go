package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/report/internal/naming"
	"github.com/gpumem/gpumem/snapshot"
)

// obstacles returns what keeps memory from being released, with the largest first.
func (d *device) obstacles() []snapshot.Obstacle {
	return d.joinedByPlace(d.scratchOnHungriest(d.memory.Obstacles()))
}

// siteOf returns the site of an obstacle's buffers, or where its graph began.
func (d *device) siteOf(o snapshot.Obstacle) snapshot.Site {
	if i := slices.IndexFunc(d.whole.Graphs, func(g snapshot.Graph) bool { return g.ID == o.Graph }); i >= 0 {
		return origin(d.whole.Graphs[i])
	}
	return d.whole.Site(o.Site)
}

func (d *device) obstacleTable(rows int) table {
	t := newTable("obstacles", "What keeps memory from being released", ">Kept", "Pool", "Reason", "Site")
	for _, o := range first(&t, d.obstacles(), rows, "row", snapshot.Obstacle.Kept) {
		site := d.siteOf(o)
		if w := reasonWords[o.Reason]; !slices.Contains(t.Words, w) {
			t.Words = append(t.Words, w)
		}
		t.addSite(site, about(site.Estimated)+Size(o.Kept()), d.poolTitle(o.Pool), reason(o), d.siteName(site))
	}
	if len(t.Rows) == 0 {
		t.note("Nothing: all that is free can be given back to the driver.")
	} else {
		t.note("Kept is what the driver could have back without these blocks, not counting live buffers of open pools.")
	}
	if slices.ContainsFunc(d.part.Pools, func(p snapshot.Pool) bool { return p.Torch != nil && p.ID != pools.Default }) {
		t.note("PyTorch also keeps a private pool's idle segments for as long as the pool is in use.")
	}
	return t
}

// joinedByPlace merges the obstacles whose sites have the same name, and puts the largest first.
func (d *device) joinedByPlace(obstacles []snapshot.Obstacle) (joined []snapshot.Obstacle) {
	type key struct {
		snapshot.Obstacle
		place naming.ID
	}
	places := map[key]int{}
	for _, o := range obstacles {
		k := key{snapshot.Obstacle{Reason: o.Reason, Pool: o.Pool, Graph: o.Graph}, d.placeOf[o.Site]}
		i, seen := places[k]
		if !seen {
			places[k], joined = len(joined), append(joined, o)
			continue
		}
		all := &joined[i]
		all.Buffers, all.Bytes, all.Idle = all.Buffers+o.Buffers, all.Bytes+o.Bytes, all.Idle+o.Idle
		if d.whole.Site(o.Site).Estimated {
			all.Site = o.Site
		}
	}
	slices.SortStableFunc(joined, func(a, b snapshot.Obstacle) int { return cmp.Compare(b.Kept(), a.Kept()) })
	return joined
}

// scratchOnHungriest attributes each pool's scratch to the graph that needs the most of it. The pool's graphs
// share the scratch, so closing any other graph would release nothing.
func (d *device) scratchOnHungriest(obstacles []snapshot.Obstacle) []snapshot.Obstacle {
	hungriest := map[pools.ID]snapshot.Graph{}
	for _, g := range d.whole.Graphs {
		if g.Shared > hungriest[g.Pool].Shared {
			hungriest[g.Pool] = g
		}
	}
	for i, o := range obstacles {
		if g, shared := hungriest[o.Pool]; shared && o.Reason == snapshot.GraphScratch {
			obstacles[i].Graph = g.ID
		}
	}
	return obstacles
}

// reasonWords has the word that each reason's text uses.
var reasonWords = [...]word{
	snapshot.Neighbor: stranded, snapshot.Survivor: live, snapshot.PendingWork: pending, snapshot.HeldByGraph: held, snapshot.GraphScratch: scratch,
}

func reason(o snapshot.Obstacle) string {
	buffers := fmt.Sprintf("%s in %s", Size(o.Bytes), plural(o.Buffers, "buffer"))
	if o.Buffers == 1 {
		buffers = fmt.Sprintf("%s at %#x", Size(o.Bytes), o.Addr)
	}
	return [...]string{
		snapshot.Neighbor:     "stranded by live " + buffers,
		snapshot.Survivor:     "pool is closed, but still live: " + buffers,
		snapshot.PendingWork:  "pending on another stream: " + buffers,
		snapshot.HeldByGraph:  "held by a graph: " + buffers,
		snapshot.GraphScratch: "scratch of the pool's graphs",
	}[o.Reason]
}

package metrics

import (
	"sync"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// The bounds on the pools' series. Prometheus keeps every series that it has seen,
// so a name that has had one keeps its place for good.
const (
	// earlyNames get a series at once. A later name gets one, up to mostNames, when a
	// pool has had it for lastingScrapes, so that short-lived pools cannot use them up.
	earlyNames     = 128
	mostNames      = 256
	lastingScrapes = 4
	otherName      = "(other)"
)

// series is the labels under which pools are added up.
type series struct {
	name string
	kind snapshot.PoolKind
}

// poolSeries sorts pools into a bounded number of series.
type poolSeries struct {
	mu sync.Mutex // guards the fields below
	// counters has the counts of each series, with those of its pools that are gone.
	counters map[series]map[string]int64
	seen     map[pools.ID]seenPool // at the last scrape
}

type seenPool struct {
	snapshot.PoolStats
	scrapes int
}

// scrape returns the value of each of poolFields for each series that has a pool. It
// calls stats under the lock, so that overlapping scrapes cannot make a counter fall.
func (s *poolSeries) scrape(stats func() snapshot.Stats) (snapshot.Stats, map[series][]int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := stats()
	values, seen := map[series][]int64{}, make(map[pools.ID]seenPool, len(now.Pools))
	for _, p := range now.Pools {
		before := s.seen[p.ID]
		seen[p.ID] = seenPool{p, before.scrapes + 1}
		in := s.seriesOf(seen[p.ID])
		if values[in] == nil {
			values[in] = make([]int64, len(poolFields))
		}
		for i, f := range poolFields {
			if f.isCounter() {
				s.counters[in][f.name] += max(0, f.read(&p)-f.read(&before.PoolStats))
				values[in][i] = s.counters[in][f.name]
			} else {
				values[in][i] += f.read(&p)
			}
		}
	}
	s.seen = seen
	return now, values
}

func (s *poolSeries) seriesOf(p seenPool) series {
	in := series{labelValue(p.Name), p.Kind}
	if s.counters[in] == nil && len(s.counters) >= earlyNames && (p.scrapes < lastingScrapes || len(s.counters) >= mostNames) {
		in.name = otherName
	}
	if s.counters[in] == nil {
		s.counters[in] = map[string]int64{}
	}
	return in
}

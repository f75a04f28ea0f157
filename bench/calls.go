package main

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
)

// measureAll measures the churns in turn, and then calls others, in each round.
func (b *bench) measureAll(churns []churn, others func()) ([]figures, error) {
	best := make([]figures, len(churns))
	for i := range best {
		best[i] = figures{}
	}
	for range b.Rounds {
		for i, c := range churns {
			round, err := c.measure(b.driver, b.pairs)
			if err != nil {
				return nil, err
			}
			best[i].keepLeast(round)
		}
		others()
	}
	return best, nil
}

// calls compares single calls, goroutines and snapshots with PyTorch's.
func (b *bench) calls() error {
	const many, thousand = 8, 1000
	lives := []int{1, thousand, 100 * thousand}
	var churns []churn
	for _, live := range lives {
		churns = append(churns, churn{live: live, goroutines: 1}, churn{live: live, goroutines: 1, byAddress: true})
	}
	torch := figures{}
	ours, err := b.measureAll(append(churns, churn{live: thousand, goroutines: many}), func() {
		micro := &peer{name: "PyTorch", argument: "micro"}
		torch.keepLeast(b.ask(micro, ""))
		b.stop(micro)
	})
	if err != nil {
		return err
	}
	torchPair := func(live, threads int) float64 { return torch.get(fmt.Sprintf("pair_ns_%d_%d", live, threads)) }

	pairs := [][]string{{"Live blocks", "gpumem", "By address", "PyTorch", "PyTorch ÷ gpumem", "PyTorch ÷ by address", "Go allocations a pair", "Cache misses in all"}}
	snapshots := [][]string{{"Live blocks", "gpumem", "PyTorch", "PyTorch ÷ gpumem"}}
	var alone float64
	for i, live := range lives {
		label, byValue, byAddress, theirs := cell(float64(live)), ours[2*i], ours[2*i+1], torchPair(live, 1)
		pairs = append(pairs, append(row(label, byValue[pairTime], byAddress[pairTime], theirs),
			ratio(theirs/byValue[pairTime]), ratio(theirs/byAddress[pairTime]), cell(byValue[goAllocs]), cell(byValue[misses])))
		if live > 1 {
			mine, theirs := byValue[snapshotTime], torch.get(fmt.Sprint("snapshot_ns_", live))
			snapshots = append(snapshots, append(row(label, mine/1e3, theirs/1e3), ratio(theirs/mine)))
		}
		if live == thousand {
			alone = byValue[pairTime]
		}
	}
	scaling := func(name string, one, each float64) []string {
		return append(row(name, 1e3/one, many*1e3/each), ratio(many*one/each))
	}
	return errors.Join(
		b.table("Nanoseconds to free one block and allocate one", pairs),
		b.table("Million pairs a second, with a stream and 1,000 live blocks for each thread", [][]string{
			{"Allocator", "1 thread", "8 threads", "8 ÷ 1"},
			scaling("gpumem", alone, ours[len(churns)][pairTime]),
			scaling("PyTorch", torchPair(thousand, 1), torchPair(thousand, many)),
		}),
		b.table("Microseconds for a snapshot", snapshots),
	)
}

// observers compares the cost of history and stacks with that of neither.
func (b *bench) observers() error {
	const events = 100_000
	settings := []struct {
		name   string
		config alloc.Config
	}{
		{"neither", alloc.Config{}},
		{"history of 100,000 events", alloc.Config{History: events}},
		{"sampled stacks", alloc.Config{Stacks: alloc.SampledStacks}},
		{"history and sampled stacks", alloc.Config{History: events, Stacks: alloc.SampledStacks}},
	}
	var churns []churn
	for _, s := range settings {
		churns = append(churns, churn{live: 1, goroutines: 1, config: s.config}, churn{live: 1000, goroutines: 1, config: s.config})
	}
	ours, err := b.measureAll(churns, func() {})
	if err != nil {
		return err
	}
	rows := [][]string{{"Recording", "1 live block", "÷ neither", "1,000 live blocks", "÷ neither"}}
	for i, s := range settings {
		cells := []string{s.name}
		for j := range 2 {
			took := ours[2*i+j][pairTime]
			cells = append(cells, cell(took), ratio(took/ours[j][pairTime]))
		}
		rows = append(rows, cells)
	}
	return b.table("Nanoseconds to free one block and allocate one, while recording", rows)
}

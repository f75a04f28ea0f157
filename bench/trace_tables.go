package main

import (
	"math"
	"slices"
)

// across returns a figure of gpumem and then of each peer.
func (c contest) across(name string) []float64 {
	values := []float64{c.ours.get(name)}
	for _, p := range c.peers {
		values = append(values, p.get(name))
	}
	return values
}

// cells returns a cell for gpumem and for each peer, with the named figures side by side.
func (c contest) cells(names ...string) (cells []string) {
	for _, side := range append([]figures{c.ours}, c.peers...) {
		var values []float64
		for _, name := range names {
			values = append(values, side.get(name))
		}
		cells = append(cells, sideBySide(cell, values...))
	}
	return cells
}

func sideNames() []string {
	names := []string{"gpumem"}
	for _, p := range replayPeers() {
		names = append(names, p.name)
	}
	return names
}

// summed reports whether the group has a row of its own after its traces.
func (g group) summed() bool { return g.name != "" && len(g.contests) > 1 }

func (b *bench) timeTable(groups []group) error {
	times := []string{warm, cold, secondHalf}
	rows := [][]string{slices.Concat([]string{"Trace", "Calls"}, sideNames(), []string{"Fastest peer ÷ gpumem"})}
	for _, g := range groups {
		means := slices.Repeat([]float64{1}, len(times))
		for _, c := range g.contests {
			speedups := make([]float64, len(times))
			for i, name := range times {
				sides := c.across(name)
				speedups[i] = slices.Min(sides[1:]) / sides[0]
				means[i] *= math.Pow(speedups[i], 1/float64(len(g.contests)))
			}
			rows = append(rows, slices.Concat(row(c.name, float64(c.trace.Calls())), c.cells(times...), []string{sideBySide(ratio, speedups...)}))
		}
		if g.summed() {
			summary := make([]string, len(rows[0]))
			summary[0], summary[len(summary)-1] = "geometric mean of "+g.name, sideBySide(ratio, means...)
			rows = append(rows, summary)
		}
	}
	return b.table("Nanoseconds a call: a repeated pass / a whole first pass / its second half", rows)
}

func (b *bench) latencyTable(groups []group) error {
	rows := [][]string{append([]string{"Trace"}, sideNames()...)}
	for _, g := range groups {
		for _, c := range g.contests {
			rows = append(rows, append([]string{c.name}, c.cells(p999, slowest)...))
		}
	}
	return b.table("Microseconds for one call in a first pass: the 99.9th percentile / the slowest", rows)
}

func (b *bench) wasteTable(groups []group) error {
	rows := [][]string{slices.Concat([]string{"Trace", "Live"}, sideNames(),
		[]string{"Best peer", "gpumem, all passes", "gpumem, all passes, busy", "gpumem's driver memory calls in the last pass"})}
	for _, g := range groups {
		totals := make([]float64, len(rows[0])-1)
		for _, c := range g.contests {
			live, peaks := float64(c.trace.PeakLive())/mib, c.across(coldReserved)
			values := []float64{math.Round(live)}
			for _, peak := range append(peaks, slices.Min(peaks[1:]), c.ours[reserved], c.busy[reserved]) {
				values = append(values, math.Round(peak-live))
			}
			values = append(values, c.ours[lastCalls])
			for i, value := range values {
				totals[i] += value
			}
			rows = append(rows, row(c.name, values...))
		}
		if g.summed() {
			rows = append(rows, row("total of "+g.name, totals...))
		}
	}
	return b.table("MiB of waste, in a first pass unless the column says otherwise", rows)
}

func (b *bench) graphTable(contests []contest) error {
	rows := [][]string{slices.Concat([]string{"Trace", "Live"}, sideNames()[:1+torchModes], []string{"gpumem's ms a capture"})}
	for _, c := range contests {
		live := float64(c.trace.GraphPeakLive()) / mib
		rows = append(rows, row(c.name, slices.Concat([]float64{live}, c.across(graphPool), []float64{c.ours[perCapture]})...))
	}
	return b.table("MiB in the graph pool", rows)
}

package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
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

// ranByAll returns the contests that a total or a mean counts: those in which every allocator replayed the trace.
// The label gives their number and names the traces left out. A peer that replayed no trace at all,
// as with --no-peers, leaves none out.
func ranByAll(contests []contest) (counted []contest, label string) {
	var leftOut []string
	for _, c := range contests {
		missed := false
		for peer, result := range c.peers {
			replayed := func(other contest) bool { return len(other.peers[peer]) > 0 }
			missed = missed || len(result) == 0 && slices.ContainsFunc(contests, replayed)
		}
		if missed {
			leftOut = append(leftOut, c.name)
		} else {
			counted = append(counted, c)
		}
	}
	if leftOut == nil {
		return counted, fmt.Sprint("all ", len(counted))
	}
	return counted, fmt.Sprintf("%d, without %s", len(counted), strings.Join(leftOut, ", "))
}

// speedups returns, for each named time, the fastest peer's time divided by gpumem's.
func (c contest) speedups(times []string) (ratios []float64) {
	for _, name := range times {
		sides := c.across(name)
		ratios = append(ratios, slices.Min(sides[1:])/sides[0])
	}
	return ratios
}

func (b *bench) timeTable(contests []contest) error {
	times := []string{warm, cold, secondHalf}
	rows := [][]string{slices.Concat([]string{"Trace", "Calls"}, sideNames(), []string{"Fastest peer ÷ gpumem"})}
	for _, c := range contests {
		rows = append(rows, slices.Concat(row(c.name, float64(c.trace.Calls())), c.cells(times...), []string{sideBySide(ratio, c.speedups(times)...)}))
	}
	if counted, label := ranByAll(contests); len(counted) > 1 {
		means := slices.Repeat([]float64{1}, len(times))
		for _, c := range counted {
			for i, speedup := range c.speedups(times) {
				means[i] *= math.Pow(speedup, 1/float64(len(counted)))
			}
		}
		summary := make([]string, len(rows[0]))
		summary[0], summary[len(summary)-1] = "geometric mean of "+label, sideBySide(ratio, means...)
		rows = append(rows, summary)
	}
	return b.table("Nanoseconds a call: a repeated pass / a whole first pass / its second half", rows)
}

func (b *bench) latencyTable(contests []contest) error {
	rows := [][]string{append([]string{"Trace"}, sideNames()...)}
	for _, c := range contests {
		rows = append(rows, append([]string{c.name}, c.cells(p999, slowest)...))
	}
	return b.table("Microseconds for one call in a first pass: the 99.9th percentile / the slowest", rows)
}

// waste returns the contest's row of the waste table. The values are rounded, so that the printed rows add up to the total.
func (c contest) waste() []float64 {
	live, peaks := float64(c.trace.PeakLive())/mib, c.across(coldReserved)
	values := []float64{math.Round(live)}
	for _, peak := range append(peaks, slices.Min(peaks[1:]), c.ours[reserved], c.busy[reserved]) {
		values = append(values, math.Round(peak-live))
	}
	return append(values, c.ours[lastCalls])
}

func (b *bench) wasteTable(contests []contest) error {
	rows := [][]string{slices.Concat([]string{"Trace", "Live"}, sideNames(),
		[]string{"Best peer", "gpumem, all passes", "gpumem, all passes, busy", "gpumem's driver memory calls in the last pass"})}
	for _, c := range contests {
		rows = append(rows, row(c.name, c.waste()...))
	}
	if counted, label := ranByAll(contests); len(counted) > 1 {
		totals := make([]float64, len(rows[0])-1)
		for _, c := range counted {
			for i, value := range c.waste() {
				totals[i] += value
			}
		}
		rows = append(rows, row("total of "+label, totals...))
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

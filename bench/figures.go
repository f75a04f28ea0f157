package main

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// figures are the results of one side, by name, over the rounds so far.
type figures map[string]float64

// keepLeast merges one round's figures.
func (f figures) keepLeast(round figures) {
	for name, value := range round {
		if old, seen := f[name]; !seen || value < old {
			f[name] = value
		}
	}
}

// get returns NaN for a figure that was not measured. Arithmetic carries that
// through to a cell's dash.
func (f figures) get(name string) float64 {
	if value, measured := f[name]; measured {
		return value
	}
	return math.NaN()
}

// cell shows about three digits.
func cell(value float64) string {
	switch size := math.Abs(value); {
	case math.IsNaN(value):
		return "-"
	case size >= 100 || value == math.Trunc(value):
		return humanize.Comma(int64(math.Round(value)))
	case size >= 10:
		return strconv.FormatFloat(value, 'f', 1, 64)
	}
	return strconv.FormatFloat(value, 'f', 2, 64)
}

func ratio(value float64) string {
	if math.IsNaN(value) {
		return "-"
	}
	return strconv.FormatFloat(value, 'f', 2, 64) + "x"
}

func row(label string, values ...float64) []string {
	cells := []string{label}
	for _, value := range values {
		cells = append(cells, cell(value))
	}
	return cells
}

// sideBySide shows several values in one cell.
func sideBySide(show func(float64) string, values ...float64) string {
	var parts []string
	for _, value := range values {
		parts = append(parts, show(value))
	}
	if !slices.ContainsFunc(values, func(value float64) bool { return !math.IsNaN(value) }) {
		return parts[0]
	}
	return strings.Join(parts, " / ")
}

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)/2]
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

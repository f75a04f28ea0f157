package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/gpumem/gpumem/report"
	"github.com/gpumem/gpumem/trace"
)

// replayed is a finished replay.
type replayed struct {
	trace    *trace.Trace
	original *trace.Original // nil unless the trace is a snapshot's history
	retried  *trace.Retried  // nil unless that history has a failure
	device   replayDevice
	result   *trace.Result
	latency  trace.Latency // zero unless it was measured
}

// replaySummary is the object that --json prints.
type replaySummary struct {
	Driver            string           `json:"driver"`
	Device            string           `json:"device"`
	Verified          bool             `json:"verified"`
	Busy              bool             `json:"busy"`
	UndeclaredUses    bool             `json:"undeclared_uses,omitzero"`
	UpperBound        bool             `json:"upper_bound,omitzero"`
	Calls             int              `json:"calls"`
	PeakLive          int64            `json:"peak_live_bytes"`
	PeakReserved      int64            `json:"peak_reserved_bytes"`
	PeakHost          int64            `json:"peak_host_bytes"`
	ColdPeakReserved  int64            `json:"cold_peak_reserved_bytes"`
	GraphPeakLive     int64            `json:"graph_pool_peak_live_bytes"`
	GraphPeakReserved int64            `json:"graph_pool_peak_reserved_bytes"`
	ColdMS            float64          `json:"cold_ms"`
	ColdNS            float64          `json:"cold_ns_per_call"`
	SecondHalfNS      float64          `json:"cold_second_half_ns_per_call"`
	P999              time.Duration    `json:"cold_p999_call_ns,omitzero"`
	Slowest           time.Duration    `json:"cold_slowest_call_ns,omitzero"`
	WarmNS            float64          `json:"warm_ns_per_call"`
	MemoryCalls       []int64          `json:"driver_memory_calls"`
	Captures          int              `json:"captures"`
	CaptureMS         float64          `json:"ms_per_capture"`
	Original          *originalSummary `json:"original,omitempty"`
	FailedRequest     *retrySummary    `json:"failed_request,omitempty"`
}

type retrySummary struct {
	Bytes  int64 `json:"bytes"`
	Limit  int64 `json:"limit_bytes,omitzero"`
	Served *bool `json:"served,omitzero"` // nil if there is no limit to judge by
}

type originalSummary struct {
	Allocator      string `json:"allocator"`
	PeakReserved   int64  `json:"peak_reserved_bytes"`
	EarlierBuffers int    `json:"earlier_buffers"`
	EarlierGraphs  bool   `json:"earlier_graphs"`
}

func (c *replayCmd) summarize(r replayed) replaySummary {
	const millisecond = float64(time.Millisecond)
	cold := r.result.Passes[0]
	s := replaySummary{
		Driver: r.device.name, Device: r.result.Device, Verified: c.Verify, Busy: c.Busy, UndeclaredUses: c.UndeclaredUses, Calls: r.trace.Calls(),
		PeakLive: r.trace.PeakLive(), GraphPeakLive: r.trace.GraphPeakLive(), ColdPeakReserved: cold.PeakReserved,
		ColdMS: float64(cold.Time) / millisecond, WarmNS: r.result.WarmNanoseconds(), Captures: len(cold.Captures),
		P999: r.latency.P999, Slowest: r.latency.Slowest,
	}
	s.ColdNS, s.SecondHalfNS = r.result.ColdNanoseconds()
	s.PeakReserved, s.GraphPeakReserved = r.result.PeakReserved()
	for _, pass := range r.result.Passes {
		s.MemoryCalls, s.PeakHost = append(s.MemoryCalls, pass.MemoryCalls), max(s.PeakHost, pass.PeakHost)
	}
	for _, took := range cold.Captures {
		s.CaptureMS += float64(took) / millisecond / float64(s.Captures)
	}
	if o := r.original; o != nil {
		s.Original = &originalSummary{"gpumem", o.PeakReserved, o.EarlierBuffers, o.EarlierGraphs}
		if o.PyTorch {
			s.Original.Allocator, s.UndeclaredUses, s.UpperBound = "PyTorch", true, true
		}
	}
	if f := r.retried; f != nil {
		s.FailedRequest = &retrySummary{Bytes: f.Size, Limit: f.Limit}
		if f.Limit > 0 {
			s.FailedRequest.Served = &f.Served
		}
	}
	return s
}

func (c *replayCmd) describeRetry(r *trace.Retried) string {
	size, within := report.Size(r.Size), "the "+report.Size(r.Limit)+" that the recorded run had"
	if c.Limit > 0 {
		within = "the limit of " + report.Size(r.Limit)
	}
	if c.Spill > 0 {
		within += " and " + report.Size(int64(c.Spill)) + " of spill"
	}
	switch {
	case r.Limit == 0:
		return size + ", under a limit that a replay cannot know: give --limit to see whether gpumem serves it"
	case r.Served:
		return size + ", which gpumem serves within " + within
	}
	return size + ", which gpumem cannot serve either within " + within
}

func (c *replayCmd) print(w io.Writer, r replayed) error {
	s := c.summarize(r)
	if c.JSON {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(s)
	}
	var table strings.Builder
	row := func(label, format string, args ...any) {
		fmt.Fprintf(&table, "%-21s%s\n", label, fmt.Sprintf(format, args...))
	}
	if s.Driver == "sim" {
		row("driver", "sim: the simulated device, whose times are not a GPU's")
	} else {
		row("driver", "cuda: %s", s.Device)
	}
	if r.device.noGPU != nil {
		row("no GPU", "%v", r.device.noGPU)
	}
	row("calls in a pass", "%s", humanize.Comma(int64(s.Calls)))
	row("peak live", "%s", report.Size(s.PeakLive))
	if s.PeakHost > 0 {
		row("peak reserved", "%s, and %s more on the host", report.Size(s.PeakReserved), report.Size(s.PeakHost))
	} else {
		row("peak reserved", "%s", withWaste(s.PeakReserved, s.PeakLive))
	}
	if s.UpperBound {
		row("", "an upper bound: the history does not say when the program waited for the device, so memory stays with its stream")
	}
	if o := s.Original; o != nil {
		row(o.Allocator+" reserved", "%s, in the recorded run", withWaste(o.PeakReserved, s.PeakLive-r.original.Unserved))
		if r.retried != nil {
			row("failed request", "%s", c.describeRetry(r.retried))
		}
		if o.EarlierBuffers > 0 {
			row("older buffers", "%s were live when the history began, and are allocated first", humanize.Comma(int64(o.EarlierBuffers)))
		}
		if o.EarlierGraphs {
			row("older graphs", "were captured before the history began: only the recorded run has their scratch")
		}
	}
	if s.Captures > 0 {
		row("graph pools", "%s live, %s reserved", report.Size(s.GraphPeakLive), report.Size(s.GraphPeakReserved))
		row("captures", "%d, %.2f ms each in the cold pass", s.Captures, s.CaptureMS)
	}
	row("cold pass", "%.1f ms: %.1f ns a call, and %.1f in its second half", s.ColdMS, s.ColdNS, s.SecondHalfNS)
	if s.Slowest > 0 {
		row("slowest cold call", "%v; the 99.9th percentile is %v", s.Slowest, s.P999)
	}
	if s.WarmNS > 0 {
		row("warm", "%.1f ns a call, in a pass that repeats the last", s.WarmNS)
	}
	row("driver memory calls", "%s, by pass", strings.Trim(fmt.Sprint(s.MemoryCalls), "[]"))
	if s.Busy {
		row("busy", "no work finished before its sync")
	}
	if s.Verified {
		row("verified", "every buffer kept its bytes; the times include the checks")
	}
	_, err := io.WriteString(w, table.String())
	return err
}

func withWaste(reserved, live int64) string {
	return fmt.Sprintf("%s (%s of waste)", report.Size(reserved), report.Size(reserved-live))
}

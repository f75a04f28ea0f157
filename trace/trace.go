// Package trace reads, writes, records and replays the allocations of a GPU
// program. A replay uses only the public API of packages alloc and capture, so a
// trace serves as both a bug report and a benchmark. docs/traces.md has the format.
package trace

import (
	"fmt"
	"slices"
)

// Trace is a valid sequence of operations. It never changes once it is made.
type Trace struct {
	ops   []op
	lines []uint32 // the line of each op, or its event in past
	past  *past    // nil unless the trace is of a history
	// streams and pools hold the numbers that the text gave them.
	streams, pools []uint64
	slots, graphs  int

	calls                   int
	peakLive, graphPeakLive int64
	peakAt                  int // the ops done when peakLive is first reached
	halfAt                  int // the ops done when half of the calls have been made
}

// Calls returns the number of allocations and frees.
func (t *Trace) Calls() int { return t.calls }

// Captures returns the number of graphs that the trace captures.
func (t *Trace) Captures() int { return t.graphs }

// PeakLive returns the most bytes that are allocated at once.
func (t *Trace) PeakLive() int64 { return t.peakLive }

// GraphPeakLive is PeakLive for the buffers that captures and lent work allocate.
func (t *Trace) GraphPeakLive() int64 { return t.graphPeakLive }

type kind uint8

const (
	opAlloc kind = iota
	opFree
	opUse
	opCapture
	opEnd
	opLaunch
	opDestroy
	opClose
	opEmpty
	opEmptyTo
	opSync
	opSyncStream
	opStep
	opWait
	opDone
	opAnnounce
	opLend
)

// op is an operation whose names are dense indexes, so that a replay looks
// nothing up.
type op struct {
	// size is a number of bytes or, for a capture or lent work, the index of its end.
	size int64
	// object is a buffer's slot, a pool, a graph or the stream that is waited for.
	// A freed buffer's slot is reused.
	object uint32
	stream uint16
	kind   kind
}

// line is an operation with the names that the text uses.
type line struct {
	kind                 kind
	object, size, stream uint64
	// event is the number of the history's event that the line is from, or 0.
	event int
}

// The operands, as messages and docs name them.
const (
	argID     = "ID"
	argBytes  = "BYTES"
	argStream = "STREAM"
	argOther  = "OTHER"
	argPool   = "POOL"
	argGraph  = "GRAPH"
)

// forms is the grammar, for both reading and writing.
var forms = [...]struct {
	word string
	args []string
}{
	opAlloc:      {"a", []string{argID, argBytes, argStream}},
	opFree:       {"f", []string{argID}},
	opUse:        {"u", []string{argID, argStream}},
	opCapture:    {"capture", []string{argPool, argStream}},
	opEnd:        {"end", nil},
	opLaunch:     {"launch", []string{argGraph, argStream}},
	opDestroy:    {"destroy", []string{argGraph}},
	opClose:      {"close", []string{argPool}},
	opEmpty:      {"empty", nil},
	opEmptyTo:    {"empty", []string{argBytes}},
	opSync:       {"sync", nil},
	opSyncStream: {"sync", []string{argStream}},
	opStep:       {"step", nil},
	opWait:       {"wait", []string{argStream, argOther}},
	opDone:       {"done", []string{argID, argStream}},
	opAnnounce:   {"announce", []string{argPool, argStream}},
	opLend:       {"lend", []string{argPool, argStream}},
}

// version returns the first version of the format that has the operation.
func (k kind) version() int {
	if k == opWait || k == opDone || k == opAnnounce || k == opLend {
		return 2
	}
	return 1
}

// isCall reports whether the operation is an allocation or a free.
func (k kind) isCall() bool { return k <= opFree }

func (k kind) hasStream() bool { return slices.Contains(forms[k].args, argStream) }

func (l *line) operand(arg string) *uint64 {
	switch arg {
	case argBytes:
		return &l.size
	case argStream:
		return &l.stream
	}
	return &l.object
}

// LineError is a line that cannot be read or replayed.
type LineError struct {
	// Line counts from 1. If InHistory is set it counts the events of the snapshot
	// that the trace was made from, and is 0 for a buffer older than those.
	Line      int
	InHistory bool
	Err       error
}

func (t *Trace) errorAt(op int, err error) *LineError {
	return &LineError{Line: int(t.lines[op]), InHistory: t.past != nil, Err: err}
}

func (e *LineError) Error() string { return fmt.Sprintf("%s: %v", e.place(), e.Err) }

func (e *LineError) place() string {
	switch {
	case !e.InHistory:
		return fmt.Sprint("line ", e.Line)
	case e.Line == 0:
		return "a buffer from before the history"
	}
	return fmt.Sprint("recorded event ", e.Line)
}

// Unwrap returns the cause.
func (e *LineError) Unwrap() error { return e.Err }

// Package blame works out why a request ran out of memory. The out-of-memory error and the
// report both use it, so that they name the same cause.
package blame

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/snapshot"
)

// Cause is what was most to blame for a failure. Its values are part of the report's JSON.
type Cause string

// The causes.
const (
	HugeRequest   Cause = "request"
	LiveData      Cause = "live"
	Fragmentation Cause = "stranded"
	PendingFrees  Cause = "pending"
	Graphs        Cause = "graphs"
	OtherUsers    Cause = "outside"
	Budget        Cause = "budget"
)

// wording has two texts for each cause: a clause with a %s for the bytes to blame, and the
// first thing to try.
var wording = map[Cause]struct{ because, remedy string }{
	HugeRequest: {"it is larger than the whole limit of %s", "Check how the size was computed, or split the work into smaller requests."},
	LiveData:    {"%s of live data left no room for it", "Keep less live, as with a smaller batch, or free buffers sooner."},
	Fragmentation: {
		"of fragmentation: %s was free, but stranded between live buffers",
		"Give long-lived buffers a pool of their own, or allocate them first, so that they share no pages with short-lived ones.",
	},
	PendingFrees: {"%s was pending: freed, but still waiting for other streams", "Wait for the streams that use freed buffers, and try again."},
	Graphs:       {"graphs kept %s", "Delete the graphs that are no longer launched, and let the others share one pool."},
	OtherUsers:   {"%s was in use outside the allocator", "Stop or limit the other users of the device."},
	Budget:       {"the budget keeps %s for other work", "Back no more of the elastic buffers than the budget gave, or make a new budget."},
}

// Remedy returns a sentence that says what to try.
func (c Cause) Remedy() string { return wording[c].remedy }

// Barely is the divisor for a negligible share of memory. Winning back less than 1/Barely of
// the memory would only postpone a failure.
const Barely = 20

// Shortage is a failure, with the figures that explain it.
type Shortage struct {
	snapshot.Failure
	// Ceiling is the bound that the request ran into, in bytes, or 0 if unknown. Others is the
	// part of it that other code and processes held, and Unused is the part that nobody held.
	Ceiling, Others, Unused int64
	Cause                   Cause
	bytes                   int64 // the bytes that Cause accounts for
}

// Of works out the cause of a failure.
func Of(f snapshot.Failure) Shortage {
	s := Shortage{Failure: f, Ceiling: f.Room()}
	if f.Bound == snapshot.DeviceSize {
		s.Ceiling, s.Others = f.Limit, max(0, f.Outside)
	}
	s.Unused = max(0, s.Ceiling-s.Others-s.Usage.Reserved)
	if f.Budget > 0 && s.Size <= s.Unused+s.Usage.Idle {
		s.Cause, s.bytes = Budget, f.Budget
		return s
	}
	// Idle memory at a failure is normal if it was too little for the request, since the
	// allocator then keeps it. If it was enough, the request must have been unable to use it,
	// so it counts as stranded.
	if u := &s.Usage; s.Size <= s.Unused+u.Idle {
		u.Stranded, u.Idle = u.Stranded+u.Idle, 0
	}
	worst := s.worst()
	s.Cause, s.bytes = worst.cause, worst.bytes
	return s
}

// Because returns the cause, worded to follow "because". size formats the bytes.
func (s Shortage) Because(size func(int64) string) string {
	return fmt.Sprintf(wording[s.Cause].because, size(s.bytes))
}

// Spare returns what the limit leaves beside the live data and the request. It is
// negative if those alone do not fit.
func (s Shortage) Spare() int64 {
	return s.Ceiling - s.Others - s.Usage.Live - s.Usage.Padding - s.Size
}

type suspect struct {
	cause Cause
	bytes int64
}

func (s Shortage) worst() suspect {
	u := s.Usage
	if s.Ceiling > 0 && s.Size > s.Ceiling {
		return suspect{HugeRequest, s.Ceiling}
	}
	suspects := []suspect{{Graphs, u.Held + u.Scratch}, {PendingFrees, u.Pending}, {Fragmentation, u.Stranded}}
	if s.Others > (u.Reserved+s.Others)/Barely { // a smaller share is just the CUDA context, which every program has
		suspects = append(suspects, suspect{OtherUsers, s.Others})
	}
	var all int64
	for _, each := range suspects {
		all += each.bytes
	}
	if missing := s.Size - s.Unused - u.Idle; all < max(missing, 1) {
		return suspect{LiveData, u.Live}
	}
	return slices.MaxFunc(suspects, func(a, b suspect) int { return cmp.Compare(a.bytes, b.bytes) })
}

// Processes names the three largest users of a device.
func Processes(all []snapshot.Process, size func(int64) string) string {
	const most = 3
	var names []string
	for _, p := range slices.SortedStableFunc(slices.Values(all), func(a, b snapshot.Process) int { return cmp.Compare(b.Bytes, a.Bytes) })[:min(len(all), most)] {
		names = append(names, fmt.Sprintf("%.120s (process %d) with %s", cmp.Or(snapshot.Printable(p.Name), "a program"), p.PID, size(p.Bytes)))
	}
	return strings.Join(names, ", ")
}

// Mebibytes formats a size for an error or the log.
func Mebibytes(n int64) string {
	if n > 0 && n < 1<<20 {
		return fmt.Sprintf("%dB", n)
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", float64(n)/(1<<20)), ".0") + "MiB"
}

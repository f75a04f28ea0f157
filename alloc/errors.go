package alloc

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem/internal/blame"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// The errors of this package and of packages capture and transfer. Match them
// with [errors.Is]. A failure of the driver matches its [cuda.Result] instead.
var (
	// ErrOutOfMemory is matched by [*OutOfMemoryError], and by a failure to pin
	// host memory.
	ErrOutOfMemory = fault.ErrOutOfMemory
	// ErrInvalid is a size, alignment or setting that makes no sense.
	ErrInvalid = fault.ErrInvalid
	// ErrClosed is a call on an allocator, pool handle or graph that was closed.
	ErrClosed = fault.ErrClosed
	// ErrReleased is a call on a Stream whose lease has ended.
	ErrReleased = fault.ErrReleased
	// ErrFreed is a use or a second free of a buffer that was freed.
	ErrFreed = fault.ErrFreed
	// ErrView is an attempt to free a view.
	ErrView = fault.ErrView
	// ErrBounds is a view or a copy that does not fit in its buffer.
	ErrBounds = fault.ErrBounds
	// ErrUnknownAddress is an address that is not that of a live buffer.
	ErrUnknownAddress = fault.ErrUnknownAddress
	// ErrOtherAllocator is a buffer, pool or graph used on another allocator's stream.
	ErrOtherAllocator = fault.ErrOtherAllocator
	// ErrCapturing is a call that would break a capture.
	ErrCapturing = fault.ErrCapturing
	// ErrOutsideCapture is a use, outside a capture, of something that belongs to it: a buffer while
	// the capture is still open, an event recorded in the capture, or the capture's scope.
	ErrOutsideCapture = fault.ErrOutsideCapture
	// ErrForeignCapture is a call on a stream that other code is capturing without having told
	// the allocator. Call capture.Announce before such a capture, to name its pool.
	ErrForeignCapture = fault.ErrForeignCapture
	// ErrTransient is a misuse of a transient output, which is a buffer that shares its memory
	// with a graph pool's scratch. Either another graph of the pool uses the output, or it is
	// used after another launch or lent work has overwritten it. It is also the error when any
	// graph uses a buffer of lent work. See package capture.
	ErrTransient = fault.ErrTransient
	// ErrAsleep is a use of the memory of a sleeping pool or allocator.
	ErrAsleep = fault.ErrAsleep
	// ErrBusy is a call that cannot succeed until a capture, launch, lease or lent work has ended.
	ErrBusy = fault.ErrBusy
	// ErrUnsupported is a call that this device or this kind of pool cannot serve.
	ErrUnsupported = fault.ErrUnsupported
)

// OutOfMemoryError says what failed and where the memory is. The allocator can
// still be used.
type OutOfMemoryError struct {
	// Requested is the bytes asked of Pool.
	Requested int64
	Pool      pools.ID
	// Reason says which bound was reached: the device's, the allocator's or the pool's.
	Reason string
	// DeviceFree is what the driver calls free, and Outside what other code and
	// other processes hold. Both are -1 if the driver would not say.
	DeviceFree, Outside int64
	// Stranded is the part of Stats.Cached that shares a page or a plain segment with
	// memory in use, and so can serve only requests that fit there.
	Stranded int64
	Stats    snapshot.Stats
	// Cause names what was most to blame, worded to follow "because". Advice says what to try.
	Cause, Advice string
	// Processes are the processes that use the device, this one included. They are known only
	// with a Config.Monitor.
	Processes []snapshot.Process
}

// An explainer builds the public out-of-memory error. Its value is
// Config.SnapshotOnOutOfMemory, which may be nil.
type explainer func(*snapshot.Snapshot)

// OutOfMemory implements [core.Explainer].
func (report explainer) OutOfMemory(a *core.Allocator, failure heap.Failure) error {
	if report != nil {
		report(a.Snapshot())
	}
	return (*OutOfMemoryError)(&failure)
}

// Unwrap returns ErrOutOfMemory.
func (e *OutOfMemoryError) Unwrap() error { return ErrOutOfMemory }

// mostListed bounds the pools or call sites in one message.
const mostListed = 8

func (e *OutOfMemoryError) Error() string {
	var b strings.Builder
	s := e.Stats
	fmt.Fprintf(&b, "%v: requested %s, but %s. It failed because %s. %s ", ErrOutOfMemory, blame.Mebibytes(e.Requested), e.Reason, e.Cause, e.Advice)
	if len(e.Processes) > 1 { // in a container, NVML's ids do not tell which is ours
		fmt.Fprintf(&b, "Of the %d processes on the GPU, this one included, the largest are %s. ", len(e.Processes), blame.Processes(e.Processes, blame.Mebibytes))
	}
	fmt.Fprintf(&b, "In all, reserved %s: live %s, cached %s (%s of it stranded beside live buffers), pending on other streams %s, held by graphs %s, graphs' scratch %s",
		blame.Mebibytes(s.Reserved), blame.Mebibytes(s.Live), blame.Mebibytes(s.Cached), blame.Mebibytes(e.Stranded), blame.Mebibytes(s.Pending), blame.Mebibytes(s.Held), blame.Mebibytes(s.Scratch))
	if s.Held > 0 {
		fmt.Fprintf(&b, "; graphs still use %s that was freed, so delete those graphs to get it back", blame.Mebibytes(s.Held))
	}
	if s.Spilled > 0 {
		fmt.Fprintf(&b, "; spilled to the host %s", blame.Mebibytes(s.Spilled))
	}
	if s.Saved > 0 {
		fmt.Fprintf(&b, "; sleeping pools keep %s on the host", blame.Mebibytes(s.Saved))
	}
	if s.Limit > 0 {
		fmt.Fprintf(&b, "; limit %s", blame.Mebibytes(s.Limit))
	}
	if e.DeviceFree >= 0 {
		fmt.Fprintf(&b, "; device free %s, held outside this allocator %s", blame.Mebibytes(e.DeviceFree), blame.Mebibytes(e.Outside))
	}
	for i, p := range largestFirst(s.Pools, e.Pool) {
		if i == mostListed {
			fmt.Fprintf(&b, "; and %d more pools", len(s.Pools)-i)
			break
		}
		fmt.Fprintf(&b, "; pool %v %q holds %s", p.ID, p.Name, blame.Mebibytes(p.Reserved))
		if p.Limit > 0 {
			fmt.Fprintf(&b, " of its limit %s", blame.Mebibytes(p.Limit))
		}
	}
	return b.String()
}

// largestFirst returns a copy of all, sorted by reserved bytes, except that the pool first leads.
func largestFirst(all []snapshot.PoolStats, first pools.ID) []snapshot.PoolStats {
	rank := func(p snapshot.PoolStats) int64 {
		if p.ID == first {
			return math.MinInt64
		}
		return -p.Reserved
	}
	return slices.SortedStableFunc(slices.Values(all), func(a, b snapshot.PoolStats) int { return cmp.Compare(rank(a), rank(b)) })
}

// LeakError reports the buffers that were still live at [Allocator.Close].
type LeakError struct {
	// Snapshot is the allocator just before its memory was given back.
	Snapshot *snapshot.Snapshot
}

func (e *LeakError) Error() string {
	var b strings.Builder
	b.WriteString("gpumem: buffers were never freed")
	holders := append(e.Snapshot.All().Holders(), e.Snapshot.Host().Holders()...)
	slices.SortStableFunc(holders, func(x, y snapshot.Holder) int { return cmp.Compare(y.Requested, x.Requested) })
	for i, h := range holders {
		if i == mostListed {
			fmt.Fprintf(&b, "; and from %d more places", len(holders)-i)
			break
		}
		where := "an unknown place (set Config.Stacks to see it)"
		if h.Site != 0 {
			where = strconv.Quote(e.Snapshot.Site(h.Site).String())
		}
		fmt.Fprintf(&b, "; %d of %s in all from %s", h.Buffers, blame.Mebibytes(h.Requested), where)
	}
	return b.String()
}

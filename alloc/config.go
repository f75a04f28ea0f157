package alloc

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/snapshot"
)

// Config says which device to manage and within what bounds. The zero Config allows all of GPU
// 0's memory. No field needs tuning for speed or to reduce waste.
type Config struct {
	// Driver is the CUDA driver to call. Nil means the real one; tests can pass a simulated one.
	Driver cuda.Driver
	Device cuda.Device
	// Context is the device's primary context if 0, which is also the one that
	// the CUDA runtime and its libraries use.
	Context cuda.Context
	// Peers are other devices that may read and write this one's buffers.
	Peers []cuda.Device

	// Limit is the most bytes to reserve, and Fraction is a limit as a share of the device's
	// memory. If both are set, the lower applies. 0 means no limit.
	Limit    int64
	Fraction float64
	// Headroom is how many bytes of the device to leave free for other code when the allocator grows.
	Headroom int64
	// Spill is the initial setting for [Allocator.SetSpill].
	Spill int64
	// MaxStreams bounds how many streams can be leased at once; 0 means no bound.
	MaxStreams int
	// PinnedCache is the most idle pinned host memory to keep: 1 GiB if 0, and
	// none if negative.
	PinnedCache int64

	// NoVirtualMemory gives every pool [PlainSegments], as on a device that cannot map
	// pages. It is for libraries and drivers that mapped memory does not work with.
	NoVirtualMemory bool

	// OnOutOfMemory is called with the size of a request when the allocator has no other way to make
	// room for it. As long as the hook frees something, the request is tried again, and the hook may
	// be called again. No lock is held during the call. [CollectGarbage] is one such hook.
	OnOutOfMemory func(size int64)
	// SnapshotOnOutOfMemory is called with a snapshot whenever a request fails for lack of memory.
	SnapshotOnOutOfMemory func(*snapshot.Snapshot)

	// Poison fills new and freed buffers with NaN, which shows reads of memory that
	// was never written or is already freed. It is slow. Buffers that a graph
	// uses are not filled when freed.
	Poison bool
	// Stacks and History are the initial settings for [Allocator.SetStacks] and [Allocator.SetHistory].
	Stacks  StackRate
	History int
	// Monitor tells snapshots who else uses the device. See package nvml.
	Monitor cuda.Monitor
	// Logger gets warnings, such as of leaks, spills and overdue captures. It is slog's default if nil.
	Logger *slog.Logger
}

// StackRate says how often allocations record their call stack: a rate of n records one in n.
// At any rate but [NoStacks], an allocation that finds no cached block always records its
// stack, so the buffers that made the allocator grow are known.
type StackRate int

// The usual rates.
const (
	NoStacks      StackRate = 0
	AllStacks     StackRate = 1
	SampledStacks StackRate = 128
)

const defaultPinnedCache = 1 << 30

func (c Config) resolve() (resolved core.Config, err error) {
	err = errors.Join(
		fault.NotNegative("Limit", c.Limit), fault.NotNegative("Headroom", c.Headroom), fault.NotNegative("MaxStreams", int64(c.MaxStreams)))
	if !(c.Fraction >= 0 && c.Fraction <= 1) { // also NaN
		err = errors.Join(err, fmt.Errorf("%w: Fraction %v is not between 0 and 1", ErrInvalid, c.Fraction))
	}
	if err == nil && c.Driver == nil {
		c.Driver, err = cuda.Load()
	}
	if err == nil {
		err = cuda.CheckVersion(c.Driver)
	}
	peers := slices.Compact(slices.Sorted(slices.Values(c.Peers)))
	return core.Config{
		Driver: c.Driver, Device: c.Device, Context: c.Context,
		Peers: slices.DeleteFunc(peers, func(d cuda.Device) bool { return d == c.Device }),
		Limit: c.Limit, Fraction: c.Fraction, Headroom: c.Headroom, MaxStreams: c.MaxStreams,
		PinnedCache:   max(0, cmp.Or(c.PinnedCache, defaultPinnedCache)),
		Explainer:     explainer(c.SnapshotOnOutOfMemory),
		OnOutOfMemory: c.OnOutOfMemory, Poison: c.Poison, NoVirtualMemory: c.NoVirtualMemory, Monitor: c.Monitor, Log: cmp.Or(c.Logger, slog.Default()),
	}, err
}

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

// Config says which device to manage and within what bounds. The zero Config is
// all of GPU 0, and nothing in it needs tuning for speed or for waste.
type Config struct {
	// Driver is the real one if nil. Tests can pass a simulated one.
	Driver cuda.Driver
	Device cuda.Device
	// Context is the device's primary context if 0, which is also the one that
	// the CUDA runtime and its libraries use.
	Context cuda.Context
	// Peers are other devices that may read and write this one's buffers.
	Peers []cuda.Device

	// Limit is the most bytes to reserve, and Fraction the same as a share of the
	// device. The lower applies; 0 means none.
	Limit    int64
	Fraction float64
	// Headroom is the bytes that growth must leave free on the device, for other code.
	Headroom int64
	// Spill is the first setting for [Allocator.SetSpill].
	Spill int64
	// MaxStreams bounds the leases that are out at once; 0 means no bound.
	MaxStreams int
	// PinnedCache is the most idle pinned host memory to keep: 1 GiB if 0, and
	// none if negative.
	PinnedCache int64

	// NoVirtualMemory gives every pool [PlainSegments], as on a device that cannot map
	// pages. It is for libraries and drivers that mapped memory does not work with.
	NoVirtualMemory bool

	// OnOutOfMemory is called with the size of a request that nothing else can
	// make room for, and again for as long as it frees something. No lock is held.
	// [CollectGarbage] is one such hook.
	OnOutOfMemory func(size int64)
	// SnapshotOnOutOfMemory gets a snapshot whenever a request then fails.
	SnapshotOnOutOfMemory func(*snapshot.Snapshot)

	// Poison fills new and freed buffers with NaN, which shows reads of memory that
	// was never written or is already freed. It is slow. Buffers that a graph
	// uses are not filled when freed.
	Poison bool
	// Stacks and History are the first settings for [Allocator.SetStacks] and
	// [Allocator.SetHistory].
	Stacks  StackRate
	History int
	// Monitor tells snapshots who else uses the device. See package nvml.
	Monitor cuda.Monitor
	// Logger gets reports of leaks and overdue captures. It is slog's default if nil.
	Logger *slog.Logger
}

// StackRate is how many allocations there are to each one that records its call
// stack. Whatever the rate, those that find no cached block record theirs, so the
// buffers that made the allocator grow are always known.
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

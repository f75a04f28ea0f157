package snapshot

import (
	"slices"
	"time"

	"github.com/gpumem/gpumem/pools"
)

// Request is one call that asked for device memory.
type Request struct {
	Time   time.Time
	Size   int64
	Pool   pools.ID
	Stream StreamID
	// Site has the call's stack, even while other stacks are not recorded.
	Site Site
}

// Bound names the limit that a request ran into.
type Bound uint8

// The bounds.
const (
	// UnknownBound is for a failure that was read from a history, which does not say.
	UnknownBound Bound = iota
	// DeviceSize is the device's memory, less the allocator's headroom.
	DeviceSize
	AllocatorLimit
	PoolLimit
)

// Failure is a request that failed for lack of memory, and where the memory was then.
type Failure struct {
	Request
	Bound Bound
	// Limit is the bound in bytes, or 0 if it is unknown.
	Limit int64
	// Usage is of the request's pool under a PoolLimit, and else of the allocator.
	Usage Usage
	// DeviceFree is what the driver called free, and Outside what other code and
	// other processes held. Each is -1 if unknown.
	DeviceFree, Outside int64
	// Budget is the free memory that a budget kept from the request, which was for an elastic buffer.
	Budget int64
	// Count is the number of failures so far, with this one.
	Count int64
	// RunPeak is the most bytes that would have been live if the run had gone on to its end. Only a replay knows
	// what comes after a failure, so RunPeak is 0 in other snapshots.
	RunPeak int64
}

// pyTorchRounding is the most that PyTorch adds to a request when it asks the driver.
const pyTorchRounding = 20 << 20

// Room returns the most that could have been reserved at the failure, or 0 if that is unknown. PyTorch records
// no limit. But if its device was too full for the request, the room is taken to be the reserved bytes plus the
// device's free bytes.
func (f *Failure) Room() int64 {
	switch {
	case f.Bound == DeviceSize:
		return max(0, f.Limit-max(0, f.Outside))
	case f.Bound == UnknownBound && f.DeviceFree >= 0 && f.DeviceFree-pyTorchRounding < f.Size:
		return f.Usage.Reserved + f.DeviceFree
	}
	return f.Limit
}

// Peak is the most that an allocator has reserved since its peaks were reset.
type Peak struct {
	// Request is the request that last raised the peak. Its Size is 0 if no request has done so since the reset.
	Request
	// Reserved and Live are PeakReserved and PeakLive of [Stats].
	Reserved, Live int64
	// Host is PeakSpillReserved of [Stats].
	Host int64
}

// LatestFailure returns s.Failure. For a file that has only a history, it reconstructs the last failure from
// that history. It returns nil if no request failed.
func (s *Snapshot) LatestFailure() *Failure {
	if s.Failure != nil {
		return s.Failure
	}
	last, count := -1, int64(0)
	for i, e := range s.History {
		if e.Action == OutOfMemory {
			last, count = i, count+1
		}
	}
	if last < 0 {
		return nil
	}
	e := s.History[last]
	f := &Failure{
		Request: Request{Size: e.Size, Pool: e.Pool, Stream: e.Stream, Site: s.Site(e.Site)},
		Usage:   s.usageBefore(s.History[last+1:]), DeviceFree: -1, Outside: -1, Count: count,
	}
	if at := time.UnixMicro(e.Time).UTC(); at.Unix() > 0 && at.Year() <= 9999 {
		f.Time = at
	}
	switch device := s.Device; {
	case device.Limit > 0 && f.Size > device.Limit-f.Usage.Reserved:
		f.Bound, f.Limit = AllocatorLimit, device.Limit
	case device.Total > 0:
		f.Outside = max(0, device.Total-device.Free-s.All().Reserved())
		f.DeviceFree = max(0, device.Total-f.Outside-f.Usage.Reserved)
		if f.Size > f.DeviceFree {
			f.Bound, f.Limit = DeviceSize, device.Total
		}
	}
	return f
}

// AtFailure reports whether s has a failure, and still shows about the same reserved and live bytes as at that
// failure. If so, the snapshot's blocks can explain the failure.
func (s *Snapshot) AtFailure() bool {
	f := s.LatestFailure()
	if f == nil {
		return false
	}
	memory := s.All()
	if f.Bound == PoolLimit {
		memory = memory.Pool(f.Pool)
	}
	now := memory.Usage()
	// Other goroutines may have gone on between the failure and its snapshot.
	near := func(a, b int64) bool { return max(a-b, b-a) <= f.Usage.Reserved/100 }
	return near(now.Reserved, f.Usage.Reserved) && near(now.Live, f.Usage.Live)
}

// usageBefore returns the usage as it was before the latest events. A history records only reserved and live
// bytes, so the bytes in other states are taken from the snapshot, as far as they fit.
func (s *Snapshot) usageBefore(latest []Event) Usage {
	byPool := s.All().UsageByPool()
	for _, e := range slices.Backward(latest) {
		u := byPool[e.Pool]
		live, reserved := e.Change()
		u.Live, u.Reserved = u.Live-live, u.Reserved-reserved
		byPool[e.Pool] = u
	}
	var total Usage
	for id, u := range byPool {
		// PyTorch keeps what is free in a private pool for that pool's graphs.
		if pool, _ := s.FindPool(id); pool.Torch != nil && pool.Kind == GraphPool {
			u.Scratch = max(0, u.Reserved-u.Live-u.Padding-u.Pending)
		}
		total = total.Plus(u)
	}
	total.Reserved = max(0, total.Reserved)
	left := total.Reserved
	for _, part := range []*int64{&total.Live, &total.Padding, &total.Scratch, &total.Held, &total.Pending, &total.Stranded} {
		*part = min(max(0, *part), left)
		left -= *part
	}
	total.Idle = left
	return total
}

// Change returns what the event adds to the live bytes, as requested, and to the
// reserved bytes.
func (e Event) Change() (live, reserved int64) {
	switch e.Action {
	case Alloc:
		return e.Size, 0
	case Free:
		return -e.Size, 0
	case Reserve:
		return 0, e.Size
	case Release:
		return 0, -e.Size
	}
	return 0, 0
}

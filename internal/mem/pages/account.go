package pages

import (
	"cmp"
	"math"
	"slices"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/pools"
)

// Shortage is an error that says which bound a request ran into.
type Shortage uint8

// The bounds.
const (
	DeviceFull Shortage = iota + 1
	OverLimit
	OverPoolLimit
)

func (s Shortage) Error() string {
	return [...]string{
		DeviceFull:    "the device is full",
		OverLimit:     "the allocator is at its limit",
		OverPoolLimit: "the pool is at its limit",
	}[s]
}

// Account counts the memory that one pool holds, and bounds it by the pool's limit.
type Account struct {
	Pool pools.ID

	limit       int64    // the most that the pool may hold, or 0
	bytes, peak int64    // what it holds now, and the most since ResetPeak
	floor       int64    // the bytes reserved for it in advance: see [Store.SetFloor]
	group       *Account // if set, counts these bytes together with other pools'
	side        *Account // if set, Store.main or Store.apart, which counts these bytes unless the pool sleeps
	meter       *Meter   // if set, is told of each change to bytes
	sleep       atomic.Int32
}

// Open sets up a pool's account a. Its bytes also count towards group, which may be nil, and towards one of
// the store's two sides. The pools on the main side share the limit of [Store.SetDefaultLimit]. If apart is
// true, the pool goes on the other side, which is exempt from that limit.
func (s *Store) Open(a, group *Account, apart bool) {
	a.group, a.side = group, &s.main
	if apart {
		a.side = &s.apart
	}
}

// Bytes returns what the pool holds.
func (a *Account) Bytes() int64 { return a.bytes }

// Peak returns the most that the pool has held since [Account.ResetPeak].
func (a *Account) Peak() int64 { return a.peak }

// ResetPeak makes the peak the current value.
func (a *Account) ResetPeak() { a.peak = a.bytes }

// Limit returns the most that the pool may hold, or 0.
func (a *Account) Limit() int64 { return a.limit }

// SetLimit changes the most that the pool may hold from now on.
func (a *Account) SetLimit(bytes int64) { a.limit = bytes }

// SharedLimit returns the most that all pools on this account's side may hold together: see
// [Store.Open].
func (a *Account) SharedLimit() int64 { return cmp.Or(a.side.limit, math.MaxInt64) }

// SharesLimit reports whether another pool counts towards [Account.SharedLimit].
func (a *Account) SharesLimit(other *Account) bool { return a.side == other.side }

// StartMeter returns a new meter, which tracks the account until [Account.StopMeter].
func (a *Account) StartMeter() *Meter {
	a.meter = &Meter{held: a.bytes, peak: a.bytes, spread: a.bytes}
	return a.meter
}

// StopMeter undoes StartMeter.
func (a *Account) StopMeter() { a.meter = nil }

// Meter returns the meter that follows the account, or nil.
func (a *Account) Meter() *Meter { return a.meter }

// SleepState is how far a pool is in going to sleep or in waking:
//
//	Awake → FallingAsleep → Asleep → Waking → Awake
//
// A sleep or wake that fails returns to the state before. The heap's lock is dropped during
// FallingAsleep and Waking, so no memory may leave the pool in those states. While the whole
// allocator sleeps, a pool that must keep its memory is Resting: its buffers may be used, but it
// allocates no new ones.
type SleepState int32

// The states.
const (
	Awake SleepState = iota
	Resting
	FallingAsleep
	Asleep
	Waking
)

// SleepState returns the pool's state. It needs no lock.
func (a *Account) SleepState() SleepState { return SleepState(a.sleep.Load()) }

// SetSleepState changes the pool's state.
func (a *Account) SetSleepState(state SleepState) {
	a.addToSide(-a.bytes)
	a.sleep.Store(int32(state))
	a.addToSide(a.bytes)
}

// Awake reports whether the pool's memory may be allocated and used.
func (a *Account) Awake() bool { return a.SleepState() == Awake }

// Suspended reports whether the pool has given up its physical memory. Pages that the sleep had to
// leave in place, such as shared ones, may remain.
func (a *Account) Suspended() bool { return a.SleepState().Suspended() }

// Suspended reports whether a pool in this state has no physical memory.
func (s SleepState) Suspended() bool { return s >= Asleep }

// InTransition reports whether the pool is falling asleep or waking.
func (s SleepState) InTransition() bool { return s == FallingAsleep || s == Waking }

// Admit checks that the pool may hold size more bytes.
func (a *Account) Admit(size int64) error {
	if a.limit > 0 && a.bytes+size > a.limit {
		return OverPoolLimit
	}
	if size > a.Room() {
		return OverLimit
	}
	return nil
}

// Room returns how many more bytes the pool may hold, under both its own limit and
// [Account.SharedLimit].
func (a *Account) Room() int64 {
	if a == nil {
		return math.MaxInt64
	}
	if a.limit == 0 {
		return a.side.Room()
	}
	return min(a.limit-a.bytes, a.side.Room())
}

// Add changes what the pool holds.
func (a *Account) Add(delta int64) {
	a.AddAlone(delta)
	if a.group != nil {
		a.group.Add(delta)
	}
}

// AddAlone is Add for bytes that the pool's group does not count.
func (a *Account) AddAlone(delta int64) {
	a.bytes += delta
	a.peak = max(a.peak, a.bytes)
	a.meter.Add(delta, 0)
	a.addToSide(delta)
}

func (a *Account) addToSide(delta int64) {
	if a.side != nil && !a.Suspended() {
		a.side.bytes += delta
	}
}

// Owed returns the bytes that were reserved for the pool in advance, and that it does not hold yet.
func (a *Account) Owed() int64 {
	if a.Suspended() {
		return 0
	}
	return max(0, a.floor-a.bytes)
}

// SetAside returns how many of the spare bytes are set aside for an account's floor.
func (s *Store) SetAside(a *Account) int64 {
	left := s.spareBytes
	for _, other := range s.floors {
		aside := min(left, other.Owed())
		if other == a {
			return aside
		}
		left -= aside
	}
	return 0
}

// SetFloor reserves memory for an account in advance. It sets spare pages aside, so that the
// account can grow to floor bytes whatever others take. On a device with no virtual memory there
// are no pages, so it reserves only room under the limit.
func (s *Store) SetFloor(a *Account, floor int64) error {
	floor = RoundUp(floor, UnitSize)
	if floor > max(a.floor, a.bytes) {
		if err := a.Admit(floor - a.bytes); err != nil {
			return err
		}
		if err := s.Admit(floor-a.bytes, a); err != nil {
			return err
		}
	}
	old := a.floor
	s.setFloor(a, floor)
	if err := s.fillFloors(); err != nil && floor > old {
		s.setFloor(a, old)
		return err
	}
	return nil
}

func (s *Store) setFloor(a *Account, floor int64) {
	s.floors = slices.DeleteFunc(s.floors, func(other *Account) bool { return other == a })
	if a.floor = floor; floor > 0 {
		s.floors = append(s.floors, a)
	}
}

// KeepFloors creates spare pages until every floor is covered again. Pages that were set aside may
// have been released to make way for pages of another size. If the driver has no memory, the
// floors' room under the limit still stays reserved.
func (s *Store) KeepFloors() { _ = s.fillFloors() }

func (s *Store) fillFloors() error {
	for gap := -s.Spare(nil); s.Paged && gap > 0; {
		size := min(s.Largest(), UsualPageSize)
		if gap < size {
			size = UnitSize
		}
		if s.limit > 0 && s.Reserved()+size > s.limit {
			return OverLimit
		}
		page, err := s.create(size)
		if err != nil {
			return err
		}
		s.Put(page)
		gap -= size
	}
	return nil
}

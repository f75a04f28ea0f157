package pages

import (
	"cmp"
	"math"
	"slices"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/pools"
)

// Shortage is the bound that a request ran into.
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

// Account is the memory that one pool holds.
type Account struct {
	Pool pools.ID

	limit       int64    // the most that the pool may hold, or 0
	bytes, peak int64    // what it holds now, and the most since ResetPeak
	floor       int64    // what was reserved ahead
	group       *Account // if set, counts these bytes together with other pools'
	side        *Account // if set, counts them towards the second limit, unless the pool sleeps
	meter       *Meter   // if set, follows bytes
	sleep       atomic.Int32
}

// Open makes a pool's account count towards a group. Unless it is apart, it also counts towards
// the limit of [Store.SetDefaultLimit].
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

// SharedLimit returns the most that the pools on this one's side may hold together.
func (a *Account) SharedLimit() int64 { return cmp.Or(a.side.limit, math.MaxInt64) }

// SharesLimit reports whether another pool counts towards [Account.SharedLimit].
func (a *Account) SharesLimit(other *Account) bool { return a.side == other.side }

// StartMeter has a new meter follow the account, until [Account.StopMeter].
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
// A step that fails goes back. The heap's lock is dropped during the two steps, so
// no memory may leave the pool then. While the whole allocator sleeps, a pool that must
// keep its memory is Resting: its buffers may be used, but it makes no new ones.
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

// Suspended reports whether the pool has given up its physical memory, but for the pages that it had to leave in place.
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

// Room returns how many more bytes the pool's limit and its side's allow it.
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

// Owed returns the bytes that the pool reserved ahead and is not using.
func (a *Account) Owed() int64 {
	if a.Suspended() {
		return 0
	}
	return max(0, a.floor-a.bytes)
}

// SetAside returns the spare bytes that are there for the account.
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

// SetFloor sets spare pages aside, so that the account can grow to floor bytes
// whatever others take. With no virtual memory it sets aside only a share of
// the limit.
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

// KeepFloors replaces pages that were set aside and then traded for others of
// another size. If the driver has none, the limit still keeps their room.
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

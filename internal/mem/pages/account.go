package pages

import (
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
	// Limit is the most that the pool may hold, or 0.
	Limit int64
	// Bytes is what it holds now, and Peak the most since it was last set.
	Bytes, Peak int64
	// Group, if set, counts this pool's bytes together with others'.
	Group *Account
	// Side, if set, counts them with those of the pools that it shares a second limit with, unless it sleeps.
	Side *Account
	// Meter, which may be nil, follows Bytes.
	Meter *Meter

	floor int64 // what was reserved ahead
	sleep atomic.Int32
}

// SleepState is how far a pool is in going to sleep or in waking:
//
//	Awake → FallingAsleep → Asleep → Waking → Awake
//
// A step that fails goes back. The heap's lock is dropped during the two steps, so
// no memory may leave the pool then.
type SleepState int32

// The states.
const (
	Awake SleepState = iota
	FallingAsleep
	Asleep
	Waking
)

// SleepState returns the pool's state. It needs no lock.
func (a *Account) SleepState() SleepState { return SleepState(a.sleep.Load()) }

// SetSleepState changes the pool's state.
func (a *Account) SetSleepState(state SleepState) {
	a.addToSide(-a.Bytes)
	a.sleep.Store(int32(state))
	a.addToSide(a.Bytes)
}

// Awake reports whether the pool's memory may be allocated and used.
func (a *Account) Awake() bool { return a.SleepState() == Awake }

// Suspended reports whether Bytes have no physical memory behind them.
func (a *Account) Suspended() bool { return a.SleepState().Suspended() }

// Suspended reports whether a pool in this state has no physical memory.
func (s SleepState) Suspended() bool { return s >= Asleep }

// InTransition reports whether the pool is falling asleep or waking.
func (s SleepState) InTransition() bool { return s == FallingAsleep || s == Waking }

// Admit checks that the pool may hold size more bytes.
func (a *Account) Admit(size int64) error {
	if a.Limit > 0 && a.Bytes+size > a.Limit {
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
	if a.Limit == 0 {
		return a.Side.Room()
	}
	return min(a.Limit-a.Bytes, a.Side.Room())
}

// Add changes what the pool holds.
func (a *Account) Add(delta int64) {
	a.AddAlone(delta)
	if a.Group != nil {
		a.Group.Add(delta)
	}
}

// AddAlone is Add for bytes that the pool's group does not count.
func (a *Account) AddAlone(delta int64) {
	a.Bytes += delta
	a.Peak = max(a.Peak, a.Bytes)
	a.Meter.Add(delta, 0)
	a.addToSide(delta)
}

func (a *Account) addToSide(delta int64) {
	if a.Side != nil && !a.Suspended() {
		a.Side.Bytes += delta
	}
}

// Owed returns the bytes that the pool reserved ahead and is not using.
func (a *Account) Owed() int64 {
	if a.Suspended() {
		return 0
	}
	return max(0, a.floor-a.Bytes)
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
	if floor > max(a.floor, a.Bytes) {
		if err := a.Admit(floor - a.Bytes); err != nil {
			return err
		}
		if err := s.Admit(floor-a.Bytes, a); err != nil {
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
		size := min(s.largestAfter(s.Reserved), UsualPageSize)
		if gap < size {
			size = UnitSize
		}
		if s.Limit > 0 && s.Reserved+size > s.Limit {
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

package lease

import (
	"fmt"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Number identifies one lease of a stream. No lease has the zero Number.
type Number uint64

// oneLease is the step between lease numbers. It leaves the low bits of a stream's
// state for a count.
const oneLease = 1 << 20

// Stream is an entry of the table. It outlives its leases.
type Stream struct {
	// state is the current lease's Number, or the next one's while the stream is idle,
	// plus a count of the reasons why its calls must take their slow paths. A cache
	// hit thus checks both with one comparison.
	state  atomic.Uint64
	device *timeline.Device
	// Line tells which of the stream's work has finished.
	Line *timeline.Timeline

	table    *Table
	options  Options
	ours     bool
	foreign  Foreign      // if it is adopted
	captures atomic.Int32 // the open captures that involve the stream, which forbid its release
	ending   sync.Mutex   // held while a lease ends, or is kept from ending
	held     atomic.Bool  // it has a holder; cleared under ending
	lent     bool         // whether it is running lent work; guarded by ending
}

// Begin starts the next lease of a stream that the table has just handed out.
func (s *Stream) Begin() Number {
	s.Line.Thaw()
	s.held.Store(true)
	return s.Current()
}

// Current returns the number of the current lease.
func (s *Stream) Current() Number { return Number(s.state.Load() &^ (oneLease - 1)) }

// Fast reports whether n is the current lease and nothing calls for a slow path.
func (s *Stream) Fast(n Number) bool {
	return s.state.Load() == uint64(n) && s.device.Calm()
}

// Slow adds delta to the reasons why the stream's calls must take their slow paths.
func (s *Stream) Slow(delta int64) { s.state.Add(uint64(delta)) }

// CountCapture adds delta to the captures that involve the stream.
func (s *Stream) CountCapture(delta int32) { s.captures.Add(delta) }

// ErrLent is the error for a call that must wait until a stream's lent work has returned.
var ErrLent = fmt.Errorf("%w: the stream is running lent work", fault.ErrBusy)

// SetLent records whether the stream is running lent work, which is uncaptured work that borrows a
// graph pool's scratch memory. The caller is inside [Stream.While].
func (s *Stream) SetLent(lent bool) {
	if s.lent = lent; lent {
		s.Slow(1)
	} else {
		s.Slow(-1)
	}
}

// While runs f and keeps lease n from ending meanwhile. It fails if n has ended.
func (s *Stream) While(n Number, f func() error) error {
	s.ending.Lock()
	defer s.ending.Unlock()
	if s.Current() != n {
		return fault.ErrReleased
	}
	return f()
}

// End ends lease n. If the result is not nil, it is a stream that the table no longer needs, and
// the caller must pass it to [Table.Remove].
func (s *Stream) End(n Number) (surplus *Stream, err error) {
	err = s.While(n, func() error {
		if s.lent {
			return ErrLent
		}
		if s.captures.Load() > 0 {
			return fmt.Errorf("%w: release a stream", fault.ErrCapturing)
		}
		if err := s.Line.Freeze(); err != nil {
			return fmt.Errorf("gpumem: release a stream: %w", err)
		}
		s.state.Add(oneLease)
		s.held.Store(false)
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case s.ours:
		s.table.putIdle(s)
		return nil, nil
	case s.foreign.fleeting:
		return s, nil
	}
	return s.table.giveBack(s), nil
}

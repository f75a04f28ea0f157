package sleep

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/pools"
)

// This file puts the whole allocator to sleep. Most pools share pages with each other, so they can
// sleep only together. Their cached free memory sleeps too, and a wake maps it again if there is
// room, so that the first step after the wake need not map anything.

// Slept says what a sleep released, saved and left in place. Its fields are those of alloc.Slept,
// which documents them, and of C's gpumem_slept.
type Slept struct{ Released, Saved, Plain, Shared, Registered int64 }

// Add adds what another device's sleep has done.
func (s *Slept) Add(other Slept) {
	*s = Slept{s.Released + other.Released, s.Saved + other.Saved, s.Plain + other.Plain, s.Shared + other.Shared, s.Registered + other.Registered}
}

// SleepAll puts a whole allocator to sleep. Once nothing else can fail, it calls others with no
// lock held, and cancels the sleep if others returns an error. If others puts the next allocator to
// sleep in the same way, then either all of the allocators sleep or none does.
func (s *Sleeper) SleepAll(ctx context.Context, h *heap.Heap, discard []pools.ID, others func() error) (slept Slept, err error) {
	err = h.Exclusive(func(st *heap.State) error {
		switch err := s.checkSettled(ctx, st); {
		case err != nil:
			return err
		case h.Asleep():
			return fault.ErrAsleep
		case h.Device.MayBeCapturing():
			return fmt.Errorf("%w: sleep", fault.ErrCapturing)
		}
		var group []*heap.Pool
		registered := setOf(s.graphs.Registered(st))
		for _, p := range st.Pools() {
			switch {
			case !p.Awake(): // it is already asleep on its own
			case needsPlain(p) || registered[p]:
				st.SetSleepState(pages.Resting, p)
			default:
				group = append(group, p)
			}
		}
		before := st.Totals().Reserved
		s.changing, s.together = true, setOf(group)
		defer func() { s.changing = false }()
		err := s.sleep(st, group, discard, func() error {
			if err := h.Captures.CheckIdle(st); err != nil { // a launch that begins later sees that its pools are not awake
				return err
			}
			return st.Await(ctx, h.Device.Whole().Now())
		}, func() (err error) {
			if st.ReleaseSpare(); h.Err() == nil {
				st.Unlocked(func() { err = others() })
			}
			return err
		})
		if err != nil {
			s.endRest(st)
			return err
		}
		slept = account(st, before, len(registered) > 0)
		return nil
	})
	return slept, err
}

// checkSettled fails while a sleep or a wake is in progress.
func (s *Sleeper) checkSettled(ctx context.Context, st *heap.State) error {
	if s.changing || slices.ContainsFunc(st.Pools(), func(p *heap.Pool) bool { return p.SleepState().InTransition() }) {
		return errInTransition
	}
	return fault.RequireContext(ctx)
}

// account reports what a sleep has done. before is the bytes that were reserved before the sleep.
func account(st *heap.State, before int64, anyRegistered bool) Slept {
	after := st.Totals()
	slept := Slept{Released: max(0, before-after.Reserved), Saved: after.Saved}
	var shared pages.Units
	for c, seg := range st.Segments() {
		if c.Whole {
			slept.Plain += seg.Size
		}
		for _, run := range sharedRuns(st, c, seg) {
			shared.Add(run)
		}
	}
	slept.Shared = shared.Size()
	// The remaining bytes are the pages that resting pools own, wholly or in part.
	if rest := after.Reserved - slept.Plain - slept.Shared; anyRegistered {
		slept.Registered = rest
	} else {
		slept.Plain += rest
	}
	return slept
}

// WakeAll wakes every pool except those in leave, which must be able to sleep alone. If it fails,
// no pool has woken.
func (s *Sleeper) WakeAll(ctx context.Context, h *heap.Heap, leave []pools.ID) error {
	return h.Exclusive(func(st *heap.State) error {
		if err := cmp.Or(awaitKept(ctx, st, st.Pools()...), s.checkSettled(ctx, st)); err != nil {
			return err
		}
		s.changing = true
		defer func() { s.changing = false }()
		var group []*heap.Pool
		for _, p := range st.Pools() {
			left := slices.Contains(leave, p.ID())
			if left && !p.Sleepable {
				return fmt.Errorf("%w: pool %q cannot sleep alone", fault.ErrUnsupported, p.Name)
			}
			if !left && p.SleepState().Suspended() && (s.together[p] || p.Counts()[pools.Handle] > 0) {
				group = append(group, p)
			}
		}
		if len(group) > 0 || h.Asleep() { // even with no pool to wake, pages that no pool owns may be asleep
			if !st.HasRoom(st.PayerFor(group), pages.SizeOf(distinctPages(s.layouts(st, group, true)))) {
				st.ForgetIdle()
			}
			if err := s.wake(ctx, st, group); err != nil {
				return err
			}
		}
		s.endRest(st)
		return nil
	})
}

// endRest returns the resting pools, which kept their memory during the sleep, to Awake.
func (s *Sleeper) endRest(st *heap.State) {
	st.SetSleepState(pages.Awake, slices.DeleteFunc(st.Pools(), func(p *heap.Pool) bool { return p.SleepState() != pages.Resting })...)
	s.together = nil
	s.DropUnneeded(st, st.Pools()...)
}

package snapshot

import (
	"errors"
	"fmt"
	"slices"
)

// addressSpace bounds the addresses and the total size of segments, so that no
// sum over them overflows.
const addressSpace = 1 << 58

// maxDevices bounds Device.Index, by which PyTorch's format indexes a list.
const maxDevices = 1024

// Validate reports the first way in which s breaks the rules that its types
// state. Queries assume a valid snapshot.
func (s *Snapshot) Validate() error {
	if len(s.Sites) > 0 && (s.Sites[0].Label != "" || len(s.Sites[0].Frames) > 0) {
		return errors.New("site 0 is not empty")
	}
	if min(s.Device.Total, s.Device.Free, s.Device.Limit) < 0 {
		return errors.New("the device has a negative size")
	}
	if s.Device.Index < 0 || s.Device.Index >= maxDevices {
		return fmt.Errorf("device index %d is not between 0 and %d", s.Device.Index, maxDevices-1)
	}
	if min(s.Peak.Size, s.Peak.Reserved, s.Peak.Live, s.Peak.Host, int64(s.StackRate)) < 0 {
		return errors.New("the peak or the stack rate is negative")
	}
	if s.Failure != nil && !s.Failure.valid() {
		return errors.New("the failure has an unknown bound, or a size that is out of range")
	}
	if err := s.validatePools(); err != nil {
		return err
	}
	if err := s.validateSegments(s.Segments, false); err != nil {
		return err
	}
	if err := s.validateSegments(s.HostSegments, true); err != nil {
		return fmt.Errorf("host %w", err)
	}
	for i, e := range s.History {
		// An event's pool may be gone by now, so any is allowed.
		if !actions.has(e.Action) || e.Size < 0 || !s.hasSite(e.Site) {
			return fmt.Errorf("event %d has an unknown action or site, or a negative size: %+v", i, e)
		}
	}
	for i, events := range s.Steps {
		if events < 1 || events > len(s.History) || i > 0 && events <= s.Steps[i-1] {
			return fmt.Errorf("step %d ends after event %d, which is out of order or not in the history", i+1, events)
		}
	}
	return nil
}

func (f *Failure) valid() bool {
	u := f.Usage
	sizes := []int64{u.Reserved, u.Live, u.Padding, u.Pending, u.Held, u.Scratch, u.Stranded, u.Idle, u.Asleep, u.Spilled, f.Budget, f.DeviceFree + 1, f.Outside + 1}
	return bounds.has(f.Bound) && min(f.Size, f.Limit, f.Count, f.RunPeak, slices.Min(sizes)) >= 0 && slices.Max(sizes) <= addressSpace+1
}

func (s *Snapshot) hasSite(id SiteID) bool { return id == 0 || int64(id) < int64(len(s.Sites)) }

func (s *Snapshot) validatePools() error {
	pairs := make(map[Pair]bool, len(s.Pools))
	for i, p := range s.Pools {
		switch {
		case i > 0 && p.ID <= s.Pools[i-1].ID || pairs[p.Pair()]:
			return fmt.Errorf("pool %v is out of order or listed twice", p.ID)
		case !poolKinds.has(p.Kind):
			return fmt.Errorf("pool %v has an unknown %v", p.ID, p.Kind)
		case min(p.Handles, p.Captures, p.Graphs) < 0 || p.Limit < 0:
			return fmt.Errorf("pool %v has a negative count or limit", p.ID)
		}
		pairs[p.Pair()] = true
	}
	graphs := make(map[GraphID]bool, len(s.Graphs))
	for _, g := range s.Graphs {
		if g.ID == 0 || graphs[g.ID] {
			return fmt.Errorf("graph id %d is zero or listed twice", g.ID)
		}
		graphs[g.ID] = true
		if _, ok := s.FindPool(g.Pool); !ok {
			return fmt.Errorf("graph %d: its pool %v is not listed", g.ID, g.Pool)
		}
	}
	return nil
}

func (s *Snapshot) validateSegments(segments []Segment, host bool) error {
	var end, total uint64
	for i := range segments {
		seg := &segments[i]
		err := s.validateSegment(seg, host)
		if total += uint64(seg.Size); err == nil && total > addressSpace {
			err = errors.New("sizes add up to more than 2^58 bytes")
		}
		if err == nil && seg.Kind != Spare {
			if seg.Addr < end {
				err = errors.New("it is out of order or overlaps the one before")
			}
			end = seg.Addr + uint64(seg.Size)
		}
		if err != nil {
			return fmt.Errorf("segment at %#x: %w", seg.Addr, err)
		}
	}
	return nil
}

func (s *Snapshot) validateSegment(seg *Segment, host bool) error {
	_, listed := s.FindPool(seg.Pool)
	switch {
	case !segmentKinds.has(seg.Kind) || (seg.Kind == Pinned) != host:
		return fmt.Errorf("its kind, %v, does not belong in this list", seg.Kind)
	case seg.Size <= 0 || seg.Size > addressSpace || seg.Addr > addressSpace:
		return fmt.Errorf("its address or its size, %d, is out of range", seg.Size)
	case seg.Reserved < 0 || seg.Reserved > seg.Size:
		return fmt.Errorf("it reserves %d bytes of %d", seg.Reserved, seg.Size)
	case seg.PageSize < 0 || seg.PageSize > addressSpace || seg.PageBase > seg.Addr:
		return fmt.Errorf("it cannot lie on pages of %d bytes from %#x", seg.PageSize, seg.PageBase)
	case len(seg.PageBounds) > 0 &&
		(!slices.IsSorted(seg.PageBounds) || seg.PageBounds[0] > seg.Addr || slices.Max(seg.PageBounds) < seg.Addr+uint64(seg.Size)):
		return errors.New("its page bounds are out of order or do not cover it")
	case !listed && !host:
		return fmt.Errorf("its pool %v is not listed", seg.Pool)
	case seg.Kind == Spare && (seg.Addr != 0 || len(seg.Blocks) != 1 || seg.Blocks[0].State != Idle):
		return errors.New("a spare segment must have address 0 and one idle block")
	}
	next, left := seg.Addr, seg.Size
	for _, b := range seg.Blocks {
		switch {
		case b.Addr != next || b.Size <= 0 || b.Size > left:
			return fmt.Errorf("blocks do not tile it: %d bytes at %#x, where %d are left at %#x", b.Size, b.Addr, left, next)
		case b.Requested < 0 || b.Requested > b.Size:
			return fmt.Errorf("block at %#x: %d bytes requested of %d", b.Addr, b.Requested, b.Size)
		case !states.has(b.State):
			return fmt.Errorf("block at %#x: unknown %v", b.Addr, b.State)
		case !s.hasSite(b.Site):
			return fmt.Errorf("block at %#x: site %d is not listed", b.Addr, b.Site)
		}
		next, left = next+uint64(b.Size), left-b.Size
	}
	if left != 0 {
		return fmt.Errorf("blocks do not tile it: the last %d bytes are in none", left)
	}
	return nil
}

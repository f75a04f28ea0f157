package blocks

import "github.com/gpumem/gpumem/cuda"

// Run is the two edges of a list of blocks. The zero Run is no run.
type Run struct{ Head, Tail Index }

func (s *Set) newEdge() Index {
	i := s.New()
	s.all[i].State = Edge
	return i
}

func (s *Set) chain(first, second Index) {
	s.all[first].Next, s.all[second].Prev = second, first
}

// Add adds a range of free addresses, and returns the run that contains it. before and after are
// the runs that the range joins on each side, or zero.
func (s *Set) Add(addr cuda.DevicePtr, size int64, class Class, stamp uint64, before, after Run) Run {
	i := s.New()
	b := &s.all[i]
	b.Addr, b.Size, b.Class = addr, size, class
	run := Run{before.Head, after.Tail}
	if before == (Run{}) {
		run.Head = s.newEdge()
		s.chain(run.Head, i)
	} else {
		s.chain(s.all[before.Tail].Prev, i)
		s.Discard(before.Tail)
	}
	if after == (Run{}) {
		run.Tail = s.newEdge()
		s.chain(i, run.Tail)
	} else {
		s.chain(i, s.all[after.Head].Next)
		s.Discard(after.Head)
	}
	s.Put(i, stamp)
	return run
}

// Cut removes a part of free block i from its run, and returns the runs that
// are left on either side.
func (s *Set) Cut(run Run, i Index, addr cuda.DevicePtr, size int64) (before, after Run) {
	i = s.TakeAt(i, addr, size)
	prev, next := s.all[i].Prev, s.all[i].Next
	s.Discard(i)
	if prev == run.Head {
		s.Discard(prev)
	} else {
		before = Run{run.Head, s.newEdge()}
		s.chain(prev, before.Tail)
	}
	if next == run.Tail {
		s.Discard(next)
	} else {
		after = Run{s.newEdge(), run.Tail}
		s.chain(after.Head, next)
	}
	return before, after
}

// Alone reports whether block i is the whole of its run.
func (s *Set) Alone(i Index) bool {
	b := &s.all[i]
	return s.all[b.Prev].State == Edge && s.all[b.Next].State == Edge
}

// SetClass moves all of a run's blocks to a class, and returns the bytes of those that are not free.
func (s *Set) SetClass(run Run, class Class) (taken int64) {
	for i := s.all[run.Head].Next; i != run.Tail; i = s.all[i].Next {
		b := &s.all[i]
		if b.Class = class; b.State == Free {
			s.rebin(i, b)
		} else {
			taken += b.Size
		}
	}
	return taken
}

// Join makes one run of two that have the same class, and whose addresses meet.
func (s *Set) Join(before, after Run) Run {
	first := s.all[after.Head].Next
	s.chain(s.all[before.Tail].Prev, first)
	s.Discard(before.Tail)
	s.Discard(after.Head)
	if b := &s.all[first]; b.State == Free { // it may merge with the block before it
		s.unlink(b)
		s.Put(first, b.Stamp)
	}
	return Run{before.Head, after.Tail}
}

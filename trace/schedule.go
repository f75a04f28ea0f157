package trace

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/pools"
	"github.com/gpumem/gpumem/snapshot"
)

// scheduler puts steps in an order that the trace format can express. A trace has only one capture open at a
// time, so if a program overlapped two captures, one is run to its end before the other begins.
type scheduler struct {
	builder *builder
	err     error
	// PyTorch's streams are pointers, and pools are counted across a process.
	streams, pools numbering
	from           *converter
	past           past
	lastEvent      int

	open *pastCapture
	// rest holds each capture's steps that are still to be added.
	rest map[*pastCapture][]step
}

func schedule(from *converter) (*Trace, error) {
	steps := slices.Concat(from.earlier, from.steps)
	s := &scheduler{builder: newBuilder(), rest: map[*pastCapture][]step{}, from: from, past: past{
		sites: from.snap.Sites, stackRate: from.snap.StackRate, servedPeak: -1, pools: map[uint64]snapshot.Pool{}, streams: map[uint64]snapshot.StreamID{},
	}}
	for _, st := range steps {
		if st.inside {
			s.rest[st.capture] = append(s.rest[st.capture], st)
		}
	}
	for _, st := range steps {
		switch {
		case !st.inside:
			s.outside(st)
		case st.kind == opCapture || st.kind == opLend:
			s.finishCapture()
			s.open, st.capture.graph = st.capture, uint64(s.builder.trace.graphs)
			s.advanceCapture()
		case st.capture == s.open:
			s.advanceCapture()
		}
	}
	if located, is := errors.AsType[*LineError](s.err); is {
		located.InHistory = true
	}
	if s.err != nil {
		return nil, s.err
	}
	s.builder.trace.past = new(s.past)
	return s.builder.finish()
}

func (s *scheduler) outside(st step) {
	if s.open != nil && !s.open.lent && st.kind == opWait && st.object == uint64(s.open.stream) {
		return // it would join the capture
	}
	if s.open != nil && st.stream == uint64(s.open.stream) {
		switch st.kind {
		case opAlloc: // from an eager pool; on this stream, a trace would make it part of the capture
			st.stream = uint64(snapshot.NoStream)
		case opLaunch, opSyncStream:
			if !s.open.lent {
				s.finishCapture()
			}
		}
	}
	if st.capture != nil {
		st.object = st.capture.graph
	}
	s.add(st.line)
}

func (s *scheduler) advanceCapture() {
	st := s.rest[s.open][0]
	s.rest[s.open] = s.rest[s.open][1:]
	if st.kind != opEnd {
		s.add(st.line)
	}
	if st.ends {
		s.add(line{kind: opEnd})
		s.open = nil
	}
}

func (s *scheduler) finishCapture() {
	for s.open != nil {
		s.advanceCapture()
	}
}

func (s *scheduler) add(l line) {
	switch {
	case s.err != nil:
	case len(s.builder.trace.ops) >= maxLines:
		s.err = tooLarge(maxLines, "lines")
	default:
		var site snapshot.SiteID
		switch l.kind {
		case opAlloc:
			site = s.from.sites[l.object]
			if l.event > 0 && l.event == s.from.retried {
				s.past.servedPeak = s.builder.trace.peakLive
			}
		case opCapture, opLend, opClose:
			l.object = s.poolNumber(l.object)
		}
		if l.kind.hasStream() {
			l.stream = s.streamNumber(l.stream)
		}
		if l.kind == opWait {
			l.object = s.streamNumber(l.object)
		}
		s.lastEvent = cmp.Or(l.event, s.lastEvent)
		s.err, s.past.siteOf = s.builder.add(s.lastEvent, l), append(s.past.siteOf, site)
	}
}

func (s *scheduler) streamNumber(id uint64) uint64 {
	number := uint64(s.streams.index(id))
	s.past.streams[number] = snapshot.StreamID(id)
	return number
}

// poolNumber counts from 1, since in a snapshot pool 0 is the default pool.
func (s *scheduler) poolNumber(id uint64) uint64 {
	number := 1 + uint64(s.pools.index(id))
	pool, _ := s.from.snap.FindPool(pools.ID(id))
	pool.Name = cmp.Or(pool.Name, "pool "+strings.TrimPrefix(pool.Pair().String(), "0,"))
	s.past.pools[number] = pool
	return number
}

package trace

import "github.com/gpumem/gpumem/snapshot"

// scheduler puts steps in an order that the format can hold. A trace has one
// capture open at a time, so one that a program overlapped with another is
// brought to its end first.
type scheduler struct {
	builder *builder
	err     error
	// PyTorch's streams are pointers, and pools are counted across a process.
	streams, pools numbering

	open *pastCapture
	// rest holds each capture's steps that are still to be added.
	rest map[*pastCapture][]step
}

func schedule(steps []step) (*Trace, error) {
	s := &scheduler{builder: newBuilder(), rest: map[*pastCapture][]step{}}
	for _, st := range steps {
		if st.inside {
			s.rest[st.capture] = append(s.rest[st.capture], st)
		}
	}
	for _, st := range steps {
		switch {
		case !st.inside:
			s.outside(st)
		case st.kind == opCapture:
			s.finishCapture()
			s.open, st.capture.graph = st.capture, uint64(s.builder.trace.graphs)
			s.advanceCapture()
		case st.capture == s.open:
			s.advanceCapture()
		}
	}
	if s.err != nil {
		return nil, s.err
	}
	return s.builder.finish()
}

func (s *scheduler) outside(st step) {
	if s.open != nil && st.kind == opWait && st.object == uint64(s.open.stream) {
		return // it would join the capture
	}
	if s.open != nil && st.stream == uint64(s.open.stream) {
		switch st.kind {
		case opAlloc: // from an eager pool, which on this stream a trace cannot say
			st.stream = uint64(snapshot.NoStream)
		case opLaunch, opSyncStream:
			s.finishCapture()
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
	number := len(s.builder.trace.ops) + 1
	switch {
	case s.err != nil:
	case number > maxLines:
		s.err = tooLarge(maxLines, "lines")
	default:
		if l.kind.hasStream() {
			l.stream = uint64(s.streams.index(l.stream))
		}
		if l.kind == opWait {
			l.object = uint64(s.streams.index(l.object))
		}
		if l.kind == opCapture || l.kind == opClose {
			l.object = uint64(s.pools.index(l.object))
		}
		s.err = s.builder.add(number, l)
	}
}

package lease

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// The table remembers some adopted streams after their release, because a callback may adopt the
// same stream on every call and should find that stream's cache as it left it. Remembering costs
// host memory, so the table keeps only fewReturned streams at first. It keeps one more, up to
// maxReturned, each time that a stream which it had forgotten is adopted again.
const fewReturned, maxReturned = 8, 128

// Foreign describes a stream that other code created, and the terms on which we adopt it.
type Foreign struct {
	raw      cuda.Stream
	id       uint64 // the driver's id plus 1, or 0 if unknown; the driver reuses handles, but not ids
	options  Options
	exposed  bool // its owner may capture it without telling us
	fleeting bool
}

// Fleeting describes a stream that its owner may destroy without telling us, at any time outside a
// [timeline.Timeline.BeginVisit] and its EndVisit. The holder of the lease must check whether the
// stream is capturing, and must not confuse it with a later stream that gets the same handle.
func Fleeting(raw cuda.Stream, options Options) Foreign {
	return Foreign{raw: raw, options: options, fleeting: true}
}

// CheckContext returns an error unless a stream is of the table's context.
func (t *Table) CheckContext(raw cuda.Stream) error {
	d := t.device
	err := d.Do(func() error {
		ctx, err := d.Driver.StreamGetCtx(raw)
		if err == nil && ctx != d.Context {
			return fmt.Errorf("%w: the stream is of another context", fault.ErrInvalid)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("gpumem: adopt a stream: %w", err)
	}
	return nil
}

// Identify checks that a stream can be adopted, and describes it.
func (t *Table) Identify(raw cuda.Stream, options Options, exposed bool) (Foreign, error) {
	if raw == cuda.StreamPerThread {
		return Foreign{}, fmt.Errorf("%w: the per-thread default stream changes as a goroutine changes threads", fault.ErrInvalid)
	}
	f := Foreign{raw: max(raw, cuda.StreamLegacy), options: options, exposed: exposed}
	if err := t.CheckContext(f.raw); err != nil {
		return Foreign{}, err
	}
	id, capturing, err := t.device.Identify(f.raw)
	if err != nil {
		return Foreign{}, fmt.Errorf("gpumem: adopt a stream: %w", err)
	}
	if !capturing { // a capturing stream cannot be asked for its id, so it gets a new cache
		f.id = id + 1
	}
	return f, nil
}

// Readopt returns the entry from when the same stream was last adopted on the same terms, or nil.
func (t *Table) Readopt(f Foreign) *Stream {
	t.mu.Lock()
	defer t.mu.Unlock()
	i := slices.IndexFunc(t.returned, func(s *Stream) bool { return s.foreign == f })
	if k := slices.Index(t.forgotten, f); k >= 0 && f.id != 0 {
		t.forgotten, t.cameBack = slices.Delete(t.forgotten, k, k+1), t.cameBack+1
	}
	if i < 0 || f.id == 0 || t.byHandle[f.raw] != nil {
		return nil
	}
	s := t.returned[i]
	t.returned, t.byHandle[f.raw] = slices.Delete(t.returned, i, i+1), s
	s.Line.SetRetired(false)
	return s
}

// Adopt initializes s, which must be zero, as the table's entry for a stream that other code created.
func (t *Table) Adopt(s *Stream, f Foreign) error {
	s.options, s.foreign = f.options, f
	if !t.add(s, f.raw) {
		return fmt.Errorf("%w: the stream is ours or adopted already", fault.ErrBusy)
	}
	return nil
}

// giveBack returns an adopted stream to its owner, and remembers its entry for Readopt. If the
// table then remembers too many entries, giveBack returns the oldest for the caller to remove.
func (t *Table) giveBack(s *Stream) (surplus *Stream) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.Line.SetRetired(true)
	delete(t.byHandle, s.Line.Raw)
	t.returned = append(t.returned, s)
	if len(t.returned) > min(fewReturned+t.cameBack, maxReturned) {
		surplus = t.returned[0]
		t.returned = slices.Delete(t.returned, 0, 1)
		t.forgotten = append(t.forgotten[max(0, len(t.forgotten)-maxReturned):], surplus.foreign)
	}
	return surplus
}

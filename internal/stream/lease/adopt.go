package lease

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// Some adopted streams are remembered after their release. A callback may adopt one stream
// for each call, and should find its cache as it left it. Each costs host memory, so the
// table remembers more than a few only if those that it forgets come back.
const fewReturned, maxReturned = 8, 128

// Foreign is a stream of other code's, and the terms on which it is adopted.
type Foreign struct {
	raw      cuda.Stream
	id       uint64 // unlike the handle, it never comes to mean another stream
	options  Options
	exposed  bool // that code may capture it without telling us
	fleeting bool
}

// Fleeting describes a stream that may be destroyed outside the visits of its timeline. Whoever
// leases it must tell it from later streams with the same handle, and look for captures of it.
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

// Identify checks that a stream can be adopted.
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
	if !capturing { // without an id, the stream only gets a new cache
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

// Adopt makes s, which is zero, stand for a stream of other code's.
func (t *Table) Adopt(s *Stream, f Foreign) error {
	s.options, s.foreign = f.options, f
	if !t.add(s, f.raw) {
		return fmt.Errorf("%w: the stream is ours or adopted already", fault.ErrBusy)
	}
	return nil
}

// giveBack lets the owner have an adopted stream again. It returns the entry that this
// pushes out, or nil.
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

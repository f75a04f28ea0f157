// Package scope frees the buffers that were allocated during a call.
package scope

import (
	"errors"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/stream/lease"
)

// Buffer is what a scope needs of a buffer of type B.
type Buffer[B any] interface {
	comparable
	// Identity is equal for a buffer and all its views.
	Identity() B
	// Check fails once the buffer is freed.
	Check() error
	Free() error
}

// Stack is the open scopes of one stream. The zero Stack has none.
type Stack[B Buffer[B]] struct {
	innermost atomic.Pointer[Scope[B]]
}

// Scope is the buffers allocated during one call of [Stack.Run].
type Scope[B Buffer[B]] struct {
	outer *Scope[B]
	lease lease.Number // a scope never takes the buffers of the stream's next holder
	ended atomic.Bool

	mu      sync.Mutex // guards the fields below
	buffers []B
	kept    map[B]struct{}
}

// Run runs f in a new scope. It then frees the buffers that were added to the scope and not kept.
func (st *Stack[B]) Run(holder lease.Number, f func(*Scope[B]) error) (err error) {
	s := &Scope[B]{outer: st.innermost.Load().open(holder), lease: holder, kept: map[B]struct{}{}}
	st.innermost.Store(s)
	defer func() {
		s.ended.Store(true)
		st.innermost.CompareAndSwap(s, s.open(holder))
		err = errors.Join(err, s.end())
	}()
	return f(s)
}

// Add gives a new buffer to the holder's innermost scope, if there is one.
func (st *Stack[B]) Add(holder lease.Number, b B) { st.innermost.Load().open(holder).add(b) }

// open returns the holder's innermost scope that has not ended, among s and those
// around it, or nil. The scopes of goroutines that share a stream can end in any order.
func (s *Scope[B]) open(holder lease.Number) *Scope[B] {
	for s != nil && (s.ended.Load() || s.lease != holder) {
		s = s.outer
	}
	return s
}

// add does nothing to a nil Scope.
func (s *Scope[B]) add(b B) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.buffers) == cap(s.buffers) { // drop freed buffers, or a long scope would grow without bound
		s.buffers = slices.DeleteFunc(s.buffers, func(b B) bool { return b.Check() != nil })
		s.buffers = slices.Grow(s.buffers, len(s.buffers)+16)
	}
	s.buffers = append(s.buffers, b)
}

// Keep exempts a buffer, or the buffer behind a view, from being freed when the scope ends.
func (s *Scope[B]) Keep(b B) {
	if s == nil || s.kept == nil { // Run did not make it, so it will free nothing
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.kept[b.Identity()] = struct{}{}
}

// keeps reports whether Keep was called for b on s, or on a scope around s.
func (s *Scope[B]) keeps(b B) bool {
	if s == nil {
		return false
	}
	s.mu.Lock()
	_, kept := s.kept[b.Identity()]
	s.mu.Unlock()
	return kept || s.outer.keeps(b)
}

func (s *Scope[B]) end() (err error) {
	s.mu.Lock()
	buffers := s.buffers
	s.buffers = nil
	s.mu.Unlock()
	for _, b := range buffers {
		if s.keeps(b) {
			s.open(s.lease).add(b)
		} else if freeErr := b.Free(); err == nil && !errors.Is(freeErr, fault.ErrFreed) {
			err = freeErr
		}
	}
	return err
}

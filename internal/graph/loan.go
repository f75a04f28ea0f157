package graph

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/graph/launch"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/snapshot"
)

// Loan is one call of lent work. Once that has returned, its methods fail.
type Loan struct {
	lender *lender
	stream heap.Stream
	member launch.Member // it guards the transient outputs
	hook   heap.Loan

	mu sync.Mutex // guards the fields below, and comes before the arenas' locks
	// began is an epoch of the stream that follows the pool's earlier launches. It is 0 unless
	// the loan is open.
	began     uint64
	buffers   []heap.Buffer // on the scratch; some may have been freed
	transient map[heap.Buffer]struct{}
	lasting   []heap.Buffer
}

var errEnded = fmt.Errorf("%w: the lent work has returned", fault.ErrClosed)

func (l *Loan) open(began uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.began = began
}

// whileOpen runs f under the loan's lock, unless the loan has ended.
func (l *Loan) whileOpen(f func() error) error {
	if l == nil || l.lender == nil {
		return fmt.Errorf("%w: the lent work is nil or zero", fault.ErrInvalid)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.began == 0 {
		return errEnded
	}
	return f()
}

func (l *Loan) log(action snapshot.Action, addr cuda.DevicePtr) {
	pool := l.lender.pool
	pool.Heap().Events.Add(snapshot.Event{Action: action, Addr: uint64(addr), Pool: pool.ID(), Stream: l.stream.ID()})
}

// hook is a loan as the heap sees it.
type hook struct{ *Loan }

// Cache implements [heap.Loan].
func (h hook) Cache(plain bool) *heap.Cache {
	if plain {
		return h.lender.plain
	}
	return h.lender.usual
}

// Allocated implements [heap.Loan].
func (h hook) Allocated(b heap.Buffer) error {
	err := h.whileOpen(func() error {
		if len(h.buffers) == cap(h.buffers) { // drop the freed buffers, so that a long loan's list stays short
			h.buffers = slices.DeleteFunc(h.buffers, func(b heap.Buffer) bool { return b.Check() != nil })
			h.buffers = slices.Grow(h.buffers, len(h.buffers)+16)
		}
		h.buffers = append(h.buffers, b)
		return b.With(func(c *heap.Cache, i blocks.Index) error {
			// The arena does not know that graphs used this memory. Stamp the block so that
			// its first use on another stream waits for their launches.
			c.Restamp(i, max(c.At(i).Stamp, h.began))
			return nil
		})
	})
	if err != nil {
		b.Discard()
	}
	return err
}

// MarkTransient keeps a buffer of the loan, until the pool's next launch overwrites it.
func (l *Loan) MarkTransient(b heap.Buffer) error {
	return l.whileOpen(func() error {
		if h := b.Heap(); h != nil && h != l.stream.Heap() {
			return fault.ErrOtherAllocator
		}
		return b.With(func(c *heap.Cache, i blocks.Index) error {
			ours := c == l.lender.usual || c == l.lender.plain
			if guard := c.Guard(i); !ours || guard != nil && guard != &l.member {
				return fmt.Errorf("%w: only a buffer allocated in this lent work can be transient", fault.ErrInvalid)
			}
			c.SetGuard(i, &l.member)
			// Streams that have the buffer's address already may go on reading it after the
			// loan, so the next launch must wait for them.
			err := l.member.Admit(c.Line())
			for _, user := range c.Users(i) {
				err = cmp.Or(err, l.member.Admit(user))
			}
			if l.transient == nil {
				l.transient = map[heap.Buffer]struct{}{}
			}
			l.transient[b.Identity()] = struct{}{}
			return err
		})
	})
}

// AllocLasting allocates from the loan's pool, but outside every window.
func (l *Loan) AllocLasting(request arena.Request) (heap.Buffer, error) {
	if err := l.whileOpen(func() error { return nil }); err != nil {
		return heap.Buffer{}, err
	}
	b, err := l.stream.Allocate(l.lender.pool, request)
	if err != nil || request.N == 0 {
		return b, err
	}
	l.log(snapshot.Lasting, b.Addr())
	err = l.whileOpen(func() error {
		l.lasting = append(l.lasting, b)
		return nil
	})
	if err != nil {
		b.Discard()
		return heap.Buffer{}, err
	}
	return b, nil
}

// end frees the loan's scratch buffers. If the work failed, it frees the transient and lasting
// buffers too. It returns the emptied list of buffers, for the next loan to reuse.
func (l *Loan) end(succeeded bool) []heap.Buffer {
	l.mu.Lock()
	buffers, transient, lasting := l.buffers, l.transient, l.lasting
	l.began, l.buffers, l.transient, l.lasting = 0, nil, nil, nil
	l.mu.Unlock()
	if !succeeded {
		buffers, transient = append(buffers, lasting...), nil
	}
	for _, b := range buffers {
		if _, kept := transient[b.Identity()]; !kept && b.Free() != nil {
			b.Discard() // the device has failed, or the work has freed it already
		}
	}
	clear(buffers)
	return buffers[:0]
}

package heap

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/arena"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/pages"
)

// Alloc allocates from the default pool or, in a capture, from the graph's.
func (s Stream) Alloc(n int64) (Buffer, error) {
	if s.quiet() && uint64(n-1) < blocks.MaxSize {
		c := s.state.cache
		if ref, addr := c.Alloc(n); ref != 0 {
			return Buffer{c, ref, addr, n}, nil
		}
	}
	return s.allocate(nil, n, 0)
}

// Alloc allocates from the pool on a running or capturing stream.
func (p *Handle) Alloc(s Stream, n int64) (Buffer, error) {
	if p.unmade() {
		return Buffer{}, errNoPool
	}
	if s.quiet() && uint64(n-1) < blocks.MaxSize && !p.use.Released() {
		if c := s.state.recentOf(p.pool).Load(); c != nil && c.pool == p.pool {
			if ref, addr := c.Alloc(n); ref != 0 {
				return Buffer{c, ref, addr, n}, nil
			}
		}
	}
	if err := s.Check(); err != nil {
		return Buffer{}, err
	}
	if p.pool.heap != s.state.heap {
		return Buffer{}, fault.ErrOtherAllocator
	}
	if p.use.Released() {
		return Buffer{}, errPoolClosed
	}
	return s.allocate(p.pool, n, 0)
}

// AllocAligned is Alloc at a multiple of align.
func (s Stream) AllocAligned(n, align int64) (Buffer, error) {
	if align <= 0 || align > pages.UnitSize || align&(align-1) != 0 {
		return Buffer{}, fmt.Errorf("%w: alignment %d is not a power of two up to 2 MiB", fault.ErrInvalid, align)
	}
	return s.allocate(nil, n, align)
}

func checkSize(n int64) error {
	if n < 0 || n > blocks.MaxSize {
		return fmt.Errorf("%w: size %d is not between 0 and 1 TiB", fault.ErrInvalid, n)
	}
	return nil
}

// allocate serves every kind of device allocation. With a nil pool, the stream's
// state chooses one.
func (s Stream) allocate(pool *Pool, n, align int64) (Buffer, error) {
	part, err := s.route()
	if err == nil {
		err = checkSize(n)
	}
	if err != nil || n == 0 {
		return Buffer{}, err
	}
	h := s.state.heap
	request := arena.Request{N: n, Align: align, Born: h.era.Load()}
	b, err := s.serve(pool, part, request, false)
	if errors.Is(err, pages.ErrNoAddresses) {
		b, err = s.serve(pool, part, request, true)
	}
	if err != nil {
		return Buffer{}, err
	}
	// In a capture, only the graph's own buffers can be filled.
	if h.config.Poison && (part == nil || pool == nil) {
		if err := b.poisonNew(); err != nil {
			return Buffer{}, errors.Join(err, b.Free())
		}
	}
	s.state.scope.Load().add(b)
	return b, nil
}

func (s Stream) serve(pool *Pool, part *part, request arena.Request, plain bool) (b Buffer, err error) {
	st := s.state
	c := st.cache
	switch {
	case pool != nil:
		c, err = pool.eagerCache(st, plain)
	case part != nil:
		c, err = part.cache(plain)
	case plain:
		c, err = st.heap.defaultPool.eagerCache(st, plain)
	}
	if err != nil {
		return Buffer{}, err
	}
	c.Lock()
	if c.graph == nil || c.inCapture {
		b = c.serve(request)
	}
	c.Unlock()
	if b.cache != nil {
		return b, nil
	}
	request.Missed = true
	return st.heap.miss(s, c, request, part == nil)
}

// serve returns a cached block, or the zero Buffer. The caller holds the lock.
func (c *cache) serve(request arena.Request) Buffer {
	if ref := c.Serve(request); ref != 0 {
		return c.buffer(ref.Index())
	}
	return Buffer{}
}

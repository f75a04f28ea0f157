package heap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/mem/pages"
	"github.com/gpumem/gpumem/internal/mem/place"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Alloc allocates from the default pool or, in a capture, from the graph's.
func (s Stream) Alloc(n int64) (Buffer, error) {
	if s.fast() && uint64(n-1) < blocks.MaxSize {
		c := s.state.cache
		if ref, addr := c.Alloc(n); ref != 0 {
			return Buffer{c, ref, addr, n}, nil
		}
	}
	return s.Allocate(nil, arena.Request{N: n})
}

// TryAlloc is Alloc's fast path alone. It returns the zero Buffer if the request needs the slow path.
func (s Stream) TryAlloc(n int64) Buffer {
	if s.fast() && uint64(n-1) < blocks.MaxSize {
		if ref, addr := s.state.cache.Alloc(n); ref != 0 {
			return Buffer{s.state.cache, ref, addr, n}
		}
	}
	return Buffer{}
}

// Alloc allocates from the pool on a running or capturing stream.
func (p *Handle) Alloc(s Stream, n int64) (Buffer, error) {
	if p.zero() {
		return Buffer{}, errNoPool
	}
	if s.fast() && uint64(n-1) < blocks.MaxSize && !p.use.Released() {
		if c := s.state.recentOf(p.pool).Load(); c != nil && c.Pool == p.pool {
			if ref, addr := c.Alloc(n); ref != 0 {
				return Buffer{c, ref, addr, n}, nil
			}
		}
	}
	return p.AllocAligned(s, n, 1)
}

// AllocAligned is Alloc at a multiple of align.
func (s Stream) AllocAligned(n, align int64) (Buffer, error) {
	if err := checkAlignment(align); err != nil {
		return Buffer{}, err
	}
	return s.Allocate(nil, arena.Request{N: n, Align: align})
}

// AllocAligned is Alloc at a multiple of align.
func (p *Handle) AllocAligned(s Stream, n, align int64) (Buffer, error) {
	if err := cmp.Or(checkAlignment(align), s.Check()); err != nil {
		return Buffer{}, err
	}
	pool, err := p.PoolIn(s.state.heap)
	if err != nil {
		return Buffer{}, err
	}
	return s.Allocate(pool, arena.Request{N: n, Align: align})
}

func checkAlignment(align int64) error {
	if align <= 0 || align > pages.UnitSize || align&(align-1) != 0 {
		return fmt.Errorf("%w: alignment %d is not a power of two up to 2 MiB", fault.ErrInvalid, align)
	}
	return nil
}

// CheckSize refuses a size that no buffer can have.
func CheckSize(n int64) error {
	if n < 0 || n > blocks.MaxSize {
		return fmt.Errorf("%w: size %d is not between 0 and 1 TiB", fault.ErrInvalid, n)
	}
	return nil
}

// Allocate serves every kind of device allocation, with no fast path. If pool is nil, the
// buffer comes from the stream's capture or lent work, or else from the default pool.
func (s Stream) Allocate(pool *Pool, request arena.Request) (Buffer, error) {
	part, err := s.Route()
	if err != nil {
		return Buffer{}, err
	}
	return s.AllocateIn(part, pool, request)
}

// AllocateIn is Allocate for a caller that already has the result of [Stream.Route]. It saves
// asking again, which can take a driver call.
func (s Stream) AllocateIn(part Part, pool *Pool, request arena.Request) (Buffer, error) {
	if err := CheckSize(request.N); err != nil || request.N == 0 {
		return Buffer{}, err
	}
	h := s.state.heap
	var loan Loan
	if pool == nil && part == nil {
		loan = s.Loan()
	}
	b, err := s.serve(pool, part, loan, request, false)
	if errors.Is(err, pages.ErrNoAddresses) { // cuMemAlloc needs none of our addresses
		b, err = s.serve(pool, part, loan, request, true)
	}
	if err == nil && loan != nil {
		err = loan.Allocated(b)
	}
	if err != nil {
		return Buffer{}, err
	}
	// In a capture, only the graph's own buffers can be filled.
	if h.config.Poison && request.At == 0 && (part == nil || pool == nil) {
		if err := b.poisonNew(); err != nil {
			return Buffer{}, errors.Join(err, b.Free())
		}
	}
	if h.Device.Watched() && (part == nil || pool != nil) {
		h.Captures.Allocated(b)
	}
	s.state.scopes.Add(s.lease, b)
	return b, nil
}

func (s Stream) serve(pool *Pool, part Part, loan Loan, request arena.Request, plain bool) (b Buffer, err error) {
	c := s.state.cache
	switch {
	case pool != nil:
		c, err = s.state.cacheOf(pool, plain)
	case part != nil:
		c, err = part.Cache(plain)
	case loan != nil:
		c = loan.Cache(plain)
	case plain:
		c, err = s.state.cacheOf(c.Pool, plain)
	}
	if err != nil {
		return Buffer{}, err
	}
	if request.At != 0 {
		return c.allocAt(request)
	}
	c.Exclusive(func() {
		if c.serves() == nil {
			b = c.Hit(request)
		}
	})
	if b.cache != nil {
		return b, nil
	}
	if request.Means == arena.HitOnly {
		return b, ErrBeyondMeans
	}
	request.Missed = true
	return s.miss(c, request, part)
}

// allocAt serves a request for a given address. Like a trim, it waits only for work that needs
// a wait for the whole device, since nothing else would show that such work has finished.
func (c *Cache) allocAt(request arena.Request) (b Buffer, err error) {
	err = c.Pool.heap.Exclusive(func(st *State) (err error) {
		region := &st.home
		if ordered, ok := c.backing.(*orderedBacking); ok {
			region = ordered.region
		}
		var work timeline.Fences
		try := func() {
			var ref arena.Ref
			if err = c.serves(); err == nil {
				ref, work, err = region.PlaceAt(place.Job{Request: request, Arena: &c.Arena})
			}
			if err == nil {
				b = c.Buffer(ref.Index())
			}
		}
		c.Exclusive(try)
		if i := slices.IndexFunc(work, timeline.Fence.NeedsWholeDevice); i >= 0 {
			if err = st.Await(context.Background(), work[i]); err == nil {
				c.Exclusive(try)
			}
		}
		return err
	})
	return b, err
}

// Hit returns a cached block, or the zero Buffer. The caller holds the cache's lock.
func (c *Cache) Hit(request arena.Request) Buffer {
	if ref := c.Serve(request); ref != 0 {
		return c.Buffer(ref.Index())
	}
	return Buffer{}
}

// miss serves a request that c has no block for.
func (s Stream) miss(c *Cache, request arena.Request, part Part) (b Buffer, err error) {
	c.missing.Inc()
	defer c.missing.Dec()
	err = s.state.heap.Exclusive(func(st *State) error {
		if err := st.reclaimAbandoned(); err != nil {
			return err
		}
		st.misses++
		c.asDonor.missed()
		d := Demand{Size: request.N, Pool: c.Pool, Stream: s.ID(), Tag: request.Tag, Cache: c}
		job := func(tight bool) (err error) {
			if tight && part != nil { // other streams may have freed memory while it waited
				part.ReadNodes()
			}
			c.Exclusive(func() { b, err = st.attempt(c, request, tight) })
			return err
		}
		if part == nil {
			d.Borrower = s
		} else { // a capturing stream cannot be made to wait for work outside its capture
			d.Context = part.Context()
		}
		var err error
		if request.Means <= arena.Tentative {
			err = st.satisfy(d, job, func(d Demand, shortage error) (err error) {
				if b, err = st.spill(d, request, shortage); isShortage(err) && request.Means == arena.Tentative {
					return ErrBeyondMeans
				}
				return err
			})
		} else if err = st.try(d, job, false); isShortage(err) {
			return ErrBeyondMeans
		}
		if err == nil && c.Whole && part == nil {
			st.shedOutgrown()
		}
		return err
	})
	return b, err
}

// attempt serves a request from memory whose work has finished, or by growing. The
// caller holds the cache's lock.
func (st *State) attempt(c *Cache, request arena.Request, tight bool) (Buffer, error) {
	if err := c.serves(); err != nil {
		return Buffer{}, err
	}
	if request.Size() > c.device.Total {
		return Buffer{}, pages.DeviceFull
	}
	c.DrainUpTo(arena.PatienceFor(tight), true)
	request.Thorough = tight
	if b := c.Hit(request); b.cache != nil {
		return b, nil
	}
	st.sweep(c, tight)
	for _, donor := range st.neighbours(c, tight) {
		for took := true; took; {
			if b, err := st.place(c, request, Effort{Tight: tight}); !errors.Is(err, place.ErrMustGrow) {
				return b, err
			}
			took = st.takeHoles(c, donor, request.Padded(), nil) > 0
		}
	}
	return st.place(c, request, Effort{Grow: true, Tight: tight})
}

func (st *State) place(c *Cache, request arena.Request, effort Effort) (Buffer, error) {
	ref, err := c.backing.Place(st, c, request, effort)
	if err != nil {
		return Buffer{}, err
	}
	if ref == 0 {
		panic(fmt.Sprintf("gpumem: no block for %+v after making room in an arena of %d bytes with %+v", request, c.Size(), c.Counts()))
	}
	return c.Buffer(ref.Index()), nil
}

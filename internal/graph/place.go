package graph

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/mem/arena"
	"github.com/gpumem/gpumem/internal/mem/blocks"
	"github.com/gpumem/gpumem/internal/stream/timeline"
)

// Place is where a buffer lay. The zero Place is that of the empty buffer.
type Place struct {
	cache *heap.Cache
	at    *arena.Position
}

// PlaceOf returns where a live buffer of the pool lies.
func (p *Pool) PlaceOf(b heap.Buffer) (place Place, err error) {
	pool, err := p.orderedPool()
	if err != nil {
		return place, err
	}
	err = b.With(func(c *heap.Cache, i blocks.Index) error {
		if c.Pool != pool {
			return fmt.Errorf("%w: the buffer is of another pool", fault.ErrInvalid)
		}
		pool.KeepMappings()
		pool.SetRecycling(true)
		at := c.PositionOf(i)
		place = Place{c, &at}
		return nil
	})
	return place, err
}

// AllocAt returns a buffer at a place, with the bytes that are there. It waits for the
// other streams that used the buffers freed there.
func (p *Pool) AllocAt(place Place) (b heap.Buffer, err error) {
	if _, err := p.orderedPool(); err != nil {
		return b, err
	}
	for {
		var pending timeline.Fences
		err := p.handle.Exclusive(func(_ *heap.State, pool *heap.Pool) (err error) {
			switch c := place.cache; {
			case c == nil:
			case c.Pool != pool:
				err = fmt.Errorf("%w: the place is in another pool", fault.ErrInvalid)
			case !pool.Awake():
				err = fault.ErrAsleep
			case c.Line().IsLane():
				err = fmt.Errorf("%w: allocate at a place", fault.ErrCapturing)
			default:
				c.Exclusive(func() { b, pending, err = place.take() })
			}
			return err
		})
		if len(pending) == 0 {
			return b, err
		}
		if slices.ContainsFunc(pending, inOpenCapture) {
			return heap.Buffer{}, fmt.Errorf("%w: an open capture uses the place", fault.ErrBusy)
		}
		if err := pending.Wait(context.Background()); err != nil {
			return heap.Buffer{}, err
		}
	}
}

func inOpenCapture(f timeline.Fence) bool { return f.Line.IsLane() && !f.Passed() }

func (p Place) take() (heap.Buffer, timeline.Fences, error) {
	ref, pending, err := p.cache.ServeAt(*p.at)
	if err != nil {
		return heap.Buffer{}, pending, err
	}
	b := p.cache.Buffer(ref.Index())
	followLaunches(p.cache, ref.Index())
	return b, nil, nil
}

// followLaunches makes a new buffer's first use on another stream wait for all work so far on
// the buffer's own stream. A graph that uses the block may have been launched there after the
// block was freed. The caller holds the cache's lock.
func followLaunches(c *heap.Cache, i blocks.Index) { c.Restamp(i, c.Now().Epoch) }

// Restore returns the pool to a checkpoint: it frees every buffer that is not at one of
// places, and allocates a buffer at each place that has none. It returns the new buffers. It
// does all its checks, and all its waits for other streams, before it frees anything.
func (p *Pool) Restore(places []Place) (buffers []heap.Buffer, err error) {
	var work timeline.Fences
	err = p.handle.Exclusive(func(_ *heap.State, pool *heap.Pool) (err error) {
		_, work, err = planRestore(pool, places)
		return err
	})
	if err == nil {
		err = work.Wait(context.Background())
	}
	if err != nil {
		return nil, err
	}
	err = p.handle.Exclusive(func(_ *heap.State, pool *heap.Pool) error {
		kept, _, err := planRestore(pool, places)
		if err != nil {
			return err
		}
		for _, c := range pool.Caches() {
			for _, b := range c.LiveBuffers() {
				if kept[c][b.Record()] {
					continue
				}
				if len(work) > 0 { // or the free would wait for those streams again
					c.Exclusive(func() { c.ForgetWork(b.Record()) })
				}
				err = errors.Join(err, b.Free())
			}
		}
		for _, place := range places {
			place.cache.Exclusive(func() {
				if i := place.cache.LiveAt(*place.at); i != blocks.None {
					followLaunches(place.cache, i)
					return
				}
				b, _, failure := place.take() // it fails only if the pool was used during the restore
				if err = errors.Join(err, failure); failure == nil {
					buffers = append(buffers, b)
				}
			})
		}
		return err
	})
	return buffers, err
}

// planRestore returns the buffers that are at their places already. If any place lacks its buffer, it
// also returns other streams' work on the rest of the pool, which the restore must wait for.
func planRestore(pool *heap.Pool, places []Place) (kept map[*heap.Cache]map[blocks.Index]bool, work timeline.Fences, err error) {
	if !pool.Awake() {
		return nil, nil, fault.ErrAsleep
	}
	kept = map[*heap.Cache]map[blocks.Index]bool{}
	for _, c := range pool.Caches() {
		if kept[c] = map[blocks.Index]bool{}; c.Line().IsLane() {
			return nil, nil, fmt.Errorf("%w: restore a checkpoint of its pool", fault.ErrCapturing)
		}
	}
	complete := true
	for _, place := range places {
		c := place.cache
		if kept[c] == nil {
			return nil, nil, fmt.Errorf("%w: a stream of the checkpoint has been retired", fault.ErrReleased)
		}
		c.Exclusive(func() {
			if i := c.LiveAt(*place.at); i != blocks.None {
				kept[c][i] = true
				return
			}
			complete = false
			for i := range c.Occupants(*place.at) { // an open capture would hold a buffer that we freed
				if c.Held(i) || c.At(i).State == blocks.Live && pool.Heap().Device.Capturing() {
					err = fmt.Errorf("%w: a graph of another pool, or an open capture, keeps a buffer that is in the checkpoint's way", fault.ErrBusy)
				}
			}
		})
	}
	if !complete {
		pool.EachCache(func(c *heap.Cache) { c.OtherWork(&work, kept[c]) })
	}
	if slices.ContainsFunc(work, inOpenCapture) {
		err = fmt.Errorf("%w: an open capture uses the pool", fault.ErrBusy)
	}
	return kept, work, err
}

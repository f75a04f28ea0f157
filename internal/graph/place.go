package graph

import (
	"context"
	"fmt"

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

// PlaceOf returns the place of a live buffer of an ordered pool.
func PlaceOf(pool *heap.Pool, b heap.Buffer) (place Place, err error) {
	err = b.With(func(c *heap.Cache, i blocks.Index) error {
		if c.Pool != pool {
			return fmt.Errorf("%w: the buffer is of another pool", fault.ErrInvalid)
		}
		at := c.PositionOf(i)
		place = Place{c, &at}
		return nil
	})
	return place, err
}

// AllocAt returns a buffer at a place, with the bytes that are there. It waits for the
// other streams that used the buffers freed there.
func AllocAt(handle *heap.Handle, place Place) (b heap.Buffer, err error) {
	for {
		var pending timeline.Fences
		err := handle.Exclusive(func(_ *heap.State, pool *heap.Pool) (err error) {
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
		if err != nil || len(pending) == 0 {
			return b, err
		}
		for _, f := range pending {
			if f.Line.IsLane() && !f.Passed() {
				return heap.Buffer{}, fmt.Errorf("%w: an open capture uses the place", fault.ErrBusy)
			}
		}
		if err := pending.Wait(context.Background()); err != nil {
			return heap.Buffer{}, err
		}
	}
}

func (p Place) take() (heap.Buffer, timeline.Fences, error) {
	ref, pending, err := p.cache.ServeAt(*p.at)
	if err != nil {
		return heap.Buffer{}, nil, fmt.Errorf("%w: another buffer is at the place", err)
	}
	if ref == 0 {
		return heap.Buffer{}, pending, nil
	}
	b := p.cache.Buffer(ref.Index())
	FollowLaunches(p.cache, ref.Index())
	return b, nil, nil
}

// FollowLaunches makes a new buffer's first use elsewhere wait for its stream's work so
// far, where a graph may have been launched since the block was freed. The caller holds
// the cache's lock.
func FollowLaunches(c *heap.Cache, i blocks.Index) { c.At(i).Stamp = c.Now().Epoch }

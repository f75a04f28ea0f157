//go:build linux && cgo

package capi

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capi/internal/service"
	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/cuda/sim"
	"github.com/gpumem/gpumem/internal/core"
)

func (c caller) allocIn(on service.Stream, size uint64, pool service.ID) cuda.DevicePtr {
	c.t.Helper()
	p, err := c.Alloc(on, size, pool, 0)
	c.must(err)
	return p
}

// wantAt asks for an address, which must fail with want unless that is nil.
func (c caller) wantAt(want error, on service.Stream, size uint64, pool service.ID, at cuda.DevicePtr) {
	c.t.Helper()
	if p, err := c.AllocAt(on, size, pool, 0, at); !errors.Is(err, want) || err == nil && p != at {
		c.t.Fatalf("%d bytes at %#x: got %#x and error %v, want %v", size, at, p, err, want)
	}
	c.must((*core.Allocator)(c.Allocators()[0]).Check())
}

func TestAllocAtTakesAnyFreePartOfItsOwnMemory(t *testing.T) {
	for name, kind := range map[string]service.PoolKind{"graph": service.GraphPool, "eager": service.EagerPool, "plain": service.PlainPool} {
		t.Run(name, func(t *testing.T) {
			c := newCaller(t)
			on := c.stream(0)
			pool, err := c.OpenPool(0, name, kind)
			c.must(err)
			p := c.allocIn(on, 32*miB, pool)
			c.wantAt(alloc.ErrBusy, on, miB, pool, p)
			c.must(c.Free(p, 0))
			large, small := p.Add(9*miB), p.Add(512)
			c.wantAt(nil, on, 10*miB, pool, large)
			c.wantAt(nil, on, 100, pool, small)
			c.wantAt(alloc.ErrBusy, on, 10*miB, pool, p.Add(miB))
			c.wantAt(alloc.ErrInvalid, on, 10*miB, pool, p.Add(30*miB))
			c.wantAt(alloc.ErrInvalid, on, miB, pool, p.Add(20*miB+4))
			c.wantAt(alloc.ErrInvalid, on, miB, pool, ^cuda.DevicePtr(0)&^511)
			c.wantAt(alloc.ErrInvalid, on, miB, 0, p.Add(20*miB))
			c.wantAt(alloc.ErrInvalid, c.stream(0), miB, pool, p.Add(20*miB))
			c.must(errors.Join(c.Free(large, 0), c.Free(small, 0)))
		})
	}
}

func TestAllocAtJoinsNoPlainSegments(t *testing.T) {
	c := newCaller(t)
	on := c.stream(0)
	pool, err := c.OpenPool(0, "plain", service.PlainPool)
	c.must(err)
	small, large := c.allocIn(on, 100, pool), c.allocIn(on, 4*miB, pool)
	c.must(errors.Join(c.Free(small, 0), c.Free(large, 0)))
	c.wantAt(alloc.ErrInvalid, on, 5*miB, pool, min(small, large))
}

// stitched returns a buffer of 64 MiB that is made of two holes, and the buffer between them.
func (c caller) stitched(on service.Stream, pool service.ID) (p, between cuda.DevicePtr) {
	first, between, last := c.allocIn(on, 32*miB, pool), c.allocIn(on, 32*miB, pool), c.allocIn(on, 32*miB, pool)
	c.must(errors.Join(c.Free(first, 0), c.Free(last, 0)))
	if p = c.allocIn(on, 64*miB, pool); c.Allocators()[0].Stats().Reserved > 96*miB {
		c.t.Fatal("the buffer was not stitched")
	}
	return p, between
}

func TestAllocAtReturnsToAStitchedAddress(t *testing.T) {
	c := newCaller(t)
	on, pool := c.stream(0), c.graphPool("graphs")
	p, between := c.stitched(on, pool)
	c.must(c.Free(p, 0))
	inTheWay := c.allocIn(on, 8*miB, pool)
	c.wantAt(alloc.ErrBusy, on, 64*miB, pool, p)
	c.must(c.Free(inTheWay, 0))
	c.wantAt(alloc.ErrInvalid, on, 64*miB, 0, p)
	c.wantAt(nil, on, 64*miB, pool, p)
	c.must(errors.Join(c.sim.Enqueue(on.Handle, sim.Write(p, 64*miB)), c.Free(p, 0), c.Free(between, 0)))
}

func TestAllocAtRevivesABufferThatAGraphKeeps(t *testing.T) {
	c := newCaller(t)
	on, pool := c.stream(0), c.graphPool("gradients")
	p, between := c.stitched(on, pool)
	_, exec := c.capture(on, c.graphPool("optimizer"), func() { c.must(c.sim.Enqueue(on.Handle, sim.Read(p, 64*miB))) })
	for _, size := range []uint64{64 * miB, 64*miB - 100} {
		c.must(c.Free(p, 0))
		c.wantHeld(0, 64*miB)
		c.wantAt(alloc.ErrBusy, on, 48*miB, pool, p)
		c.wantAt(nil, on, size, pool, p)
		c.wantHeld(0, 0)
		c.run(exec, on)
	}
	c.must(errors.Join(c.Free(p, 0), c.Free(between, 0)))
}

func TestAllocAtWaitsForNoOtherStream(t *testing.T) {
	c := newCaller(t)
	on, reader := c.stream(0), c.stream(0)
	p := c.allocIn(on, callerSize, 0)
	c.must(errors.Join(c.Use(p, reader), c.sim.Enqueue(reader.Handle, sim.Write(p, callerSize)), c.Free(p, 0)))
	c.wantAt(alloc.ErrBusy, on, callerSize, 0, p)
	c.must(c.Synchronize(0))
	c.wantAt(nil, on, callerSize, 0, p)
	c.must(c.Free(p, 0))
}

func TestAllocAtOutlastsAGraphThatWasClosedWithItsPool(t *testing.T) {
	for name, another := range map[string]bool{"alone": false, "beside a live graph": true} {
		t.Run(name, func(t *testing.T) {
			c := newCaller(t)
			on, pool, old := c.stream(0), c.graphPool("gradients"), c.graphPool("old")
			p := c.allocIn(on, 8*miB, pool)
			read := func() { c.must(c.sim.Enqueue(on.Handle, sim.Read(p, 8*miB))) }
			if c.capture(on, old, read); another {
				c.capture(on, c.graphPool("new"), read)
			}
			c.must(errors.Join(c.ClosePool(old), c.Free(p, 0)))
			c.wantAt(nil, on, 8*miB, pool, p)
			c.must(c.Free(p, 0))
		})
	}
}

func TestAllocAtRevivesAKeptBufferOnceItsReaderHasFinished(t *testing.T) {
	c := newCaller(t)
	on, reader, pool := c.stream(0), c.stream(0), c.graphPool("gradients")
	p := c.allocIn(on, 8*miB, pool)
	c.must(errors.Join(c.Use(p, reader), c.sim.Enqueue(reader.Handle, sim.Read(p, 8*miB)), c.Free(p, 0)))
	c.capture(on, c.graphPool("optimizer"), func() { c.must(c.sim.Enqueue(on.Handle, sim.Read(p, 8*miB))) })
	c.must(c.Synchronize(0))
	c.wantAt(nil, on, 8*miB, pool, p)
	c.must(c.Free(p, 0))
}

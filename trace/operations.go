package trace

import (
	"fmt"

	"github.com/gpumem/gpumem/alloc"
)

// do runs the operation at next. A capture or lent work leaves next at its end.
func (p *player) do(o op) (err error) {
	switch o.kind {
	case opAlloc:
		if p.buffers[o.object], err = p.streams[o.stream].Alloc(o.size); err == nil {
			p.tagSite(p.buffers[o.object])
			err = p.verifier.allocated(o, p.buffers[o.object], p.trace.lines[p.next])
		}
	case opFree:
		err = p.free(o.object)
	case opUse:
		if _, err = p.buffers[o.object].On(p.streams[o.stream]); err == nil {
			err = p.verifier.used(o, p.buffers[o.object])
		}
	case opDone:
		if err = p.verifier.used(o, p.buffers[o.object]); err == nil {
			err = p.buffers[o.object].Done(p.streams[o.stream])
		}
	case opWait:
		err = follow(p.streams[o.stream], p.streams[o.object])
	case opCapture, opAnnounce:
		err = p.capture(o)
	case opLend:
		err = p.lend(o)
	case opLaunch:
		err = p.verifier.launch(p.graphs[o.object], p.streams[o.stream])
	case opDestroy:
		err = p.destroy(int(o.object))
	case opClose:
		if pool := p.pools[o.object]; pool != nil {
			p.pools[o.object], err = nil, pool.Close()
		}
	case opEmpty, opEmptyTo:
		_, err = p.allocator.Trim(o.size)
	case opSync:
		err = p.syncAll()
	case opSyncStream:
		err = p.sync(int(o.stream))
	case opStep:
		p.noteStep()
	}
	return err
}

// follow makes one stream wait for another's work so far.
func follow(later, earlier alloc.Stream) error {
	e, err := earlier.Record()
	if err != nil {
		return err
	}
	return later.Wait(e)
}

func (p *player) free(slot uint32) error {
	b := p.buffers[slot]
	if err := p.verifier.freeing(slot, b); err != nil {
		return err
	}
	p.buffers[slot] = alloc.Buffer{}
	return b.Free()
}

func (p *player) destroy(graph int) error {
	g := p.graphs[graph]
	if g == nil {
		return nil
	}
	p.graphs[graph] = nil
	return g.Close()
}

func (p *player) await(stream int, waiting bool) {
	if p.busy != nil {
		p.busy.await(p.raw[stream], waiting)
	}
}

func (p *player) sync(stream int) error {
	p.await(stream, true)
	defer p.await(stream, false)
	return p.streams[stream].Sync(p.ctx)
}

func (p *player) syncAll() error {
	for stream := range p.streams {
		if err := p.sync(stream); err != nil {
			return err
		}
	}
	if p.options.UndeclaredUses {
		return p.allocator.Synchronize()
	}
	return nil
}

// keepResident allocates the buffer that stays live across passes, if one is due. It
// comes after the first pass, so that the figures of that pass are the trace's alone.
func (p *player) keepResident() (err error) {
	const size = 256
	if p.options.Passes == 1 || len(p.streams) == 0 || p.resident.Size() > 0 {
		return nil
	}
	if p.resident, err = p.streams[0].Alloc(size); err != nil {
		return fmt.Errorf("allocating the %d bytes that stay live between passes: %w", size, err)
	}
	return nil
}

// freeAll leaves nothing of a pass but the cache, the open pools and the resident buffer.
func (p *player) freeAll() error {
	if err := p.keepResident(); err != nil {
		return err
	}
	for slot := range p.buffers {
		if err := p.free(uint32(slot)); err != nil {
			return err
		}
	}
	for graph := range p.graphs {
		if err := p.destroy(graph); err != nil {
			return err
		}
	}
	p.graphs = p.graphs[:0]
	if err := p.syncAll(); err != nil {
		return err
	}
	return p.verifier.verdict()
}

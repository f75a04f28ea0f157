package trace

import (
	"errors"
	"slices"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/capture"
	"github.com/gpumem/gpumem/cuda"
)

// A graph is a [capture.Graph] or an announcedGraph.
type graph interface {
	Launch(alloc.Stream) error
	Close() error
}

// openPool makes the pool of a capture or of lent work, unless it is open.
func (p *player) openPool(o op) (err error) {
	if p.pools[o.object] == nil {
		var options []alloc.PoolOption
		if o.kind == opAnnounce {
			options = append(options, capture.CallerOrdered())
		}
		if p.pools[o.object], err = capture.NewPool(p.allocator, p.trace.poolName(int(o.object)), options...); err != nil {
			return err
		}
		p.poolIndexes[p.pools[o.object].ID()] = int(o.object)
	}
	return nil
}

// lend runs lent work up to its end. The buffers that it leaves live are transient outputs.
func (p *player) lend(o op) error {
	if err := p.openPool(o); err != nil {
		return err
	}
	return p.pools[o.object].Lend(p.streams[o.stream], func(l *capture.Lent) error {
		p.next++
		work := p.trace.ops[p.next:o.size]
		if err := p.play(int(o.size)); err != nil {
			return err
		}
		seen := map[uint32]bool{} // slots are reused, so only the last buffer in each counts
		for _, made := range slices.Backward(work) {
			if made.kind != opAlloc || p.buffers[made.object].Size() == 0 || seen[made.object] {
				continue
			}
			seen[made.object] = true
			if b := p.buffers[made.object]; made.stream == o.stream {
				if err := errors.Join(l.Transient(b), p.verifier.transient(made.object, b)); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// capture runs a capture of either kind, up to its end.
func (p *player) capture(o op) (err error) {
	if err := p.openPool(o); err != nil {
		return err
	}
	body := func(c *capture.Scope) error {
		if p.watcher != nil {
			if err := c.SetName(p.trace.lineName(p.next)); err != nil {
				return err
			}
		}
		p.next++
		return p.play(int(o.size))
	}
	pool, began, s := p.pools[o.object], time.Since(p.origin), p.streams[o.stream]
	var g graph
	if o.kind == opAnnounce {
		g, err = announce(p.allocator.Driver(), s, pool, body)
	} else {
		g, err = capture.Run(p.ctx, s, pool, body)
	}
	if err != nil {
		return err
	}
	p.pass.Captures = append(p.pass.Captures, time.Since(p.origin)-began)
	p.graphs = append(p.graphs, g)
	return p.verifier.captured(g, s)
}

// An announcedGraph is captured and launched by the driver's own calls, as other code's is.
type announcedGraph struct {
	driver cuda.Driver
	origin alloc.Stream
	memory *capture.Foreign
	exec   cuda.GraphExec
}

func announce(driver cuda.Driver, s alloc.Stream, pool *capture.Pool, body func(*capture.Scope) error) (_ *announcedGraph, err error) {
	g := &announcedGraph{driver: driver, origin: s}
	if g.memory, err = capture.Announce(s, pool); err != nil {
		return nil, err
	}
	err = s.Do(func(raw cuda.Stream) error {
		if err := driver.StreamBeginCapture(raw, cuda.CaptureRelaxed); err != nil {
			return err
		}
		bodyErr := body(g.memory.Scope())
		captured, err := driver.StreamEndCapture(raw)
		if err != nil {
			return errors.Join(bodyErr, err)
		}
		if bodyErr == nil {
			err = g.finish(captured)
		}
		return errors.Join(bodyErr, err, driver.GraphDestroy(captured))
	})
	if err != nil {
		_ = g.Close() // a failed End has closed it already
		return nil, err
	}
	return g, nil
}

func (g *announcedGraph) finish(captured cuda.Graph) (err error) {
	if err = g.memory.End(captured); err == nil {
		g.exec, err = g.driver.GraphInstantiate(captured)
	}
	return err
}

func (g *announcedGraph) Launch(s alloc.Stream) error {
	return s.Do(func(raw cuda.Stream) error { return g.driver.GraphLaunch(g.exec, raw) })
}

func (g *announcedGraph) Close() (err error) {
	if g.exec != 0 {
		err = g.origin.Do(func(cuda.Stream) error { return g.driver.GraphExecDestroy(g.exec) })
	}
	return errors.Join(err, g.memory.Close())
}

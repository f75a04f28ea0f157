package heap

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/blocks"
	"github.com/gpumem/gpumem/internal/fault"
	"github.com/gpumem/gpumem/internal/streams"
)

// A hold is a block outside a graph's window that the graph keeps from reuse. A
// firm one lasts as long as the graph. The others are blocks that were freed
// during a piece, and last until its nodes show whether it uses them.
type hold struct {
	cache *cache
	block blocks.Index
}

// hold adds a hold. The caller holds mu and c's lock.
func (g *Graph) hold(c *cache, i blocks.Index, firm bool) {
	key := hold{c, i}
	wasFirm, held := g.holds[key]
	if !held {
		c.Hold(i)
		if g.holds[key] = false; !firm {
			g.undecided = append(g.undecided, key)
		}
	}
	if firm && !wasFirm {
		g.holds[key] = true
		g.firm = append(g.firm, key)
		g.before.Add(c.Past(i))
		if c.pool != nil && !slices.Contains(g.needs, c.pool) {
			g.needs = append(g.needs, c.pool)
		}
	}
}

// keep is a firm hold on a block that the graph is known to use.
func (g *Graph) keep(c *cache, i blocks.Index) error {
	switch {
	case c.graph == g:
		return nil
	case c.inCapture:
		return fmt.Errorf("%w: the buffer is of another open capture", fault.ErrOutsideCapture)
	case !c.Transient(i):
	case c.pool == g.pool || g.external: // nothing could put its reads before the next overwrite
		return fault.ErrTransient
	case !slices.Contains(g.reads, c.pool):
		g.reads = append(g.reads, c.pool)
	}
	g.hold(c, i, true)
	return nil
}

// dropHolds drops the holds that are not firm or, at the graph's end, all. The
// caller holds mu.
func (g *Graph) dropHolds(all bool) {
	drop := func(key hold, last streams.Fence) {
		key.cache.locked(func() { key.cache.Unhold(key.block, last) })
		delete(g.holds, key)
	}
	for _, key := range g.undecided {
		if !g.holds[key] {
			drop(key, streams.Fence{})
		}
	}
	if g.undecided = nil; all {
		for _, key := range g.firm {
			drop(key, g.lastLaunch())
		}
		g.firm = nil
	}
	g.heap.host.enforceCap()
}

// noteFree hears of a free during the capture. Its address may be in a node that
// we have not read yet, unless the buffer is younger than the piece: then On
// would have told us. The caller holds mu and c's lock.
func (g *Graph) noteFree(c *cache, i blocks.Index) {
	if c.inCapture {
		return
	}
	inside := false
	if c.stream != nil {
		p := c.stream.part.Load()
		inside = p != nil && p.graph == g
	}
	if inside || g.identify() != nil || g.external && g.driverID == 0 || c.At(i).Born < g.era {
		g.hold(c, i, inside)
	}
}

// keepAllFreed stands in for reading the nodes when there are none to read.
func (g *Graph) keepAllFreed() error {
	for _, key := range g.undecided {
		key.cache.locked(func() { g.hold(key.cache, key.block, true) })
	}
	return nil
}

// noteUse notes a use of b on one of the capture's lanes.
func (g *Graph) noteUse(b Buffer, lane *streams.Timeline) error {
	return g.onBuffer(b, func(c *cache, i blocks.Index) error {
		if c.graph == g {
			return c.Use(i, lane)
		}
		if !c.Account.Awake() {
			return fault.ErrAsleep
		}
		return g.keep(c, i)
	})
}

func (g *Graph) onBuffer(b Buffer, f func(*cache, blocks.Index) error) error {
	if b.cache != nil && b.cache.heap != g.heap {
		return g.heap.errStranger()
	}
	return g.whileCapturing(func() error { return b.with(f) })
}

// Keep declares that the graph uses a buffer.
func (g *Graph) Keep(b Buffer) error { return g.onBuffer(b, g.keep) }

// KeepPool declares that the graph uses every buffer of a pool.
func (g *Graph) KeepPool(p *Handle) error {
	if p.unmade() {
		return errNoPool
	}
	if p.pool.heap != g.heap {
		return g.heap.errStranger()
	}
	return g.whileCapturing(func() error {
		if p.use.Released() {
			return errPoolClosed
		}
		g.declared = append(g.declared, p.pool)
		return g.holdAll(p.pool)
	})
}

func (g *Graph) holdAll(p *Pool) (err error) {
	if !slices.Contains(g.needs, p) {
		g.needs = append(g.needs, p)
	}
	caches := make([]*cache, 0, len(p.caches))
	for c := range p.caches {
		caches = append(caches, c)
	}
	// Holds are dropped in this order, which shapes later placement.
	slices.SortFunc(caches, func(a, b *cache) int {
		return cmp.Or(cmp.Compare(a.stream.line.ID, b.stream.line.ID), cmp.Compare(a.Kind, b.Kind))
	})
	for _, c := range caches {
		c.locked(func() {
			for i := range c.LiveBlocks() {
				err = cmp.Or(err, g.keep(c, i))
			}
		})
	}
	return err
}

// MarkTransient leaves an output of the capture on the pool's shared pages.
func (g *Graph) MarkTransient(b Buffer) error {
	return g.onBuffer(b, func(c *cache, i blocks.Index) error {
		if c.graph != g {
			return fmt.Errorf("%w: only a buffer allocated in this capture can be transient", fault.ErrInvalid)
		}
		c.MarkTransient(i)
		return nil
	})
}

// AllocLasting allocates from the graph's pool, but outside every window.
func (g *Graph) AllocLasting(n int64) (Buffer, error) {
	if err := g.whileCapturing(func() error { return nil }); err != nil {
		return Buffer{}, err
	}
	b, err := Stream{g.origin, g.origin.lease.Load()}.allocate(g.pool, n, 0)
	if err != nil {
		return Buffer{}, err
	}
	return b, g.onBuffer(b, func(c *cache, i blocks.Index) error {
		g.lasting = append(g.lasting, b)
		return g.keep(c, i)
	})
}

// keepOperands holds every buffer whose address is in one of graph's nodes.
func (g *Graph) keepOperands(graph cuda.Graph) error {
	scan := operands{driver: g.heap.device.Driver}
	if err := g.heap.device.Do(func() error { return scan.graph(graph) }); err != nil {
		return fmt.Errorf("read the graph's nodes: %w", err)
	}
	slices.Sort(scan.found)
	return g.whileCapturing(func() (err error) {
		for _, p := range slices.Compact(scan.found) {
			g.heap.locate(p, func(c *cache, i blocks.Index) { err = cmp.Or(err, g.keep(c, i)) })
		}
		return err
	})
}

// operands collects the words in a graph's nodes that could be addresses.
type operands struct {
	driver cuda.Graphs
	params []byte
	found  []cuda.DevicePtr
}

func (o *operands) graph(graph cuda.Graph) error {
	nodes, err := o.driver.GraphGetNodes(graph, nil)
	for i := 0; i < len(nodes) && err == nil; i++ {
		err = o.node(nodes[i])
	}
	return err
}

func (o *operands) node(node cuda.GraphNode) error {
	kind, err := o.driver.GraphNodeGetType(node)
	if err != nil {
		return err
	}
	switch kind {
	case cuda.NodeKernel:
		o.params, err = o.driver.GraphKernelNodeGetParams(node, o.params[:0])
		for rest := o.params; len(rest) >= 8; rest = rest[8:] {
			// Most words are sizes, strides or zero.
			if word := binary.NativeEndian.Uint64(rest); word >= 1<<16 && word < 1<<57 {
				o.found = append(o.found, cuda.DevicePtr(word))
			}
		}
	case cuda.NodeMemcpy:
		var dst, src cuda.DevicePtr
		dst, src, err = o.driver.GraphMemcpyNodeGetParams(node)
		o.found = append(o.found, dst, src)
	case cuda.NodeMemset:
		var dst cuda.DevicePtr
		dst, err = o.driver.GraphMemsetNodeGetParams(node)
		o.found = append(o.found, dst)
	case cuda.NodeGraph:
		var child cuda.Graph
		if child, err = o.driver.GraphChildGraphNodeGetGraph(node); err == nil {
			err = o.graph(child)
		}
	}
	return err
}

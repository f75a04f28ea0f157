// Package pools names memory pools and counts their uses.
//
// An [ID] is all that a snapshot knows of a pool. It is a plain value, so no query
// over a snapshot can change the count that this package keeps:
//
//	use count = open handles + open captures + live graphs
//
//	New           handle    1 + 0 + 0
//	Acquire       capture   1 + 1 + 0
//	Finish        graph     1 + 0 + 1
//	Release       handle    0 + 0 + 1   the graph keeps the pool alive
//	Release       graph     0 + 0 + 0   the pool is dead, and stays so
//
// Each use is a [Ref], which can be released only once, so one caller's mistake
// cannot take away another caller's count. Every change checks the count against
// the set of open Refs, and panics with both if they differ.
package pools

import (
	"fmt"
	"sync"

	"go.uber.org/atomic"
)

// Use is a reason for a pool to live.
type Use uint8

// A Ref is born as a Handle or a Capture, and a Capture may become a Graph.
const (
	Handle Use = iota
	Capture
	Graph
)

// Counts are a pool's uses by kind, indexed by Use.
type Counts [3]int

// Total is the pool's use count.
func (c Counts) Total() int { return c[Handle] + c[Capture] + c[Graph] }

// pool is a pool's identity and use count.
type pool struct {
	id ID

	mu     sync.Mutex // a leaf; guards the fields below and each Ref's use
	counts Counts
	open   map[*Ref]struct{} // a second set of books, to check counts against
}

// Ref is one use of a pool.
type Ref struct {
	pool     *pool
	use      Use
	released atomic.Bool
}

// New makes a pool with a fresh ID and returns its first handle.
func New() *Ref {
	p := &pool{id: ID(lastID.Inc()), open: map[*Ref]struct{}{}}
	return p.add(Handle)
}

func (p *pool) add(use Use) *Ref {
	r := &Ref{pool: p, use: use}
	p.open[r] = struct{}{}
	p.counts[use]++
	p.assert()
	return r
}

func (p *pool) assert() {
	if min(p.counts[Handle], p.counts[Capture], p.counts[Graph]) < 0 || p.counts.Total() != len(p.open) {
		panic(fmt.Sprintf("gpumem: pool %v counts %d handles, %d captures and %d graphs, but has %d open uses",
			p.id, p.counts[Handle], p.counts[Capture], p.counts[Graph], len(p.open)))
	}
}

// ID returns the ID of the pool that r uses, or used.
func (r *Ref) ID() ID { return r.pool.id }

// Counts returns that pool's uses. Once their total is 0 it stays 0.
func (r *Ref) Counts() Counts {
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()
	return r.pool.counts
}

// Released reports whether r has been released. It takes no lock.
func (r *Ref) Released() bool { return r.released.Load() }

// Acquire adds a use of r's pool. It fails if r has been released.
func (r *Ref) Acquire(use Use) (_ *Ref, ok bool) {
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()
	if r.Released() {
		return nil, false
	}
	return r.pool.add(use), true
}

// Finish turns an open capture into a graph, with no instant at which the pool
// lacks the use.
func (r *Ref) Finish() {
	p := r.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.use != Capture || r.Released() {
		panic(fmt.Sprintf("gpumem: pool %v (uses %v) finished a use that is not an open capture", p.id, p.counts))
	}
	r.use = Graph
	p.counts[Capture]--
	p.counts[Graph]++
	p.assert()
}

// Release drops the use and returns those that are left. Only the first call
// is ok; later ones change nothing.
func (r *Ref) Release() (left Counts, ok bool) {
	p := r.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.released.Swap(true) {
		return p.counts, false
	}
	delete(p.open, r)
	p.counts[r.use]--
	p.assert()
	return p.counts, true
}

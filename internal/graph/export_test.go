package graph

import "github.com/gpumem/gpumem/internal/heap"

// Ledger shows a ledger to the tests that need package core, which imports this one.
type Ledger struct{ inner ledger }

func (l *Ledger) Hold(b heap.Block) bool                   { return l.inner.hold(b) }
func (l *Ledger) Freeing(buffer heap.Buffer, b heap.Block) { l.inner.freeing(buffer, b) }
func (l *Ledger) Judge(named []bool) []heap.Block          { return l.inner.judge(named) }
func (l *Ledger) EndPiece() []heap.Block                   { return l.inner.endPiece() }
func (l *Ledger) Close() []heap.Block                      { return l.inner.close() }

package main

import (
	"context"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/transfer"
)

// waits measures how much later a wait returns if its context can be cancelled. Such
// a wait cannot be left to the driver, whose own cannot be interrupted.
func (b *bench) waits() error {
	rows := [][]string{{"Work", "Plain context", "Cancellable context", "Later by"}}
	for _, work := range []fills{
		{"one fill of 16 MiB", 1, 16 * mib, 201}, {"one fill of 1 GiB", 1, gib, 101},
		{"8 fills of 1 GiB", 8, gib, 41}, {"64 fills of 1 GiB", 64, gib, 15},
	} {
		best, _ := b.fastest(work.name, work.timeWaits)
		plain, cancellable := best.get(plainWait), best.get(cancellableWait)
		rows = append(rows, row(work.name, plain, cancellable, cancellable-plain))
	}
	return b.table("Microseconds from queuing work until `Sync` returns, at the median", rows)
}

const plainWait, cancellableWait = "plain", "cancellable"

// fills is work whose time on the device hardly varies.
type fills struct {
	name    string
	count   int
	size    int64
	repeats int
}

// timeWaits waits for the work with each kind of context in turn.
func (f fills) timeWaits(r *rig) error {
	cancellable, cancel := context.WithCancel(context.Background())
	defer cancel()
	buffer, err := r.s.Alloc(f.size)
	for i := 0; i < f.repeats && err == nil; i++ {
		if err = r.time(plainWait, func() error { return f.run(context.Background(), r.s, buffer) }); err == nil {
			err = r.time(cancellableWait, func() error { return f.run(cancellable, r.s, buffer) })
		}
	}
	return err
}

func (f fills) run(ctx context.Context, s alloc.Stream, buffer alloc.Buffer) error {
	for range f.count {
		if _, err := transfer.Fill(s, buffer, uint32(1)); err != nil {
			return err
		}
	}
	return s.Sync(ctx)
}
